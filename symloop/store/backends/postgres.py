"""The backend in PostgreSQL, shared by any number of machines.

A transaction takes two round trips: one to lock and read, one to write and commit. Its locks are advisory, so they
cover rows that do not exist yet, and they are taken together in one order, so nested budgets cannot deadlock.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from symloop.errors import ConfigError, StoreError
from symloop.store.backends import schema
from symloop.store.backends.committer import BUSY_PATIENCE_S, Failure
from symloop.store.backends.durable import DurableBackend
from symloop.store.backends.sql import Connection, Dialect, Statement, select_rows
from symloop.store.rows import FORMAT

DOWN_PATIENCE_S = 3.0
HEARTBEAT_S = 1.0
GRACE_S = 5.0
"""How long a writer has to connect again before it counts as dead."""

# Both ends notice within half a minute that the other machine is gone.
_CONNECTION_DEFAULTS = {
    "application_name": "symloop",
    "connect_timeout": 3,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}
_SETTINGS = """
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET lock_timeout = '1s'; SET idle_in_transaction_session_timeout = '10s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_LIVENESS_TABLES = [
    "CREATE TABLE symloop_writers (id TEXT PRIMARY KEY, seen_at TIMESTAMPTZ NOT NULL)",
    # When each start of the server first had a client. A crash or a failover empties an unlogged table.
    "CREATE UNLOGGED TABLE symloop_starts (started_at TIMESTAMPTZ PRIMARY KEY, open_at TIMESTAMPTZ NOT NULL)",
]
_NOTE_START = "INSERT INTO symloop_starts VALUES (pg_postmaster_start_time(), now()) ON CONFLICT DO NOTHING"
_BEAT = "INSERT INTO symloop_writers VALUES (?, now()) ON CONFLICT (id) DO UPDATE SET seen_at = now()"
_IS_ALIVE = """
    SELECT NOT pg_try_advisory_xact_lock_shared(?) OR EXISTS (
        SELECT FROM symloop_writers WHERE id = ?
        AND greatest(seen_at, (SELECT max(open_at) FROM symloop_starts)) > clock_timestamp() - make_interval(secs => ?)
    )
"""


def _lock_id(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)


_MIGRATING, _WRITING = _lock_id("symloop migrating"), _lock_id("symloop writing")


class PostgresBackend(DurableBackend):
    """Up to four connections for transactions, and one that shows that this writer is alive."""

    most_connections = 4
    gapless = False
    driver_errors = (psycopg.Error,)

    def __init__(self, url: str, *, migrations: schema.Migrations) -> None:
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, ValueError):
            given = {}
        # A bare @ or / in a password moves part of it into the fields that errors show.
        host, port, database = (str(given.get(field, "")) for field in ("host", "port", "dbname"))
        if (not given and url.partition("://")[2].strip("/")) or "@" in host + database or port.strip("0123456789,"):
            raise ConfigError(
                "The PostgreSQL URL cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
                "with any @, / or % in the password percent-encoded."
            )
        self.where = f"postgresql://{host}{port and ':'}{port}/{database}"
        self._parameters: dict[str, Any] = {**_CONNECTION_DEFAULTS, **given}
        self._heartbeat: _Heartbeat | None = None
        self._migrations = migrations
        super().__init__()

    def connect(self, *, create: bool) -> _PostgresConnection:
        db = psycopg.connect(
            **self._parameters, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.ClientCursor
        )
        connection = _PostgresConnection(db)
        try:
            connection.run(_SETTINGS)
            found = self._format_of(connection)
            if not found and not create:
                raise StoreError(f"There is no ledger at {self.where}. Check the store's URL.")
            if found < FORMAT:
                self._migrate(connection)
            if create:
                connection.run(_NOTE_START)
        except BaseException:
            connection.close()
            raise
        return connection

    def announce_writer(self) -> None:
        with self._heartbeat_lock:
            self._heartbeat = self._heartbeat or _Heartbeat(self.writer, lambda: self.connect(create=True))

    def withdraw_writer(self) -> None:
        heartbeat, self._heartbeat = self._heartbeat, None
        if heartbeat:
            heartbeat.end()

    def classify(self, error: Exception) -> Failure:
        # Later lines can quote the statement, and so a session's text.
        first_line = str(error).partition("\n")[0].rstrip(".")
        explanation = f"{first_line}. Check that the server is up and the URL is right."
        if isinstance(error, psycopg.errors.LockNotAvailable | psycopg.errors.TransactionRollback):
            return Failure(explanation, may_pass=True, patience_s=BUSY_PATIENCE_S)
        lost = psycopg.OperationalError | psycopg.errors.IdleInTransactionSessionTimeout
        # A read-only server is the old primary, during a failover.
        is_down = isinstance(error, lost | psycopg.errors.ReadOnlySqlTransaction)
        if is_down and not isinstance(error, psycopg.errors.ProgramLimitExceeded):
            return Failure(explanation, may_pass=True, patience_s=DOWN_PATIENCE_S, is_outage=True)
        return Failure(explanation)

    def start_in_process(self) -> None:
        super().start_in_process()
        if self._heartbeat:
            self._heartbeat.disown()
        self._heartbeat, self._heartbeat_lock = None, threading.Lock()

    def pause_for_fork(self) -> None:
        pass  # psycopg never closes a connection from a process other than the one that made it.

    def resume_after_fork(self) -> None:
        pass

    def _format_of(self, connection: Connection) -> int:
        tables = "SELECT 1 FROM pg_class WHERE relname = 'symloop_schema' AND pg_table_is_visible(oid)"
        return schema.stored_format(connection, self.where) if connection.run(tables) else 0

    def _migrate(self, connection: Connection) -> None:
        connection.run("SET lock_timeout = 0; SET idle_in_transaction_session_timeout = 0")
        connection.run("SELECT pg_advisory_lock(?)", _MIGRATING)
        found = self._format_of(connection)  # Another process may have migrated while we waited.
        connection.run("BEGIN")
        if not found:
            connection.run(";".join(_LIVENESS_TABLES))
        elif found < FORMAT:
            self._wait_for_old_writers(connection, found)
        schema.migrate(connection, self._migrations, found)
        connection.run(f"COMMIT; SELECT pg_advisory_unlock(?); {_SETTINGS}", _MIGRATING)

    def _wait_for_old_writers(self, connection: Connection, found: int) -> None:
        """A writer that has only just ended looks alive for a few more seconds, so allow for that before refusing."""
        deadline = time.monotonic() + GRACE_S + HEARTBEAT_S
        while any(connection.is_alive(writer) for (writer,) in connection.run("SELECT id FROM symloop_writers")):
            if time.monotonic() > deadline:
                raise schema.old_writer_error(self.where, found)
            time.sleep(0.2)


