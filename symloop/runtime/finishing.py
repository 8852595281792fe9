"""Tool calls that run to their end after their run was cancelled, so that a side effect is not cut in half."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack

from symloop.logs import log
from symloop.runtime.run import Run

_finishing: set[asyncio.Task[None]] = set()


def finish_in_background(run: Run, in_use: AsyncExitStack) -> None:
    """Give up the run's session, by closing `in_use`, once its remaining calls have saved their results."""

    async def finish() -> None:
        try:
            async with in_use:
                await asyncio.gather(*run.tool_activity.finishing, return_exceptions=True)
        except Exception as error:  # Nobody is left to raise it to.
            log("warning", "result_not_saved", run_id=run.id, error=type(error).__name__)
        finally:
            run.has_ended = True

    task = asyncio.create_task(finish())
    _finishing.add(task)  # The event loop refers to tasks only weakly.
    task.add_done_callback(_finishing.discard)


async def finish_tool_calls(within_s: float | None = None) -> None:
    """Wait for the calls on this event loop that have outlived their runs, for at most `within_s`."""
    if tasks := [task for task in _finishing.copy() if task.get_loop() is asyncio.get_running_loop()]:
        await asyncio.wait(tasks, timeout=within_s)
