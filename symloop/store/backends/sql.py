"""Transactions on an SQL database, in the SQL that SQLite and PostgreSQL share. migrations/ makes the tables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from symloop.budget import Balance
from symloop.budget.pot_keys import window_of
from symloop.store.backends import spend_table
from symloop.store.backends.backend import Figures, SpendKey, Transaction
from symloop.store.rows import DocumentRow, ReceiptRow, Row, decode_row, encode_row
from symloop.store.signing.chain import Chain, LedgerEntry

ROWS_PER_STATEMENT = 500
KNOWN_ROWS_KEPT = 256
_MAY_BE_LARGE = (DocumentRow, ReceiptRow)

Statement = tuple[str, Sequence[Any]]

_WRITE_ROWS = (
    "INSERT INTO symloop_rows (key, value, updated_at, size_bytes, pot_window) VALUES {} ON CONFLICT (key) "
    "DO UPDATE SET value = excluded.value, updated_at = excluded.updated_at, size_bytes = excluded.size_bytes"
)


class Dialect(NamedTuple):
    """How one database spells the parts of a table's definition."""

    key: str
    """A text that is ordered by its bytes."""
    serial: str
    blob: str
    clustered: str = ""
    """What makes a table keep its rows in the order of their primary key."""
    can_alter_columns: bool = True


class Connection(ABC):
    """One thread's connection. Statements take `?` for their values."""

    dialect: Dialect

    def __init__(self) -> None:
        self.known_rows: dict[str, Any] = {}
        """Rows as this connection last read or wrote them, with None for a missing one. `begin` forgets stale ones."""

    @abstractmethod
    def begin(self, locks: Sequence[str], reads: Sequence[str]) -> tuple[float, dict[str, str | None]]:
        """Begin with these locks held. Returns the time, and the stored value of each of `reads` that is not known."""

    @abstractmethod
    def begin_snapshot(self) -> None:
        """Begin a transaction that only reads, and sees no later write."""

    @abstractmethod
    def query(self, *statements: Statement) -> list[Any]:
        """Run the statements, and return the rows of the last."""

    def run(self, sql: str, *values: Any) -> list[Any]:
        """Run one statement, and return its rows."""
        return self.query((sql, values))

    def next_position(self) -> int | None:
        """Where the next entry will go, if no other writer can get there first."""
        return None

    @abstractmethod
    def is_alive(self, writer: str) -> bool:
        """Whether the process that wrote under this name may still be running."""

    @abstractmethod
    def close(self) -> None:
        """Close, and so roll back whatever is not committed."""