class _Heartbeat:
    """Shows that a writer is alive, by a lock that lasts as long as its connection, even if the process is stopped.

    A heartbeat on the database's clock bridges the time that it takes to connect again.
    """

    def __init__(self, writer: str, connect: Callable[[], _PostgresConnection]) -> None:
        self._writer = writer
        self._connect = connect
        self._ended = threading.Event()
        self._connection = self._announce()
        self._thread = threading.Thread(target=self._beat, name="symloop-heartbeat", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join(HEARTBEAT_S)  # A server that does not answer must not keep the process from exiting.

    def disown(self) -> None:
        """In a forked child, whose copy of the socket would keep a dead parent's lock."""
        with suppress(psycopg.Error, OSError), open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self._connection.db.fileno())

    def _announce(self) -> _PostgresConnection:
        connection, writer = self._connect(), self._writer
        try:
            connection.run(f"{_BEAT}; SELECT pg_advisory_lock(?)", writer, _lock_id(f"writer {writer}"))
            connection.run("DELETE FROM symloop_writers WHERE seen_at < now() - interval '1 day'")
        except BaseException:
            connection.close()
            raise
        return connection

    def _beat(self) -> None:
        while not self._ended.wait(HEARTBEAT_S):
            with suppress(psycopg.Error, StoreError):
                if self._connection.db.closed:
                    self._connection = self._announce()
                self._connection.run(_BEAT, self._writer)
        with suppress(psycopg.Error):
            goodbye = "DELETE FROM symloop_writers WHERE id = ?; SELECT pg_advisory_unlock_all()"
            self._connection.run(goodbye, self._writer)
        self._connection.close()


class _PostgresConnection(Connection):
    dialect = Dialect(key='TEXT COLLATE "C"', serial="BIGINT GENERATED BY DEFAULT AS IDENTITY", blob="BYTEA")

    def __init__(self, db: psycopg.Connection[Any]) -> None:
        super().__init__()
        self.db = db

    def begin(self, locks: Sequence[str], reads: Sequence[str]) -> tuple[float, dict[str, str | None]]:
        self.known_rows.clear()  # Nothing tells us what others have written.
        statements: list[Statement] = [("BEGIN", ())]
        if locks:
            calls = "".join(f", pg_advisory_xact_lock({lock})" for lock in sorted(map(_lock_id, set(locks))))
            statements.append((f"SELECT pg_advisory_xact_lock_shared({_WRITING}){calls}", ()))
        # Rows are read by a later statement than takes the locks, so they are what the last holder committed.
        select, keys = select_rows(reads or [""])
        clock = "SELECT '', extract(epoch FROM clock_timestamp())::text"
        rows = dict(self.query(*statements, (f"{clock} UNION ALL {select}", keys)))
        return float(rows.pop("")), dict.fromkeys(reads) | rows

    def begin_snapshot(self) -> None:
        # Start between writes, so that every later entry has a later position and a head stays true.
        self.run("SET idle_in_transaction_session_timeout = 0; SET lock_timeout = '15s'")
        self.run("SELECT pg_advisory_lock(?)", _WRITING)
        self.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT pg_advisory_unlock(?)", _WRITING)

    def query(self, *statements: Statement) -> list[Any]:
        script = ";".join(sql for sql, _ in statements).replace("?", "%s")
        cursor = self.db.execute(script.encode(), [value for _, values in statements for value in values])
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.rownumber is not None else []

    def is_alive(self, writer: str) -> bool:
        return bool(self.run(_IS_ALIVE, _lock_id(f"writer {writer}"), writer, GRACE_S)[0][0])

    def close(self) -> None:
        self.db.close()
