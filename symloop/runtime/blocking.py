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
from symloop.runtime.subagents import CALLER, current_caller

T = TypeVar("T")

_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process: a fork inherits the loop but not its thread.


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end from code that is not async."""
    caller, parent = CALLER.get(), current_caller()
    loop = parent.run.event_loop if parent else _background_loop()  # A sub-agent runs on its parent's loop.
    if _running_loop() is loop:
        work.close()
        raise ConfigError("A blocking call in an async tool would stop the run that it waits for. Use `await`.")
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


def _background_loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=(loop,), name="symloop", daemon=True).start()
        return _loops[os.getpid()]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(KeyboardInterrupt, SystemExit):  # A task raised it, and passes it to its own caller.
            loop.run_forever()


@atexit.register
def _close_connections() -> None:
    if loop := _loops.get(os.getpid()):
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(timeout=2)
