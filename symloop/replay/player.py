"""A conversation without text, played through the real planner against the simulator's cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from symloop.cache import CacheDriver, Clearable, Marker, Miss, Plan, Purpose, WaitKind
from symloop.replay.request import TextlessRequest
from symloop.simulator.prefix_cache import PrefixCache
from symloop.usage import Usage


class Call(NamedTuple):
    """One request or refresh, as it was billed."""

    at: float
    plan: Plan
    usage: Usage
    miss: Miss | None
    cleared: tuple[Clearable, ...]
    """What trimming cleared just before it."""


class Player:
    """Does for one conversation what a live run does around each model call."""

    def __init__(
        self,
        driver: CacheDriver,
        request: TextlessRequest,
        cache: PrefixCache,
        *,
        pinned: Sequence[Marker] = (),
        marks_cleared_part: bool = True,
    ) -> None:
        self._request, self._cache, self._pinned = request, cache, pinned
        # Both have the same planner, which marks the cleared part only for a driver that trims.
        self._trimmer, self._driver = driver, driver if marks_cleared_part else replace(driver, trim=None)

    def step(self, now: float, lasting: int | None = None) -> Call:
        """Trim the current request, and send it."""
        if cleared := self._trimmer.clear(self._request.outline, now):
            self._request.clear(cleared)
        return self._send(now, "step", lasting, cleared)

    def wait(self, kind: WaitKind, since: float, until: float) -> Iterator[float]:
        """The times at which to call `refresh`, until it returns None. The strategy is never told of `until`."""
        self._driver.wait(kind, since)
        while (due := self._driver.refresh_at(kind)) is not None and (now := max(since, due)) < until:
            yield now

    def refresh(self, now: float) -> Call | None:
        """Send a refresh, if the strategy wants one."""
        return self._send(now, "refresh", None, ()) if self._driver.wants_refresh(now) else None

    def _send(self, now: float, purpose: Purpose, lasting: int | None, cleared: tuple[Clearable, ...]) -> Call:
        request = self._request
        plan = self._driver.plan(request.outline, now=now, purpose=purpose, pinned=self._pinned, lasting=lasting)
        markers: Any = plan.markers  # A plan's TTLs are all filled in.
        bill = self._cache.request(
            request.prefixes, markers, now, automatic=plan.automatic, boundaries=request.message_ends
        )
        usage = Usage(request.tokens, 0, bill.read, sum(bill.written.values()), bill.written)
        return Call(now, plan, usage, self._driver.record(request.outline, plan, usage, started_at=now), cleared)