class SqlTransaction(Transaction):
    """Keeps what it has read and defers what it writes, so that many jobs cost a few statements."""

    shared = True

    def __init__(self, connection: Connection, *, writer: str, chain: Callable[[], Chain]) -> None:
        self.writer = writer
        self._connection = connection
        self._chain = chain
        self._fetched: dict[str, str | None] = {}
        self._rows = connection.known_rows
        self._changed: dict[str, Any] = {}
        self._entries: list[tuple[str, bytes]] = []
        self._records: list[tuple[str, int, bytes]] = []
        self._position: int | None = None
        self._has_large_rows = False

    def begin(self, locks: Sequence[str], reads: Sequence[str]) -> None:
        """Take the locks, and fetch the rows that the work will need."""
        self.now, self._fetched = self._connection.begin(locks, reads)

    def commit(self) -> None:
        """Write what was deferred, and commit."""
        self._query("COMMIT")
        if len(self._rows) > KNOWN_ROWS_KEPT or self._has_large_rows:
            self._rows.clear()

    def get(self, key: str, kind: type[Row]) -> Row | None:
        if key not in self._rows:
            fetched = self._fetched if key in self._fetched else dict(self._connection.query(select_rows([key])))
            value = fetched.get(key)
            self._rows[key] = None if value is None else decode_row(key, value, kind)
            self._has_large_rows |= value is not None and kind in _MAY_BE_LARGE
        row: Row | None = self._rows[key]
        return row

    def put(self, key: str, row: tuple[Any, ...]) -> None:
        self._rows[key] = self._changed[key] = row
        self._has_large_rows |= type(row) in _MAY_BE_LARGE

    def delete(self, key: str, kind: type[Row]) -> None:
        self._rows[key] = self._changed[key] = None

    def scan(
        self,
        prefix: str,
        kind: type[Row],
        *,
        after: str = "",
        containing: str = "",
        window: str | None = None,
        updated_before: float | None = None,
    ) -> Iterator[tuple[str, Row]]:
        asked = {"replace(key, ?, '') <> key": containing or None, "pot_window = ?": window}
        asked_values: dict[str, object] = {**asked, "updated_at < ?": updated_before}
        filters = {condition: value for condition, value in asked_values.items() if value is not None}
        conditions = " AND ".join(["key >= ? AND key < ?", *filters])
        sql = f"SELECT key, value FROM symloop_rows WHERE {conditions} ORDER BY key LIMIT {ROWS_PER_STATEMENT}"
        while True:
            page = self._query(sql, max(prefix, f"{after} "), _end_of(prefix), *filters.values())
            yield from ((key, decode_row(key, value, kind)) for key, value in page)
            if len(page) < ROWS_PER_STATEMENT:
                return
            after = page[-1][0]

    def newest(self, prefix: str, kind: type[Row], *, limit: int, offset: int) -> list[Row]:
        sql = "SELECT key, value FROM symloop_rows WHERE key >= ? AND key < ? ORDER BY updated_at DESC, key"
        page = self._query(f"{sql} LIMIT ? OFFSET ?", prefix, _end_of(prefix), limit, offset)
        return [decode_row(key, value, kind) for key, value in page]

    def measure(self, prefix: str, kind: type[Row]) -> tuple[int, int]:
        sql = "SELECT count(*), coalesce(sum(size_bytes), 0) FROM symloop_rows WHERE key >= ? AND key < ?"
        ((count, size_bytes),) = self._query(sql, prefix, _end_of(prefix))
        return count, int(size_bytes)

    def sign(self, entry: dict[str, Any]) -> None:
        self._position = self._position + 1 if self._position else self._connection.next_position()
        self._entries.append(self._chain().sign(entry, self.now, self._position))

    def entries(self, *, after: int, before: int, limit: int, newest_first: bool = False) -> list[LedgerEntry]:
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

    def add_spend(self, changes: Mapping[SpendKey, Figures]) -> None:
        for statement in for_rows(spend_table.ADD, spend_table.to_columns(changes)):
            self._connection.query(statement)

    def sum_spend(self, name: str, *, user: str, days: tuple[str, str], group_by: str) -> dict[str, Figures]:
        return spend_table.from_columns(self._query(spend_table.select_sums(group_by), name, user, *days))

    def is_alive(self, writer: str) -> bool:
        return writer == self.writer or self._connection.is_alive(writer)

    def _query(self, sql: str, *values: Any) -> list[Any]:
        return self._connection.query(*self._take_deferred(), (sql, values))

    def _take_deferred(self) -> list[Statement]:
        statements: list[Statement] = []
        if self._entries:
            statements += for_rows("INSERT INTO symloop_entries (body, signature) VALUES {}", self._entries)
        if self._records:
            statements += for_rows("INSERT INTO symloop_records VALUES {}", self._records)
        if self._changed:
            statements += write_rows({key: row for key, row in self._changed.items() if row is not None})
            if None in self._changed.values():
                statements += delete_rows([key for key, row in self._changed.items() if row is None])
        self._entries, self._records, self._changed = [], [], {}
        return statements


def select_rows(keys: Sequence[str]) -> Statement:
    """The statement that fetches these rows."""
    return f"SELECT key, value FROM symloop_rows WHERE key IN ({','.join('?' * len(keys))})", keys


def write_rows(rows: Mapping[str, Any]) -> list[Statement]:
    """The statements that write these rows, with the columns that they are sorted, measured and filtered by."""
    columns = [
        (
            key,
            encode_row(row),
            getattr(row, "updated_at", None),
            getattr(row, "size_bytes", 0),
            window_of(row.pot) if isinstance(row, Balance) else None,
        )
        for key, row in rows.items()
    ]
    return for_rows(_WRITE_ROWS, columns)


def delete_rows(keys: Sequence[str]) -> list[Statement]:
    """The statements that delete these rows."""
    return for_rows("DELETE FROM symloop_rows WHERE key IN ({})", [(key,) for key in keys])


def for_rows(sql: str, rows: Sequence[Sequence[Any]]) -> list[Statement]:
    """`sql` with the rows in place of its `{}`, in as few statements as a database accepts."""
    if len(rows) > ROWS_PER_STATEMENT:
        starts = range(0, len(rows), ROWS_PER_STATEMENT)
        return [each for start in starts for each in for_rows(sql, rows[start : start + ROWS_PER_STATEMENT])]
    return [(_with_marks(sql, len(rows), len(rows[0])), list(chain.from_iterable(rows)))] if rows else []


@lru_cache(maxsize=32)
def _with_marks(sql: str, rows: int, columns: int) -> str:
    return sql.format(",".join([f"({','.join('?' * columns)})"] * rows))


def _end_of(prefix: str) -> str:
    return f"{prefix}\x7f"  # Keys are printable ASCII.
