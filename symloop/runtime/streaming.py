"""A run as an async iterator of its events."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from symloop.events import Event
from symloop.runtime.run import Consumer


async def stream_of(execute: Callable[[Consumer], Coroutine[Any, Any, object]]) -> AsyncGenerator[Event]:
    """Closing or dropping the iterator cancels the run, and waits until its holds have ended."""
    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    task = asyncio.create_task(execute(Consumer(queue.put_nowait, queue.join)))
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while (event := await queue.get()) is not None:
            yield event
            queue.task_done()
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
