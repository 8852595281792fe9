"""Threads that run transactions for any number of event loops, many to one commit.

Jobs that share a lock run on one thread at a time. Others can pass them on another thread.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Protocol

from symloop.store.engine import Retry, Transaction

JOBS_PER_COMMIT = 64


class Answer(asyncio.Future[Any]):
    """A future that refuses cancellation. The task that awaits it is then cancelled as soon as it is done."""

    def cancel(self, msg: Any = None) -> bool:
        return False


@dataclass(slots=True, eq=False)
class Job:
    work: Callable[[Transaction], Any]
    locks: Sequence[str]
    reads: Sequence[str]
    retry: Retry
    answer: Answer | None
    queued_at: float = field(default_factory=time.monotonic)
    suspect: bool = False
    """It was in a commit that failed, and now goes apart so as not to fail others."""
    result: Any = None
    error: BaseException | None = None


class Lane(Protocol):
    def commit(self, jobs: list[Job]) -> list[Job]:
        """Give each job its result or its error, and return those to try again instead."""

    def close(self) -> None: ...


class Workers:
    def __init__(self, new_lane: Callable[[], Lane], most: int) -> None:
        self.stopping = False
        self._new_lane = new_lane
        self._most = most
        self._mutex = threading.Lock()
        self._one_stop_at_a_time = threading.Lock()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._queued: list[Job] = []
        self._locked: set[str] = set()
        self._threads: list[threading.Thread] = []
        self._idle = 0

    def submit(self, job: Job) -> None:
        with self._mutex:
            self._queued.append(job)
            if self._locked.isdisjoint(job.locks):
                self._call_for_help()

    def stop(self) -> None:
        """Wait until the queue is empty and the threads have ended."""
        with self._one_stop_at_a_time:
            with self._mutex:
                self.stopping = True
                threads = list(self._threads)
                while self._idle:
                    self._call_for_help()
            for thread in threads:
                thread.join()
            self.stopping = False

    def _call_for_help(self) -> None:
        if self._idle:
            self._idle -= 1
            self._bell.put(None)
        elif len(self._threads) < self._most:
            self._threads.append(threading.Thread(target=self._serve, name="symloop-store", daemon=True))
            self._threads[-1].start()

    def _serve(self) -> None:
        lane = self._new_lane()
        done: list[Job] = []
        again: list[Job] = []
        while True:
            with self._mutex:
                for job in done:
                    self._locked.difference_update(job.locks)
                self._queued += again
                jobs = self._take()
                ending = self.stopping and not jobs
                if ending:
                    self._threads.remove(threading.current_thread())
                elif not jobs:
                    self._idle += 1  # Before answering, so that the caller's next job does not start another thread.
            _answer([job for job in done if job not in again])
            done, again = jobs, lane.commit(jobs) if jobs else []
            if ending:
                return lane.close()
            if not jobs:
                self._bell.get()

    def _take(self) -> list[Job]:
        taken: list[Job] = []
        left: list[Job] = []
        for job in self._queued:
            if len(taken) < JOBS_PER_COMMIT and self._locked.isdisjoint(job.locks) and _can_join(job, taken):
                taken.append(job)
            else:
                left.append(job)
        self._queued = left
        for job in taken:
            self._locked.update(job.locks)
        if any(self._locked.isdisjoint(job.locks) for job in left):
            self._call_for_help()
        return taken


def _can_join(job: Job, taken: list[Job]) -> bool:
    return not taken or not (job.suspect or taken[0].suspect)


def _answer(jobs: list[Job]) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[Job]] = {}
    for job in jobs:
        if job.answer is not None:
            by_loop.setdefault(job.answer.get_loop(), []).append(job)
    for loop, done in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_deliver, done)


def _deliver(jobs: list[Job]) -> None:
    for job in jobs:
        assert job.answer is not None
        if job.error is None:
            job.answer.set_result(job.result)
        else:
            job.answer.set_exception(job.error)
