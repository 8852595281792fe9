"""Slowing down together. All of a process's calls to one model on one account wait in one line, in order.

The call at the front goes when two things hold:

- The account's rate limits seem to have room for it (`rate_limits.py`).
- Not too many requests are *in doubt*: so recently sent that they may yet be refused. This keeps a burst from running
  into a limit that nobody has seen yet. The number allowed grows as requests are accepted, and a 429 resets it to one.

A provider refuses at once, so a request that has been out for half a second counts as accepted. That half second is
the network's, so it is real time, whatever clock the caller has.
"""

from __future__ import annotations

import asyncio
import re
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from symloop.budget import USUAL_BYTES_PER_TOKEN, Exhausted
from symloop.clock import Clock
from symloop.errors import ProviderError
from symloop.metering.rate_limits import Load, RateLimits
from symloop.metering.request import MeteredRequest
from symloop.providers.base import Account

MAX_PAUSE_S = 120
"""A provider that asks for a longer wait than this has failed, as far as one call is concerned."""
# Where a 429 does not say how long to wait, the pause doubles until a request is accepted.
_FIRST_PAUSE_S, _LONGEST_UNSTATED_PAUSE_S = 0.5, 16
_IN_DOUBT_S = 0.5
_FIRST_BURST = 50
# One more request may be in doubt for every so many that were accepted: before any refusal, and after one.
_ACCEPTED_PER_DOUBT, _ACCEPTED_PER_DOUBT_AFTER_REFUSAL = 2, 16
_TOO_SHORT_TO_WAIT_S = 0.001

_lock = threading.Lock()
_lines: WeakKeyDictionary[Account, WeakKeyDictionary[Clock, dict[str, _Line]]] = WeakKeyDictionary()
_crowded_out: WeakSet[ProviderError] = WeakSet()


