"""One worker thread's connection and chain, and what becomes of its jobs when a commit fails."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple, Protocol

from symloop.logs import log
from symloop.store.backends.backend import Transaction
from symloop.store.backends.sql import Connection, SqlTransaction
from symloop.store.backends.workers import RETRY_PAUSE_S, Job
from symloop.store.signing.chain import Chain, public_key
from symloop.store.signing.keys import Keys

BUSY_PATIENCE_S = 30.0
FALLBACK_RETRY_S = 1.0
KEY_RECHECK_S = 5.0


class Failure(NamedTuple):
    """What an error from the database means."""

    explanation: str
    may_pass: bool = False
    """Whether the same work can succeed later, as after an outage or a full disk."""
    patience_s: float = 0.0
    """For how long work that can be given up is tried again."""
    is_outage: bool = False
    """Whether it fails every job alike. Otherwise one job may be to blame."""


class Database(Protocol):
    """What a committer needs of its backend. `DurableBackend` documents each member."""

    writer: str
    where: str
    driver_errors: tuple[type[Exception], ...]
    committers: list[SqlCommitter]

    @property
    def keys(self) -> Keys: ...
    @property
    def is_closing(self) -> bool: ...
    def connect(self, *, create: bool) -> Connection: ...
    def announce_writer(self) -> None: ...
    def using_connection(self) -> AbstractContextManager[object]: ...
    def classify(self, error: Exception) -> Failure: ...
    def error_for(self, error: Exception, note: str = "") -> Exception: ...


class SqlCommitter:
    """Commits jobs in groups. It connects when it is first used, and again after each failure."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: Connection | None = None
        self._chain: Chain | None = None
        self._recheck_key_at = 0.0
        database.committers.append(self)

    def commit(self, jobs: list[Job]) -> list[Job]:
        """Run the jobs in one transaction, and return the jobs to queue again."""
        database, was_committing = self._database, False
        locks = [lock for job in jobs for lock in job.locks]
        with database.using_connection():
            try:
                self._connection = self._connection or database.connect(create=True)
                if locks:
                    database.announce_writer()
                tx = SqlTransaction(self._connection, writer=database.writer, chain=self._current_chain)
                tx.begin(locks, list({key for job in jobs for key in job.reads}))
                for job in jobs:
                    self._run(job, tx)
                was_committing = True
                tx.commit()
                return []
            except Exception as caught:
                error, was_connected = caught, self._connection is not None
                self.disconnect()
                if was_connected:
                    self._chain = None  # We cannot know which of its entries were saved, so we begin a new one.
        failure = database.classify(error)
        one_may_be_to_blame = was_connected and len(jobs) > 1 and not failure.is_outage
        again = []
        for job in jobs:
            if was_committing and not job.repeatable:
                job.error = database.error_for(error, " The change may or may not have been saved.")
            elif one_may_be_to_blame:
                job.commits_alone = True
                again.append(job)
            elif next_try := self._after_failure(job, error, failure):
                again.append(next_try)
        return again

    def recheck_key(self) -> None:
        """Read the signing key again before the next entry."""
        self._recheck_key_at = 0.0

    def disconnect(self) -> None:
        """Close the connection, and so roll back what is not committed."""
        if self._connection:
            self._connection.close()
            self._connection = None

    def close(self) -> None:
        """Disconnect for good."""
        with self._database.using_connection():
            self.disconnect()
            self._database.committers.remove(self)

    def _run(self, job: Job, tx: Transaction) -> None:
        try:
            job.result, job.error = job.work(tx), None
        except self._database.driver_errors:
            raise
        except Exception as error:
            job.error = error

    def _after_failure(self, job: Job, error: Exception, failure: Failure) -> Job | None:
        """The job to queue in this one's place. Unless that is the job itself, its caller gets the error."""
        database, now = self._database, time.monotonic()
        is_patient = now - job.queued_at < failure.patience_s and not (job.caller_is_leaving or database.is_closing)
        must_be_saved = job.until_done and failure.may_pass
        if must_be_saved and not job.not_before:
            log("warning", "store_write_delayed", store=database.where, why=failure.explanation)
        job.not_before = now + RETRY_PAUSE_S
        if is_patient or (must_be_saved and (job.wait_out_failure or job.caller_is_leaving or job.future is None)):
            return job
        job.error = database.error_for(error)
        if must_be_saved:
            return replace(job, future=None)
        if job.fallback and not database.is_closing:
            pause_s = FALLBACK_RETRY_S if job.work is job.fallback else 0.0
            return replace(job, work=job.fallback, future=None, not_before=now + pause_s)
        return None

    def _current_chain(self) -> Chain:
        """The chain to sign on. A key that another process has rotated is noticed within seconds."""
        if self._chain is None or time.monotonic() >= self._recheck_key_at:
            key = self._database.keys.private()
            self._recheck_key_at = time.monotonic() + KEY_RECHECK_S
            if self._chain is None or public_key(key) != public_key(self._chain.key):
                self._chain = Chain(key)
        return self._chain
