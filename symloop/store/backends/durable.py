"""What the SQLite and PostgreSQL backends share: worker threads, signing keys, and releasing a cancelled caller."""

from __future__ import annotations

import asyncio
import atexit
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any
from weakref import WeakSet

from symloop.errors import StoreError, SymloopError
from symloop.store.backends.backend import Backend, Snapshot, T, Work
from symloop.store.backends.committer import Failure, SqlCommitter
from symloop.store.backends.sql import Connection, SqlTransaction
from symloop.store.backends.workers import Job, Workers
from symloop.store.signing.chain import Chain
from symloop.store.signing.keys import Keys

# A cancelled caller waits this long for its write. That is enough for a working database, so what the caller does
# next, or the end of its process, normally comes after the write.
CANCEL_GRACE_S = 0.25

_durable_backends: WeakSet[DurableBackend] = WeakSet()


class DurableBackend(Backend):
    """An SQL database. A subclass says how to connect, how writers show that they are alive, and what errors mean."""

    durable = True
    most_connections: int
    gapless: bool
    """Whether the positions of entries have no gaps."""
    driver_errors: tuple[type[Exception], ...]

    def __init__(self) -> None:
        super().__init__()
        _durable_backends.add(self)

    @abstractmethod
    def connect(self, *, create: bool) -> Connection:
        """Connect, and migrate an older format. With `create`, make the tables where there are none."""

    @abstractmethod
    def announce_writer(self) -> None:
        """Make sure that other processes can tell that this writer is alive."""

    @abstractmethod
    def withdraw_writer(self) -> None:
        """Undo `announce_writer`, so that other processes recover what this one leaves open."""

    @abstractmethod
    def classify(self, error: Exception) -> Failure:
        """What an error from the database means."""

    def using_connection(self) -> AbstractContextManager[object]:
        """Entered around each use of a worker's connection."""
        return nullcontext()

    @cached_property
    def keys(self) -> Keys:
        """This host's keys."""
        return Keys()

    @property
    def is_closing(self) -> bool:
        """Whether `close` is waiting for the queue to empty."""
        return self._workers.stopping

    async def run(
        self, work: Work[T], *, locks: Sequence[str] = (), reads: Sequence[str] = (), repeatable: bool = True
    ) -> T:
        result: T = await self._complete(Job(work=work, locks=locks, reads=reads, repeatable=repeatable))
        return result

    async def save(
        self,
        work: Work[T],
        *,
        locks: Sequence[str],
        reads: Sequence[str] = (),
        fallback: Work[object] | None = None,
        wait_out_failure: bool = True,
    ) -> T | None:
        job = Job(
            work=work, locks=locks, reads=reads, until_done=True, wait_out_failure=wait_out_failure, fallback=fallback
        )
        result: T | None = await self._complete(job)
        return result

    def run_later(self, work: Work[object], *, locks: Sequence[str], until_done: bool = True) -> None:
        self._workers.submit(Job(work=work, locks=locks, until_done=until_done, fallback=work if until_done else None))

    @contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        try:
            with closing(self.connect(create=False)) as connection:
                connection.begin_snapshot()
                tx = SqlTransaction(connection, writer=self.writer, chain=lambda: Chain(self.keys.private()))
                yield Snapshot(tx, gapless=self.gapless)
        except self.driver_errors as error:
            raise self.error_for(error) from None

    def trusted_keys(self) -> set[str]:
        return self.keys.trusted()

    async def rotate_key(self) -> str:
        public = await asyncio.to_thread(self.keys.rotate)
        for committer in self.committers:
            committer.recheck_key()
        return public

    async def close(self) -> None:
        await asyncio.to_thread(self.close_now)

    def close_now(self) -> None:
        """`close`, blocking the thread."""
        self._workers.stop()
        self.withdraw_writer()

    def error_for(self, error: Exception, note: str = "") -> Exception:
        """The error that a caller gets for a failure of the database."""
        if isinstance(error, SymloopError):
            return type(error)(*error.args)  # A copy, because each run notes its own cost on the error that it gets.
        return StoreError(f"The store at {self.where} cannot be used: {self.classify(error).explanation}{note}")

    def start_in_process(self) -> None:
        super().start_in_process()
        self.committers: list[SqlCommitter] = []
        self._workers = Workers(lambda: SqlCommitter(self), self.most_connections)

    async def _complete(self, job: Job) -> Any:
        task = asyncio.current_task()
        job.caller_is_leaving = bool(task and task.cancelling())
        job.future = asyncio.get_running_loop().create_future()
        self._workers.submit(job)
        try:
            if job.caller_is_leaving and job.until_done:
                await asyncio.wait([job.future], timeout=CANCEL_GRACE_S)
            else:
                await job.future
        except asyncio.CancelledError:
            job.caller_is_leaving = True
            await _wait_out_grace(job)
            raise
        if job.is_answered and job.error:
            raise job.error
        return job.result if job.is_answered else None


async def _wait_out_grace(job: Job) -> None:
    deadline = time.monotonic() + CANCEL_GRACE_S
    while not job.is_answered and (left_s := deadline - time.monotonic()) > 0:
        job.future = asyncio.get_running_loop().create_future()
        with suppress(asyncio.CancelledError):  # The first cancellation is raised again in a moment.
            await asyncio.wait([job.future], timeout=left_s)


@atexit.register
def _close_all() -> None:
    for backend in list(_durable_backends):
        backend.close_now()
