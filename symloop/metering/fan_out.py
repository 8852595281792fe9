"""One write per fan-out.

An entry is readable only once the response that writes it has begun, so requests that start together on a cold
prefix would each pay to write it. Here one of them leads, and the others follow once its response has begun.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from cachetools import LRUCache

from symloop.clock import Clock

MAX_WAIT_S = 10.0

_lock = threading.Lock()
_leads: LRUCache[Hashable, tuple[Lead, float]] = LRUCache(maxsize=4096)
"""For each prefix, the request that writes it, and the time until which it then stays in the cache."""


@dataclass(eq=False)
class Lead:
    """A request that is writing a prefix, with how many others wait for it."""

    followers: int = 0
    wrote: Future[bool] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.wrote.set_running_or_notify_cancel()  # A follower that gives up must not cancel it.

    def end(self, *, wrote: bool) -> None:
        """Let the followers go: to read the entry, or to choose another lead. Only the first call counts."""
        if not self.wrote.done():
            self.wrote.set_result(wrote)


async def lead_or_follow(ttls_s: Mapping[Hashable, float], clock: Clock) -> Lead | None:
    """Wait while others write any of these prefixes.

    If some are then still unwritten, the caller becomes their `Lead`, and must end it.
    """
    deadline = clock.now() + MAX_WAIT_S
    while (now := clock.now()) < deadline:
        with _lock:
            leads = {prefix: _lead_of(prefix, now) for prefix in ttls_s}
            writing = next((lead for lead in leads.values() if lead and not lead.wrote.done()), None)
            if writing is None:
                ours = Lead() if None in leads.values() else None
                for prefix, lead in leads.items():
                    if writer := lead or ours:
                        _leads[prefix] = (writer, now + ttls_s[prefix])  # A read renews it too.
                return ours
            writing.followers += 1
        await _follow(writing, deadline - now, clock)
    return None


def _lead_of(prefix: Hashable, now: float) -> Lead | None:
    lead, warm_until = _leads.get(prefix, (None, now))
    return lead if lead and now < warm_until and (not lead.wrote.done() or lead.wrote.result()) else None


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
