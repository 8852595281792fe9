"""Transactions on an SQL database, in the SQL that SQLite and PostgreSQL share."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from symloop.errors import StoreError
from symloop.store.chain import Chain, LedgerEntry, to_json
from symloop.store.engine import Row, Transaction

SCHEMA_VERSION = 1
_PAGE = 500

Statement = tuple[str, Sequence[Any]]


def schema(*, key: str, serial: str, blob: str, clustered: str = "") -> list[str]:
    return [
        "CREATE TABLE symloop_schema (version INTEGER NOT NULL)",
        f"INSERT INTO symloop_schema VALUES ({SCHEMA_VERSION})",
        f"CREATE TABLE symloop_entries (position {serial} PRIMARY KEY, body TEXT NOT NULL, signature {blob} NOT NULL)",
        # Values are JSON text, whose integers have no upper limit: 64 bits of picodollars are only $9 million.
        f"CREATE TABLE symloop_rows (key {key} PRIMARY KEY, value TEXT NOT NULL, updated_at FLOAT) {clustered}",
        f"CREATE TABLE symloop_records (uid {key}, position BIGINT, data {blob} NOT NULL, PRIMARY KEY (uid, position))",
    ]


def check_version(version: object, where: str) -> None:
    if version != SCHEMA_VERSION:
        raise StoreError(
            f"The store at {where} has schema version {version!r}, and this symloop knows only {SCHEMA_VERSION}. "
            "Nothing was changed. Upgrade symloop."
        )


def select_rows(keys: Sequence[str]) -> Statement:
    return f"SELECT key, value FROM symloop_rows WHERE key IN ({','.join('?' * len(keys))})", keys


class Connection(ABC):
    """One thread's connection. Statements take `?` for their values."""

    @abstractmethod
    def begin(self, locks: Sequence[str], reads: Sequence[str]) -> tuple[float, list[Any]]:
        """Begin with these locks held. Returns the time, and the key and value of each row found."""

    @abstractmethod
    def begin_snapshot(self) -> None: ...

    @abstractmethod
    def query(self, *statements: Statement) -> list[Any]:
        """Run the statements, and return the rows of the last."""

    def next_position(self) -> int | None:
        """Where the next entry will go, if no other writer can get there first."""
        return None

    @abstractmethod
    def is_alive(self, writer: str) -> bool: ...

    @abstractmethod
    def close(self) -> None:
        """Close, and so roll back whatever is not committed."""


class SqlTransaction(Transaction):
    """Keeps what it has read and defers what it writes, so that many jobs cost a few statements."""

    shared = True

    def __init__(self, connection: Connection, writer: str, chain: Callable[[], Chain]) -> None:
        self.writer = writer
        self._connection = connection
        self._chain = chain
        self._fetched: dict[str, str | None] = {}
        self._rows: dict[str, Any] = {}
        self._changed: dict[str, Any] = {}
        self._entries: list[tuple[str, bytes]] = []
        self._records: list[tuple[str, int, bytes]] = []
        self._position: int | None = None

    def begin(self, locks: Sequence[str], reads: Sequence[str]) -> None:
        self.now, found = self._connection.begin(locks, reads)
        self._fetched = dict.fromkeys(reads)
        self._fetched.update(found)

    def commit(self) -> None:
        self._query("COMMIT")

    def get(self, key: str, kind: type[Row]) -> Row | None:
        if key not in self._rows:
            fetched = self._fetched if key in self._fetched else dict(self._connection.query(select_rows([key])))
            value = fetched.get(key)
            self._rows[key] = None if value is None else _decode(key, value, kind)
        row: Row | None = self._rows[key]
        return row

    def put(self, key: str, row: tuple[Any, ...] | None) -> None:
        self._rows[key] = self._changed[key] = row

    def scan(self, prefix: str, kind: type[Row], after: str = "", containing: str = "") -> Iterator[tuple[str, Row]]:
        matches = "replace(key, ?, '') <> key" if containing else "? = ''"
        sql = f"SELECT key, value FROM symloop_rows WHERE key >= ? AND key < ? AND {matches} ORDER BY key LIMIT {_PAGE}"
        while True:
            page = self._query(sql, max(prefix, f"{after} "), _end_of(prefix), containing)
            yield from ((key, _decode(key, value, kind)) for key, value in page)
            if len(page) < _PAGE:
                return
            after = page[-1][0]

    def newest(self, prefix: str, kind: type[Row], limit: int, offset: int) -> list[Row]:
        sql = "SELECT key, value FROM symloop_rows WHERE key >= ? AND key < ? ORDER BY updated_at DESC, key"
        page = self._query(f"{sql} LIMIT ? OFFSET ?", prefix, _end_of(prefix), limit, offset)
        return [_decode(key, value, kind) for key, value in page]

    def sign(self, entry: dict[str, Any]) -> None:
        self._position = self._position + 1 if self._position else self._connection.next_position()
        self._entries.append(self._chain().sign(entry, self.now, self._position))

    def entries(self, after: int, before: int, limit: int, newest_first: bool) -> list[LedgerEntry]:
        sql = "SELECT position, body, signature FROM symloop_entries WHERE position > ? AND position < ?"
        page = self._query(f"{sql} ORDER BY position {'DESC' if newest_first else ''} LIMIT ?", after, before, limit)
        return [LedgerEntry(*row) for row in page]

    def add_records(self, uid: str, at: int, records: Sequence[bytes]) -> None:
        self._records += [(uid, position, record) for position, record in enumerate(records, at)]

    def records(self, uid: str, start: int) -> list[bytes]:
        sql = "SELECT data FROM symloop_records WHERE uid = ? AND position >= ? ORDER BY position"
        return [data for (data,) in self._query(sql, uid, start)]

    def drop_records(self, uid: str) -> None:
        self._query("DELETE FROM symloop_records WHERE uid = ?", uid)

    def is_alive(self, writer: str) -> bool:
        return writer == self.writer or self._connection.is_alive(writer)

    def _query(self, sql: str, *values: Any) -> list[Any]:
        return self._connection.query(*self._deferred(), (sql, values))

    def _deferred(self) -> list[Statement]:
        changed, self._changed = self._changed, {}
        kept = [(key, to_json(row), getattr(row, "updated_at", None)) for key, row in changed.items() if row]
        upsert = "ON CONFLICT (key) DO UPDATE SET value = excluded.value, updated_at = excluded.updated_at"
        statements = [
            *_for_rows("INSERT INTO symloop_entries (body, signature) VALUES {}", self._entries),
            *_for_rows("INSERT INTO symloop_records VALUES {}", self._records),
            *_for_rows(f"INSERT INTO symloop_rows VALUES {{}} {upsert}", kept),
            *_for_rows("DELETE FROM symloop_rows WHERE key IN ({})", [(key,) for key in changed if not changed[key]]),
        ]
        self._entries, self._records = [], []
        return statements


def _for_rows(sql: str, rows: Sequence[Sequence[Any]]) -> Iterator[Statement]:
    for start in range(0, len(rows), _PAGE):
        page = rows[start : start + _PAGE]
        marks = f"({','.join('?' * len(page[0]))})"
        yield sql.format(",".join([marks] * len(page))), [value for row in page for value in row]


def _end_of(prefix: str) -> str:
    return f"{prefix}\x7f"  # Keys are printable ASCII.


def _decode(key: str, value: str, kind: type[Row]) -> Row:
    try:
        return kind(*json.loads(value))
    except (ValueError, TypeError):
        raise StoreError(f"The store's row {key!a} is damaged. Restore the database from a backup.") from None
