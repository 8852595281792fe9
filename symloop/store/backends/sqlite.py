"""The backend in one SQLite file, shared by the processes of one machine."""

from __future__ import annotations

import asyncio
import sqlite3
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Any

from symloop.errors import StoreError
from symloop.store.backends import schema
from symloop.store.backends.committer import BUSY_PATIENCE_S, Failure
from symloop.store.backends.durable import DurableBackend
from symloop.store.backends.sql import Connection, Dialect, Statement, select_rows
from symloop.store.backends.writer_files import WriterFiles
from symloop.store.rows import FORMAT

LOCK_WAIT_S = 1.0
MIGRATION_WAIT_S = 600
ERASE_RETRY_S = 5.0

_BUSY = ("SQLITE_BUSY", "SQLITE_PROTOCOL")
_UNWRITABLE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_NOMEM")


class SQLiteBackend(DurableBackend):
    """One connection, since SQLite has one writer at a time whatever the locks that work names."""

    most_connections = 1
    gapless = True
    driver_errors = (sqlite3.Error,)

    def __init__(self, path: str | Path, *, migrations: schema.Migrations, make_folder: bool = True) -> None:
        self.path = Path(path).absolute()
        self.where = str(self.path)
        self._make_folder = make_folder
        self._migrations = migrations
        super().__init__()

    def connect(self, *, create: bool) -> Connection:
        if not self.path.exists():
            self._make_file(create)
        db = sqlite3.connect(self.path, timeout=LOCK_WAIT_S, isolation_level=None, check_same_thread=False)
        connection = _SQLiteConnection(db, self._writer_files)
        try:
            found = self._format_of(connection)
            if not found and not create:
                raise self._missing()
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA secure_delete = ON")  # A deleted session's text does not stay in free pages.
            db.execute("PRAGMA fullfsync = ON")  # On macOS a plain fsync stops at the drive's cache.
            if create:
                db.execute("PRAGMA journal_mode = WAL")
            if found < FORMAT:
                self._migrate(connection, wait_s=MIGRATION_WAIT_S if found else LOCK_WAIT_S)
        except BaseException:
            db.close()
            raise
        return connection

    def announce_writer(self) -> None:
        self._writer_files.announce(self.writer)

    def withdraw_writer(self) -> None:
        # If a worker is stuck on a locked database, the system frees our file when the process ends.
        if self._lock.acquire(timeout=LOCK_WAIT_S):
            try:
                self._disconnect()  # The last connection to close folds the write-ahead log into the database file.
                self._writer_files.withdraw()
            finally:
                self._lock.release()

    def classify(self, error: Exception) -> Failure:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(_BUSY):
            explanation = "another process has kept it locked. Let that process finish, or end it."
            return Failure(explanation, may_pass=True, patience_s=BUSY_PATIENCE_S, is_outage=True)
        explanation = f"{error}. It must be an SQLite file, or a new one, that you can write, on a disk with room."
        return Failure(explanation, may_pass=isinstance(error, OSError) or name.startswith(_UNWRITABLE))

    def using_connection(self) -> AbstractContextManager[object]:
        return self._lock

    async def erase_deleted(self) -> None:
        await asyncio.to_thread(self._empty_log_file)

    def start_in_process(self) -> None:
        super().start_in_process()
        self._lock = threading.RLock()
        self._writer_files = WriterFiles(self.path)
        self._erase_retry: threading.Timer | None = None

    def pause_for_fork(self) -> None:
        # A child that inherits an open connection believes that it has locks which it lacks, and can corrupt the file.
        self._lock.acquire()
        self._disconnect()

    def resume_after_fork(self) -> None:
        self._lock.release()

    def _disconnect(self) -> None:
        for committer in self.committers:
            committer.disconnect()

    def _format_of(self, connection: Connection) -> int:
        has_tables = connection.run("SELECT 1 FROM sqlite_master WHERE name = 'symloop_schema'")
        return schema.stored_format(connection, self.where) if has_tables else 0

    def _migrate(self, connection: Connection, wait_s: float) -> None:
        connection.run(f"PRAGMA busy_timeout = {wait_s * 1000:.0f}")
        connection.run("BEGIN IMMEDIATE")
        found = self._format_of(connection)  # Another process may have migrated while we waited.
        if 0 < found < FORMAT and self._writer_files.any_alive():
            raise schema.old_writer_error(self.where, found)
        schema.migrate(connection, self._migrations, found)
        connection.run("COMMIT")
        connection.run(f"PRAGMA busy_timeout = {LOCK_WAIT_S * 1000:.0f}")

    def _empty_log_file(self) -> None:
        """The write-ahead log keeps earlier versions of pages, deleted text included, until it is truncated."""
        with self._lock:
            if self._erase_retry:
                self._erase_retry.cancel()
            is_blocked = self.path.exists()
            with suppress(sqlite3.Error, StoreError), closing(self.connect(create=False)) as connection:
                is_blocked = connection.run("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
            if is_blocked:  # A long reader, such as an audit, still needs those pages.
                self._erase_retry = threading.Timer(ERASE_RETRY_S, self._empty_log_file)
                self._erase_retry.daemon = True
                self._erase_retry.start()

    def _make_file(self, create: bool) -> None:
        if not create:
            raise self._missing()
        if self._make_folder:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        elif not self.path.parent.is_dir():
            raise StoreError(
                f"The store's folder {self.path.parent} does not exist. Make it, or if you meant an absolute path, "
                'write four slashes, as in "sqlite:////var/lib/ledger.db".'
            )
        with suppress(FileExistsError):
            self.path.touch(0o600, exist_ok=False)  # SQLite gives its other files the same mode.

    def _missing(self) -> StoreError:
        return StoreError(f"There is no ledger at {self.where}. Check the store's path.")


class _SQLiteConnection(Connection):
    dialect = Dialect(key="TEXT", serial="INTEGER", blob="BLOB", clustered="WITHOUT ROWID", can_alter_columns=False)

    def __init__(self, db: sqlite3.Connection, writer_files: WriterFiles) -> None:
        super().__init__()
        self._data_version = 0
        self._db = db
        self._writer_files = writer_files

    def begin(self, locks: Sequence[str], reads: Sequence[str]) -> tuple[float, dict[str, str | None]]:
        self._db.execute("BEGIN IMMEDIATE" if locks else "BEGIN")
        (data_version,) = self._db.execute("PRAGMA data_version").fetchone()
        if data_version != self._data_version:  # Another connection has written since our last transaction.
            self._data_version = data_version
            self.known_rows.clear()
        fetched: dict[str, str | None] = {key: None for key in reads if key not in self.known_rows}
        if fetched:
            fetched.update(self.query(select_rows(list(fetched))))
        return time.time(), fetched

    def begin_snapshot(self) -> None:
        self._db.text_factory = lambda text: text.decode(errors="replace")  # An audit must get past damaged text.
        self._db.execute("BEGIN")

    def query(self, *statements: Statement) -> list[Any]:
        for sql, values in statements:
            cursor = self._db.execute(sql, values)
        return cursor.fetchall()

    def next_position(self) -> int:
        return int(self._db.execute("SELECT coalesce(max(position), 0) + 1 FROM symloop_entries").fetchone()[0])

    def is_alive(self, writer: str) -> bool:
        return self._writer_files.is_alive(writer)

    def close(self) -> None:
        self._db.close()
