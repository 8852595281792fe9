"""Async from sync code.

One background loop serves every caller. So connections are reused from call to call, and it does not matter that
the caller's thread has a loop of its own, as in a notebook.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from symloop.errors import ConfigError
from symloop.metering import finish_abandoned_calls
from symloop.runtime.finishing import finish_tool_calls
from symloop.runtime.subagents import local_caller

T = TypeVar("T")

# How long an ending process waits for what cancelled runs left behind. A side effect matters more than a charge.
TOOLS_AT_EXIT_S, REPLIES_AT_EXIT_S = 30, 2

_lock = threading.Lock()
# By process and name. A fork inherits the loops, but not the threads that run them.
_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end from code that is not async."""
    try:
        caller = local_caller()
        parent = caller.run if caller and not caller.run.has_ended else None
        loop = parent.event_loop if parent else background_loop()  # A sub-agent runs on its parent's loop.
        if _running_loop() is loop:
            raise ConfigError("A blocking call in an async tool would stop the run that it waits for. Use `await`.")
    except ConfigError:
        work.close()  # Or Python would add a warning that it was never awaited.
        raise
    started, ended = Future[asyncio.Task[T]](), Future[asyncio.Task[T]]()

    def start() -> None:
        started.set_result(task := loop.create_task(work))
        task.add_done_callback(ended.set_result)
        if caller and caller.is_abandoned:
            task.cancel()
        elif caller and parent:
            caller.blocking.add(task)
            task.add_done_callback(caller.blocking.discard)

    loop.call_soon_threadsafe(start)
    try:
        task = ended.result()
    except BaseException:  # Ctrl-C: let the run end its holds and save its session.
        loop.call_soon_threadsafe(lambda: started.result().cancel())
        ended.result()
        raise
    return task.result()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def background_loop(name: str = "symloop") -> asyncio.AbstractEventLoop:
    """This process's event loop of that name, which runs on a thread of its own."""
    key = (os.getpid(), name)
    with _lock:
        if key not in _loops:
            loop = _loops[key] = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=(loop,), name=name, daemon=True).start()
        return _loops[key]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(KeyboardInterrupt, SystemExit):  # A task raised it, and passes it to its own caller.
            loop.run_forever()


@atexit.register
def _shut_down() -> None:
    async def finish() -> None:
        await asyncio.gather(finish_tool_calls(TOOLS_AT_EXIT_S), finish_abandoned_calls(REPLIES_AT_EXIT_S))
        await asyncio.get_running_loop().shutdown_asyncgens()  # This closes the connections.

    for loop in [loop for (process_id, _), loop in _loops.items() if process_id == os.getpid()]:
        with suppress(TimeoutError, KeyboardInterrupt):
            asyncio.run_coroutine_threadsafe(finish(), loop).result(timeout=TOOLS_AT_EXIT_S + 2)
