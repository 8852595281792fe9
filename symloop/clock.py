"""The one source of time. Tests inject a `VirtualClock`, and an hour's wait takes a millisecond."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any, Protocol

Action = Callable[[], Coroutine[Any, Any, None]]


class Timer(Protocol):
    """An action that waits for its time."""

    def cancel(self) -> None:
        """Do not start the action. One that has started is not affected."""


class Clock:
    """Real time, in seconds since the Unix epoch."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def call_later(self, seconds: float, action: Action) -> Timer:
        """Run `action` in a task of its own once `seconds` have passed."""
        return asyncio.get_running_loop().call_later(seconds, self._start, action)

    def _start(self, action: Action) -> asyncio.Task[None]:
        task = asyncio.create_task(action())
        self._running.add(task)  # The loop holds tasks only weakly.
        task.add_done_callback(self._running.discard)
        return task


@dataclass(eq=False)
class _VirtualTimer:
    due: float
    action: Action
    waiting: dict[_VirtualTimer, None]
    context: Context = field(default_factory=copy_context)

    def cancel(self) -> None:
        self.waiting.pop(self, None)


class VirtualClock(Clock):
    """Time that moves only when someone sleeps or calls `advance`."""

    def __init__(self, start: float = 1_800_000_000.0) -> None:
        super().__init__()
        self._now = start
        self._waiting: dict[_VirtualTimer, None] = {}

    def now(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        """Jump ahead with nothing running meanwhile, as for a process that was suspended."""
        self._now += seconds

    async def sleep(self, seconds: float) -> None:
        """Move ahead at once, running each timer on the way to its end."""
        until = self._now + seconds
        await asyncio.sleep(0)
        while due := [timer for timer in self._waiting if timer.due <= until]:
            timer = min(due, key=lambda timer: timer.due)
            timer.cancel()
            self._now = max(self._now, timer.due)
            await asyncio.wait([timer.context.run(self._start, timer.action)])
        self._now = max(self._now, until)

    def call_later(self, seconds: float, action: Action) -> Timer:
        timer = _VirtualTimer(self._now + seconds, action, self._waiting)
        self._waiting[timer] = None
        return timer


SYSTEM_CLOCK = Clock()
