"""Calls whose callers were cancelled, and whose replies are being read in the background to learn what they cost."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from symloop.clock import Clock
from symloop.logs import log

_finishing: dict[asyncio.Task[None], Callable[[], Awaitable[object]]] = {}
"""Each task that settles such a call, with the way to charge the call in full without it."""


def finish_in_background(
    settling: Coroutine[Any, Any, None],
    *,
    sending: asyncio.Task[Any],
    clock: Clock,
    limit_s: float,
    charge_in_full: Callable[[], Awaitable[object]],
) -> None:
    """Run `settling` with nobody waiting for it. After `limit_s`, cancel the request that it waits for."""

    async def give_up() -> None:
        sending.cancel()

    def forget(task: asyncio.Task[None]) -> None:
        timer.cancel()
        _finishing.pop(task, None)
        if not task.cancelled() and (error := task.exception()):
            log("warning", "settling_failed", error=type(error).__name__)

    timer, task = clock.call_later(limit_s, give_up), asyncio.create_task(settling)
    _finishing[task] = charge_in_full  # An event loop keeps only weak references to its tasks.
    task.add_done_callback(forget)


async def charge_stranded_calls() -> None:
    """End the holds whose event loop has stopped. They would otherwise keep other calls waiting for ever.

    If that loop does run again, the real cost takes the place of this charge.
    """
    for task in list(_finishing):
        if not task.get_loop().is_running() and (charge_in_full := _finishing.pop(task, None)):
            await charge_in_full()


async def finish_abandoned_calls(within_s: float) -> None:
    """Wait this long for the replies that this event loop still reads for cancelled runs, and charge the rest.

    Call it before a process ends. Otherwise every such call is charged at its worst case, as uncertain.
    """
    loop = asyncio.get_running_loop()
    if tasks := [task for task in list(_finishing) if task.get_loop() is loop]:
        _, unfinished = await asyncio.wait(tasks, timeout=within_s)
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
