"""The timer that renews a cache entry during a wait. Whether that pays is the strategy's decision."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from symloop.budget import Exhausted
from symloop.clock import Clock, Timer
from symloop.logs import log


class KeepAlive:
    """Starts on construction. Between refreshes it is only a timer, which keeps no process alive.

    `due_at` gives the time of the next refresh, or None for no more. `refresh` sends one if it is still wanted, and
    returns whether it did.
    """

    def __init__(
        self, *, due_at: Callable[[], float | None], refresh: Callable[[], Awaitable[bool]], clock: Clock, run_id: str
    ) -> None:
        self._due_at, self._refresh, self._clock, self._run_id = due_at, refresh, clock, run_id
        self._timer: Timer | None = None
        self._task: asyncio.Task[object] | None = None
        self._is_stopped = False
        self._schedule()

    async def stop(self, *, at_once: bool = False) -> None:
        """Send no more. A refresh that is on its way is paid for, so it may finish, unless stopped `at_once`."""
        self._is_stopped = True
        if self._timer:
            self._timer.cancel()
        if (task := self._task) and task.get_loop() is asyncio.get_running_loop():
            try:
                if not at_once:
                    await asyncio.wait([task])
            finally:
                if task.cancel():
                    await asyncio.wait([task])

    def _schedule(self) -> None:
        if not self._is_stopped and (due := self._due_at()) is not None:
            self._timer = self._clock.call_later(max(0, due - self._clock.now()), self._when_due)

    async def _when_due(self) -> None:
        if self._is_stopped:
            return
        self._task = asyncio.current_task()
        try:
            with suppress(Exhausted):
                if await self._refresh():
                    self._schedule()
        except Exception as error:  # The cache will expire, which costs money and breaks nothing.
            log("info", "refresh_failed", run_id=self._run_id, error=type(error).__name__)
        finally:
            self._task = None