async def wait_for_permit(request: MeteredRequest, clock: Clock, *, waits: bool = True) -> Permit:
    """Wait until the provider is likely to accept this request. One that cannot wait is only counted."""
    load = Load(1, request.size.bound // USUAL_BYTES_PER_TOKEN)  # What was sent before is mostly read from the cache.
    with _lock:
        if (by_clock := _lines.get(request.account)) is None:
            by_clock = _lines[request.account] = WeakKeyDictionary()
        by_model = by_clock.setdefault(clock, {})
        line = by_model.get(request.model.id) or by_model.setdefault(request.model.id, _Line())
        permit = Permit(line, clock, load, accepted_before=line.accepted)
        if not waits or (not line.waiting and permit.wait_s() < _TOO_SHORT_TO_WAIT_S and line.has_room_for_doubt()):
            return permit.begin()
        line.waiting.append(waiter := _Waiter())
    try:
        return await _wait_in_line(line, waiter, permit, clock)
    finally:
        with _lock:
            line.waiting.remove(waiter)
            line.wake_front()


def was_crowded_out(error: ProviderError) -> bool:
    """Whether this is a 429 from an account that was serving other calls. Then the call only has to wait its turn."""
    return error in _crowded_out


async def _wait_in_line(line: _Line, waiter: _Waiter, permit: Permit, clock: Clock) -> Permit:
    while True:
        with _lock:
            waiter.woken.clear()
            is_front = line.waiting[0] is waiter
            has_room, wait_s = is_front and line.has_room_for_doubt(), permit.wait_s()
            if has_room and wait_s < _TOO_SHORT_TO_WAIT_S:
                return permit.begin()
            doubt_s = line.doubt_ends_in_s()
        if not is_front:
            await waiter.woken.wait()
        elif doubt_s is None and wait_s > 0:
            await clock.sleep(min(wait_s, MAX_PAUSE_S))
        else:  # An answer may change the wait. A virtual clock would also jump ahead of the requests on their way.
            with suppress(TimeoutError):
                async with asyncio.timeout(min(doubt_s or 0, wait_s) if has_room else doubt_s):
                    await waiter.woken.wait()


@dataclass(eq=False, slots=True)
class _Waiter:
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class _Line:
    """The calls to one model on one account. Every method needs the lock."""

    def __init__(self) -> None:
        self.limits = RateLimits()
        self.waiting: deque[_Waiter] = deque()
        self.in_doubt: dict[Permit, float] = {}
        """Each with the real time at which it began, oldest first."""
        self.accepted = 0
        self._accepted_at_refusal: int | None = None
        self._sent_at_refusal = 0
        self._unstated_pause_s = _FIRST_PAUSE_S

    def has_room_for_doubt(self) -> bool:
        oldest = time.monotonic() - _IN_DOUBT_S
        while self.in_doubt and self.in_doubt[permit := next(iter(self.in_doubt))] <= oldest:
            self.accept(permit)
        if self._accepted_at_refusal is None:
            most = max(_FIRST_BURST, self.accepted // _ACCEPTED_PER_DOUBT, self.limits.stated_requests)
        else:
            most = 1 + max(0, self.accepted - self._accepted_at_refusal) // _ACCEPTED_PER_DOUBT_AFTER_REFUSAL
        return len(self.in_doubt) < most

    def doubt_ends_in_s(self) -> float | None:
        began_at = next(iter(self.in_doubt.values()), None)
        return None if began_at is None else began_at + _IN_DOUBT_S - time.monotonic()

    def accept(self, permit: Permit) -> None:
        self.accepted += self.in_doubt.pop(permit, None) is not None

    def refuse(self, *, number: int, pause_s: float | None, now: float) -> None:
        if number > self._sent_at_refusal:  # The rest of a burst that was refused brings no news.
            self._sent_at_refusal = self.limits.sent.requests
            self.limits.learn_from_refusal(accepted=self.accepted, now=now)
            doubled_s = min(2 * self._unstated_pause_s, _LONGEST_UNSTATED_PAUSE_S)
            self._unstated_pause_s = doubled_s if self.accepted == self._accepted_at_refusal else _FIRST_PAUSE_S
        self.limits.pause(now + (self._unstated_pause_s if pause_s is None else pause_s))
        self._accepted_at_refusal = self.accepted

    def wake_front(self) -> None:
        if self.waiting:
            with suppress(RuntimeError):  # Its event loop has been closed.
                self.waiting[0].loop.call_soon_threadsafe(self.waiting[0].woken.set)
        else:
            self.limits.forget_refusals()


class Permit:
    """One request's permission to go. Whoever sends the request reports back through it."""

    def __init__(self, line: _Line, clock: Clock, load: Load, *, accepted_before: int) -> None:
        self._line, self._clock, self._load, self._accepted_before = line, clock, load, accepted_before
        self._sent_at, self._sent_then = 0.0, Load()

    def wait_s(self) -> float:
        """How long the rate limits would keep this request waiting."""
        return self._line.limits.wait_s(self._load, self._clock.now())

    def begin(self) -> Permit:
        """Count the request as sent."""
        line, self._sent_at = self._line, self._clock.now()
        line.limits.send(self._load, self._sent_at)
        line.in_doubt[self] = time.monotonic()
        self._sent_then = line.limits.sent
        return self

    def answered(self, headers: Mapping[str, str]) -> None:
        """The provider's response has begun, with these headers."""
        with _lock:
            self._line.limits.read_headers(
                headers, sent_then=self._sent_then, sent_at=self._sent_at, now=self._clock.now()
            )

    def end(self, error: BaseException | None) -> None:
        """The attempt is over: with a reply, or with this error."""
        line = self._line
        with _lock:
            if error is None:
                line.accept(self)
            elif line.in_doubt.pop(self, None) is None:
                line.accepted -= 1  # It was out for so long that it had been counted.
            if isinstance(error, Exhausted):  # It was never sent.
                line.limits.give_back(self._load, self._clock.now())
            if isinstance(error, ProviderError) and _is_passing_limit(error):
                if line.accepted > self._accepted_before:
                    _crowded_out.add(error)
                line.refuse(number=self._sent_then.requests, pause_s=error.retry_after_s, now=self._clock.now())
            line.wake_front()


def _is_passing_limit(error: ProviderError) -> bool:
    """Whether the error comes from a rate limit that will soon pass. Flex's lack of capacity is no limit of ours."""
    is_limit = error.status == 429 and not re.search(r"resource.unavailable", str(error), re.IGNORECASE)
    return is_limit and error.retryable and (error.retry_after_s or 0) <= MAX_PAUSE_S
