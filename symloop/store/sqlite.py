"""The store in one SQLite file, shared by the processes of one machine."""

from __future__ import annotations

import atexit
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from symloop.budget.pot_keys import escape
from symloop.errors import StoreError
from symloop.store.durable import BUSY_PATIENCE_S, DurableStore
from symloop.store.sql import Connection, Statement, check_version, schema, select_rows

# A process that closes any handle on a file loses its lock on it, so it must never probe the files of its own.
_own_writers: dict[str, int] = {}


class SQLiteStore(DurableStore):
    _most_connections = 1
    _gapless = True
    _driver_errors = (sqlite3.Error,)
    _life_file: tuple[int, Path] | None

    def __init__(self, path: str | Path, *, make_folder: bool = True) -> None:
        self.path = Path(path).absolute()
        self.where = str(self.path)
        self._make_folder = make_folder
        super().__init__()

    def _connect(self, create: bool) -> Connection:
        if not self.path.exists():
            self._make_file(create)
        db = sqlite3.connect(self.path, timeout=1.0, isolation_level=None, check_same_thread=False)
        try:
            is_new = self._is_new(db)
            if is_new and not create:
                raise self._missing()
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA secure_delete = ON")  # A deleted session's text does not stay in free pages.
            db.execute("PRAGMA fullfsync = ON")  # On macOS a plain fsync stops at the drive's cache.
            if create:
                db.execute("PRAGMA journal_mode = WAL")
            if is_new:
                db.execute("BEGIN IMMEDIATE")
                if self._is_new(db):
                    for statement in schema(key="TEXT", serial="INTEGER", blob="BLOB", clustered="WITHOUT ROWID"):
                        db.execute(statement)
                db.execute("COMMIT")
        except BaseException:
            db.close()
            raise
        return _SQLiteConnection(db, self._writers_folder())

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

    def _is_new(self, db: sqlite3.Connection) -> bool:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'symloop_schema'").fetchall():
            return True
        check_version(db.execute("SELECT max(version) FROM symloop_schema").fetchall()[0][0], self.where)
        return False

    def _writers_folder(self) -> Path:
        return Path(f"{self.path.resolve()}-writers")

    def _show_life(self) -> None:
        """Lock a file of our own. The system frees it when the process ends, and not before."""
        if self._life_file:
            return
        folder = self._writers_folder()
        folder.mkdir(mode=0o700, exist_ok=True)
        for path in folder.iterdir():
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - 60:  # A newer file may be about to be locked.
                    _is_locked(path)
        descriptor = os.open(folder / self._writer, os.O_RDWR | os.O_CREAT, 0o600)
        _own_writers[self._writer] = os.getpid()
        try:
            _lock(descriptor)
        except OSError:
            os.close(descriptor)
            raise
        self._life_file = (descriptor, folder / self._writer)
        atexit.register(self._end_life)

    def _end_life(self) -> None:
        self._pause()  # The last connection to close folds the write-ahead log into the database file.
        try:
            if self._life_file:
                (descriptor, path), self._life_file = self._life_file, None
                del _own_writers[self._writer]
                os.close(descriptor)
                with suppress(OSError):
                    path.unlink()
                atexit.unregister(self._end_life)
        finally:
            self._resume()

    def _patience_s(self, error: Exception) -> float:
        busy = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_PROTOCOL"))
        return BUSY_PATIENCE_S if busy else 0.0

    def _explain(self, error: Exception) -> str:
        if self._patience_s(error):
            return "another process has kept it locked. Let that process finish, or end it."
        return f"{error}. It must be an SQLite file, or a new one, that you can write, on a disk with room."

    def _in_use(self) -> AbstractContextManager[object]:
        return self._lock

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._lock = threading.RLock()
        self._life_file = None

    def _pause(self) -> None:
        # A child that inherits an open connection believes that it has locks which it lacks, and can corrupt the file.
        self._lock.acquire()
        for lane in self._lanes:
            lane.disconnect()

    def _resume(self) -> None:
        self._lock.release()


class _SQLiteConnection(Connection):
    def __init__(self, db: sqlite3.Connection, writers: Path) -> None:
        self._db = db
        self._writers = writers

    def begin(self, locks: Sequence[str], reads: Sequence[str]) -> tuple[float, list[Any]]:
        self._db.execute("BEGIN IMMEDIATE" if locks else "BEGIN")
        return time.time(), self.query(select_rows(reads)) if reads else []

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
        return _is_locked(self._writers / escape(writer))

    def close(self) -> None:
        self._db.close()


def _is_locked(path: Path) -> bool:
    """Whether a writer's file is locked. One that is not has served its purpose, and is removed."""
    if _own_writers.get(path.name) == os.getpid():
        return True
    try:
        with path.open("r+b") as file:
            _lock(file.fileno())
    except FileNotFoundError:
        return False
    except OSError:
        return True
    with suppress(OSError):
        path.unlink()
    return False


def _lock(descriptor: int) -> None:
    """Lock a file, or raise OSError if another process has. A forked child does not inherit the lock."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
