"""Threads that run transactions for any number of event loops, many jobs to one commit.

Jobs that share a lock run on one thread at a time, and other jobs can pass them on another thread. Jobs that are tried
until done also keep their order among those that share a lock, so no session is released before its reply is saved.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from symloop.store.backends.backend import Work

JOBS_PER_COMMIT = 64
RETRY_PAUSE_S = 0.1
STOP_PATIENCE_S = 2.0


@dataclass(slots=True, eq=False, kw_only=True)
class Job:
    """One piece of work on its way through the queue. `Backend.run` and `Backend.save` explain the options."""

    work: Work[Any]
    locks: Sequence[str]
    reads: Sequence[str] = ()
    repeatable: bool = True
    until_done: bool = False
    wait_out_failure: bool = False
    fallback: Work[object] | None = None
    future: asyncio.Future[Any] | None = None
    """What the caller awaits, if there is a caller."""
    caller_is_leaving: bool = False
    """Whether the caller is being cancelled, and so should hear of a failure at once."""
    queued_at: float = field(default_factory=time.monotonic)
    not_before: float = 0.0
    commits_alone: bool = False
    """Set after a failed commit that may have been this job's fault, so that it does not fail others again."""
    result: Any = None
    error: BaseException | None = None
    is_answered: bool = False


class Committer(Protocol):
    """What one thread commits its jobs with."""

    def commit(self, jobs: list[Job]) -> list[Job]:
        """Give each job its result or its error, and return the jobs to queue again instead."""

    def close(self) -> None:
        """Called when the thread ends."""


class Workers:
    """A queue of jobs, and up to `most_threads` threads that are started as they are needed."""

    def __init__(self, new_committer: Callable[[], Committer], most_threads: int) -> None:
        self.stopping = False
        self._new_committer = new_committer
        self._most_threads = most_threads
        self._mutex = threading.Lock()
        self._one_stop_at_a_time = threading.Lock()
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._queued: list[Job] = []
        self._locked: set[str] = set()
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._finished_jobs = 0

    def submit(self, job: Job) -> None:
        """Queue a job. Any thread may call this."""
        with self._mutex:
            self._queued.append(job)
            if self._locked.isdisjoint(job.locks):
                self._wake_or_start_thread()

    def stop(self) -> None:
        """Wait until the queue is empty and the threads have ended, or until no job has finished for a while.

        In that case the threads go on trying, but they keep no process from exiting.
        """
        with self._one_stop_at_a_time:
            with self._mutex:
                self.stopping = True
                threads = list(self._threads)
                while self._idle:
                    self._wake_or_start_thread()
            finished_jobs = -1
            while threads and finished_jobs != self._finished_jobs:
                finished_jobs = self._finished_jobs
                threads[-1].join(STOP_PATIENCE_S)
                if not threads[-1].is_alive():
                    threads.pop()
                    finished_jobs = -1
            self.stopping = False

    def _wake_or_start_thread(self) -> None:
        if self._idle:
            self._idle -= 1
            self._wake_ups.put(None)
        elif len(self._threads) < self._most_threads:
            self._threads.append(threading.Thread(target=self._serve, name="symloop-store", daemon=True))
            self._threads[-1].start()

    def _serve(self) -> None:
        committer = self._new_committer()
        tried: list[Job] = []
        again: list[Job] = []
        while True:
            finished = [job for job in tried if job not in again]
            with self._mutex:
                for job in tried:
                    self._locked.difference_update(job.locks)
                self._finished_jobs += len(finished)
                self._queued[:0] = again
                tried = self._take()
                has_more = bool(self._queued)
                is_ending = self.stopping and not tried and not has_more
                if is_ending:
                    self._threads.remove(threading.current_thread())
                elif not tried:
                    self._idle += 1  # Before answering, so that the caller's next job does not start another thread.
            answer(finished)
            if is_ending:
                return committer.close()
            if tried:
                again = committer.commit(tried)
            else:
                finished = again = []
                self._sleep(RETRY_PAUSE_S if has_more else None)

    def _sleep(self, timeout_s: float | None) -> None:
        try:
            self._wake_ups.get(timeout=timeout_s)
        except Empty:
            with self._mutex:
                if self._idle:
                    self._idle -= 1
                else:  # Someone has just counted this thread as woken.
                    self._wake_ups.get()

    def _take(self) -> list[Job]:
        """Remove from the queue the jobs for one commit, and lock what they lock."""
        if not self._queued:
            return []
        now = time.monotonic()
        taken: list[Job] = []
        left: list[Job] = []
        ready: list[Job] = []
        awaited: set[str] = set()  # The locks of jobs that are left, and that later ones must not pass.
        for job in self._queued:
            is_ready = job.not_before <= now and self._locked.isdisjoint(job.locks)
            is_ready = is_ready and (not job.until_done or awaited.isdisjoint(job.locks))
            if is_ready and _has_room_for(job, taken):
                taken.append(job)
                continue
            left.append(job)
            if is_ready:
                ready.append(job)
            if job.until_done:
                awaited.update(job.locks)
        self._queued = left
        for job in taken:
            self._locked.update(job.locks)
        if not self.stopping and any(self._locked.isdisjoint(job.locks) for job in ready):
            self._wake_or_start_thread()
        return taken


def answer(jobs: list[Job]) -> None:
    """Pass each job's result or error to its caller, on the caller's event loop."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Job]] = {}
    for job in jobs:
        if job.future is not None:
            by_loop.setdefault(job.future.get_loop(), []).append(job)
    for loop, its_jobs in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_wake_callers, its_jobs)


def _wake_callers(jobs: list[Job]) -> None:
    for job in jobs:
        job.is_answered = True
        if job.future is not None and not job.future.done():
            job.future.set_result(None)


def _has_room_for(job: Job, taken: list[Job]) -> bool:
    return not taken or (len(taken) < JOBS_PER_COMMIT and not (job.commits_alone or taken[0].commits_alone))
