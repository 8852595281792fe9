"""A run as an async iterator of its events."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import suppress
from typing import Any

from symloop.errors import SessionError
from symloop.events import Event


class StreamReader:
    """The run's view of whoever iterates `stream`: a queue of events, and whether all of them have been read."""

    def __init__(self) -> None:
        self.task = asyncio.current_task()
        """The task that last asked for an event."""
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._has_read_all = asyncio.Event()
        self._is_released = self._has_left = False

    def receive(self, event: Event | None) -> None:
        """Queue an event. None ends the stream."""
        if threading.get_ident() != self._thread:  # A sub-agent's event.
            with suppress(RuntimeError):  # The reader's event loop has closed.
                self._loop.call_soon_threadsafe(self.receive, event)
            return
        if not self._is_released:
            self._has_read_all.clear()
        self._events.put_nowait(event)

    async def next(self) -> Event | None:
        """The next event, or None at the end."""
        self.task = asyncio.current_task()
        if self._events.empty():
            self._has_read_all.set()
        return await self._events.get()

    async def caught_up(self) -> None:
        """Return once the reader has taken every event and asked for another."""
        if self._loop is asyncio.get_running_loop():  # A sub-agent on another event loop cannot wait on this one.
            await self._has_read_all.wait()
            if self._has_left:
                raise SessionError(
                    "The task that was reading this stream left it, and began another run on its session."
                )

    def release(self, *, has_left: bool = False) -> None:
        """From now on nobody waits for the reader. If it `has_left`, the run ends instead of going on unread."""
        self._is_released = True
        self._has_left |= has_left
        self._has_read_all.set()


async def stream_of(execute: Callable[[StreamReader], Coroutine[Any, Any, object]]) -> AsyncGenerator[Event]:
    """Run `execute` and yield its events. Closing or dropping the iterator cancels it."""
    reader = StreamReader()
    task = asyncio.create_task(execute(reader))
    task.add_done_callback(lambda _: reader.receive(None))
    task.add_done_callback(lambda _: reader.release())  # A sub-agent may outlive the run.
    try:
        while (event := await reader.next()) is not None:
            yield event
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
