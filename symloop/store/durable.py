"""What the SQLite and PostgreSQL stores share: worker threads, signing keys, and what to do when a commit fails."""

from __future__ import annotations

import asyncio
import threading
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cached_property

from symloop.errors import StoreError, SymloopError
from symloop.store.base import Store
from symloop.store.chain import Chain, public_key
from symloop.store.engine import Retry, Snapshot, T, Transaction
from symloop.store.keys import Keys
from symloop.store.sql import Connection, SqlTransaction
from symloop.store.workers import Answer, Job, Workers

BUSY_PATIENCE_S = 30.0
RETRY_PAUSE_S = 0.1
BACKGROUND_RETRY_S = 1.0
KEY_RECHECK_S = 5.0


class DurableStore(Store):
    durable = True
    where: str
    """The database, in words that hold no password."""
    _most_connections: int
    _gapless: bool
    _driver_errors: tuple[type[Exception], ...]

    @abstractmethod
    def _connect(self, create: bool) -> Connection:
        """Connect and check the schema. `create` makes one where there is none."""

    @abstractmethod
    def _show_life(self) -> None:
        """Make sure that other processes can tell that this writer is alive."""

    @abstractmethod
    def _end_life(self) -> None: ...

    @abstractmethod
    def _patience_s(self, error: Exception) -> float:
        """For how long this failure is worth retrying: 0 if it will not pass by itself."""

    def _explain(self, error: Exception) -> str:
        return str(error)

    def _in_use(self) -> AbstractContextManager[object]:
        """Held around each use of a worker's connection."""
        return nullcontext()

    @cached_property
    def keys(self) -> Keys:
        return Keys()

    async def rotate_key(self) -> str:
        public = await asyncio.to_thread(self.keys.rotate)
        for lane in self._lanes:
            lane.recheck_key_at = 0.0
        return public

    async def close(self) -> None:
        await asyncio.to_thread(self._workers.stop)
        await asyncio.to_thread(self._end_life)

    def _run(
        self,
        work: Callable[[Transaction], T],
        locks: Sequence[str] = (),
        reads: Sequence[str] = (),
        retry: Retry = "briefly",
    ) -> Awaitable[T]:
        answer = Answer()
        self._workers.submit(Job(work, locks, reads, retry, answer))
        return answer

    def _run_later(self, work: Callable[[Transaction], object], locks: Sequence[str]) -> None:
        self._workers.submit(Job(work, locks, (), "until done", None))

    @contextmanager
    def _snapshot(self) -> Iterator[Snapshot]:
        try:
            with closing(self._connect(create=False)) as connection:
                connection.begin_snapshot()
                tx = SqlTransaction(connection, self._writer, lambda: Chain(self.keys.private()))
                yield Snapshot(tx, self._gapless)
        except self._driver_errors as error:
            raise self._failure(error) from None

    def _trusted_keys(self) -> set[str]:
        return self.keys.trusted()

    def _failure(self, error: Exception, note: str = "") -> Exception:
        if isinstance(error, SymloopError):
            return type(error)(*error.args)  # Each run notes its own cost on the error that it gets.
        return StoreError(f"The store at {self.where} cannot be used: {self._explain(error)}{note}")

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._lanes: list[_Lane] = []
        self._workers = Workers(lambda: _Lane(self), self._most_connections)


class _Lane:
    """One worker's connection and chain."""

    def __init__(self, store: DurableStore) -> None:
        self.recheck_key_at = 0.0
        self._store = store
        self._connection: Connection | None = None
        self._chain: Chain | None = None
        store._lanes.append(self)

    def commit(self, jobs: list[Job]) -> list[Job]:
        store, committing = self._store, False
        locks = [lock for job in jobs for lock in job.locks]
        with store._in_use():
            try:
                self._connection = self._connection or store._connect(create=True)
                if locks:
                    store._show_life()
                tx = SqlTransaction(self._connection, store._writer, self._current_chain)
                tx.begin(locks, list({key for job in jobs for key in job.reads}))
                for job in jobs:
                    self._work(job, tx)
                committing = True
                tx.commit()
                return []
            except Exception as error:
                failure, connected = error, self._connection is not None
                self.disconnect()
                if connected:
                    self._chain = None  # We cannot know where it ends now, and a new one need not.
        return self._after(failure, jobs, connected, committing)

    def disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def close(self) -> None:
        with self._store._in_use():
            self.disconnect()
            self._store._lanes.remove(self)

    def _work(self, job: Job, tx: Transaction) -> None:
        try:
            job.result, job.error = job.work(tx), None
        except self._store._driver_errors:
            raise
        except Exception as error:
            job.error = error

    def _after(self, failure: Exception, jobs: list[Job], connected: bool, committing: bool) -> list[Job]:
        """Sort the jobs of a failed commit into those that fail with it and those that go again."""
        store, again = self._store, []
        patience_s = 0.0 if store._workers.stopping else store._patience_s(failure)
        # A busy lock or a refused statement may be the fault of one job, and the rest should not share its fate.
        split = connected and len(jobs) > 1 and patience_s in (0.0, BUSY_PATIENCE_S)
        for job in jobs:
            job.suspect |= split
            in_time = job.retry == "until done" or time.monotonic() - job.queued_at < patience_s
            if committing and job.retry == "unless it may have committed":
                job.error = store._failure(failure, " The change may or may not have been saved.")
            elif in_time if patience_s else split:
                again.append(job)
            elif job.answer is None and not store._workers.stopping:
                timer = threading.Timer(BACKGROUND_RETRY_S, store._workers.submit, [job])
                timer.daemon = True
                timer.start()
            else:
                job.error = store._failure(failure)
        if again and patience_s:
            time.sleep(RETRY_PAUSE_S)
        return again

    def _current_chain(self) -> Chain:
        """The chain to sign on. A key that another process has rotated is noticed within seconds."""
        if self._chain is None or time.monotonic() >= self.recheck_key_at:
            key = self._store.keys.private()
            self.recheck_key_at = time.monotonic() + KEY_RECHECK_S
            if self._chain is None or public_key(key) != public_key(self._chain.key):
                self._chain = Chain(key)
        return self._chain
