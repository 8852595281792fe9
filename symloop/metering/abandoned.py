"""Calls whose callers were cancelled, and whose replies are being read in the background to learn what they cost."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any

from symloop.clock import Clock
from symloop.logs import log

_finishing: set[asyncio.Task[None]] = set()


def finish_in_background(
    settling: Coroutine[Any, Any, None], sending: asyncio.Task[Any], clock: Clock, limit_s: float
) -> None:
    """Run `settling` with nobody waiting for it. After `limit_s`, cancel the request that it waits for."""

    async def give_up() -> None:
        sending.cancel()

    def forget(task: asyncio.Task[None]) -> None:
        timer.cancel()
        _finishing.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log("warning", "settling_failed", error=type(error).__name__)

    timer, task = clock.call_later(limit_s, give_up), asyncio.create_task(settling)
    _finishing.add(task)  # An event loop keeps only weak references to its tasks.
    task.add_done_callback(forget)


async def finish_abandoned_calls(within_s: float) -> None:
    """Wait this long for the replies that this event loop still reads for cancelled runs, and charge the rest.

    Call it before a process ends. Otherwise every such call is charged at its worst case, as uncertain.
    """
    loop = asyncio.get_running_loop()
    if tasks := [task for task in _finishing.copy() if task.get_loop() is loop]:
        _, unfinished = await asyncio.wait(tasks, timeout=within_s)
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
