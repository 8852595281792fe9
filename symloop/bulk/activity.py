"""Which of a job's runs are at work, and the job's timers.

A job is *at rest* when every run waits for the job itself: for a batch, or for its turn. That is the moment to submit
what has been gathered, since no more will come. It is also the only time at which the job sleeps on its clock, so a
virtual clock never jumps ahead of work in progress.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from symloop.clock import Clock

T = TypeVar("T")

# Runs can also wait where the job cannot see it, as for room in a budget that the gathered requests have filled.
_STALLED_AFTER_S = 1.0
# A task that has been woken needs a few rounds of the event loop before it counts as at work.
_ROUNDS_TO_WAKE = 4


class Activity:
    """Counts the work that is going on in one job, and wakes what sleeps."""

    def __init__(self, clock: Clock, concurrency: int) -> None:
        self.clock = clock
        self.places = asyncio.Semaphore(concurrency)
        """A run needs one to call a model or a tool."""
        self._connections = asyncio.Semaphore(concurrency)
        self._working = self._talking = 0
        self._work_changed_at = time.monotonic()
        self._changed = asyncio.Event()
        self._timers: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()

    def count_work(self, change: int) -> None:
        """So many more runs, or fewer, are at work."""
        self._working += change
        self._work_changed_at = time.monotonic()
        self._changed.set()

    async def resting(self, until: Awaitable[T]) -> T:
        """Wait, without counting as at work."""
        self.count_work(-1)
        try:
            return await until
        finally:
            self.count_work(1)

    @asynccontextmanager
    async def talking(self) -> AsyncIterator[None]:
        """Surrounds an exchange about a batch with the provider or the store, during which the clock must wait."""
        self._talking += 1
        try:
            async with self._connections:
                yield
        finally:
            self._talking -= 1
            self._changed.set()

    def timer(self, at: float) -> asyncio.Future[None]:
        """A future that is done at this time on the job's clock."""
        future = asyncio.get_running_loop().create_future()
        heapq.heappush(self._timers, (at, next(self._numbers), future))
        self._changed.set()
        return future

    async def keep_time(self, at_rest: Callable[[], bool]) -> None:
        """Run the timers until cancelled. At rest, call `at_rest` first, which says whether it has started anything."""
        while True:
            next_in_s = self._fire_timers()
            for _ in range(_ROUNDS_TO_WAKE):
                await asyncio.sleep(0)
            if self._changed.is_set():
                self._changed.clear()
                continue
            stalls_in_s = self._work_changed_at + _STALLED_AFTER_S - time.monotonic() if self._working else 0
            if self._talking or stalls_in_s > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(next_in_s, _STALLED_AFTER_S if self._talking else stalls_in_s)):
                        await self._changed.wait()
            elif not at_rest():
                await self._sleep_until_changed(next_in_s)

    def _fire_timers(self) -> float:
        """Returns how long it is until the next one."""
        now = self.clock.now()
        while self._timers and (self._timers[0][0] <= now or self._timers[0][2].done()):
            if not (future := heapq.heappop(self._timers)[2]).done():
                future.set_result(None)
        return self._timers[0][0] - now if self._timers else math.inf

    async def _sleep_until_changed(self, seconds: float) -> None:
        waits = [self._changed.wait(), *([self.clock.sleep(seconds)] if seconds < math.inf else [])]
        tasks = [asyncio.create_task(wait) for wait in waits]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()


class Place:
    """One run's claim on the job's concurrency. It starts out taken."""

    def __init__(self, activity: Activity) -> None:
        self._activity, self._is_taken = activity, True

    def leave(self) -> None:
        """Let another run have it."""
        if self._is_taken:
            self._is_taken = False
            self._activity.places.release()

    async def take(self) -> None:
        """Wait in turn for a place, unless the run has one."""
        if not self._is_taken:
            await self._activity.places.acquire()
            self._is_taken = True

    async def rest(self, until: Awaitable[T]) -> T:
        """Leave the place and wait. Taking one again is up to the caller, which may first have a hold to settle."""
        self.leave()
        return await self._activity.resting(until)


async def cancel_all(tasks: Collection[asyncio.Task[None]]) -> None:
    """Cancel these tasks, and wait until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
