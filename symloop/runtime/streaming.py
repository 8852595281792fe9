"""A run as an async iterator of its events."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from symloop.errors import SessionError
from symloop.events import Event


class Consumer:
    """Whoever iterates `stream`."""

    def __init__(self) -> None:
        self.task = asyncio.current_task()
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._is_hungry = asyncio.Event()
        self._is_released = self._has_left = False

    def receive(self, event: Event | None) -> None:
        if not self._is_released:
            self._is_hungry.clear()
        self._events.put_nowait(event)

    async def next(self) -> Event | None:
        self.task = asyncio.current_task()
        if self._events.empty():
            self._is_hungry.set()
        return await self._events.get()

    async def caught_up(self) -> None:
        await self._is_hungry.wait()
        if self._has_left:
            raise SessionError("The task that was reading this stream left it, and began another run on its session.")

    def release(self, *, has_left: bool = False) -> None:
        """From now on nobody waits for the reader."""
        self._is_released = True
        self._has_left |= has_left
        self._is_hungry.set()


async def stream_of(execute: Callable[[Consumer], Coroutine[Any, Any, object]]) -> AsyncGenerator[Event]:
    """Closing or dropping the iterator cancels the run, and waits until its holds have ended."""
    consumer = Consumer()
    task = asyncio.create_task(execute(consumer))
    task.add_done_callback(lambda _: consumer.receive(None))
    task.add_done_callback(lambda _: consumer.release())  # A sub-agent may outlive the run.
    try:
        while (event := await consumer.next()) is not None:
            yield event
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
