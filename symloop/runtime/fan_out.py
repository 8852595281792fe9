"""One write per fan-out.

An entry is readable only once the response that writes it has begun, so runs that start together on a cold prefix
would each pay to write it. Here one leads, and the others wait briefly.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

from cachetools import LRUCache

from symloop.clock import Clock

MAX_WAIT_S = 10.0

_lock = threading.Lock()
_leads: LRUCache[Hashable, Lead] = LRUCache(maxsize=1024)


@dataclass(eq=False)
class Lead:
    warm_until: float
    followers: int = 0
    wrote: Future[bool] = field(default_factory=Future)

    def end(self, *, wrote: bool) -> None:
        if not self.wrote.done():
            self.wrote.set_result(wrote)


async def lead_or_follow(prefix: Hashable, ttl_s: float, clock: Clock) -> Lead | None:
    """Returns a lead, which the caller must end, or None once the prefix is warm or the wait is up."""
    deadline = clock.now() + MAX_WAIT_S
    while (now := clock.now()) < deadline:
        with _lock:
            lead = _leads.get(prefix)
            if lead is None or lead.warm_until <= now or (lead.wrote.done() and not lead.wrote.result()):
                lead = _leads[prefix] = Lead(now + ttl_s)
                lead.wrote.set_running_or_notify_cancel()  # A follower that gives up must not cancel it.
                return lead
            if lead.wrote.done():
                lead.warm_until = now + ttl_s  # Our read renews it.
                return None
            lead.followers += 1
        await _follow(lead, deadline - now, clock)
    return None


async def _follow(lead: Lead, seconds: float, clock: Clock) -> None:
    waiting = asyncio.wrap_future(lead.wrote)

    async def give_up() -> None:
        waiting.cancel()

    timer = clock.call_later(seconds, give_up)
    try:
        await asyncio.wait([waiting])
    finally:
        timer.cancel()
        waiting.cancel()
