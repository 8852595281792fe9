"""Threads for the requests of sync clients.

A `ThreadPoolExecutor` would make Ctrl-C wait for each reply, and refuses work once the main thread has ended.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue

MAX_IDLE_THREADS = 16

Job = Callable[[], object]

_idle: list[SimpleQueue[Job]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # A fork inherits the queues but not their threads.


def run_in_thread(job: Job) -> None:
    """Start the job at once, in this context, on a thread that does not keep the process alive."""
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_work, args=[jobs], name="symloop-meter-call", daemon=True).start()
    jobs.put(partial(copy_context().run, job))


def _work(jobs: SimpleQueue[Job]) -> None:
    while True:
        jobs.get()()
        if len(_idle) >= MAX_IDLE_THREADS:
            return
        _idle.append(jobs)
