"""From format 1, whose rows were JSON arrays, to format 2, where they have named fields and a version.

Signed entries stay as they are. They are read once, for the spend totals and for the amounts that each named limit
began with. Whatever was damaged in format 1 is left as it is, and is reported as damaged when it is used.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from symloop.budget import Balance, Limit
from symloop.budget.balance import Sum, Totals
from symloop.budget.pot_keys import escape, read_key, unescape
from symloop.errors import SessionError, StoreError
from symloop.session import Session, decode
from symloop.session.encoding import upgrade_record
from symloop.store import rows
from symloop.store.backends import spend_table
from symloop.store.backends.sql import ROWS_PER_STATEMENT, Connection, delete_rows, for_rows, write_rows
from symloop.store.ledger.spend import totals_of
from symloop.store.sessions.values import SessionSummary

_DAMAGED = (ValueError, TypeError, KeyError, IndexError, AttributeError)
_ENTRIES_PER_PAGE = 10_000

# The order of the fields in format 1.
_LIMIT = ("name", "user", "per", "period", "limit_pico", "limit_tokens")
_HOLD = (
    *("id", "pots", "model", "purpose", "pico", "tokens", "reserved_at", "writer"),
    *("output_tokens", "request_hash", "uncertain", "reason"),
)
_SESSION = ("updated_at", "length", "checkpoint", "owner", "id", "uid", "agent", "created_at")
_CORRECTION = ("token_factor", "extra_input_tokens", "extra_output_tokens", "price_factor")
_SPEND_FIGURES = (
    *("calls", "unpriced_calls", "spent_tokens", "uncertain_tokens"),
    *("spent_milli", "spent_pico", "uncertain_milli", "uncertain_pico", "saved_milli", "saved_pico"),
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
)


def migrate(connection: Connection) -> None:
    """Change the tables, rewrite the rows and the records that need it, and total the ledger."""
    _change_tables(connection)
    long_keys: dict[str, list[str]] = {}
    for prefix in ("pot/", "limit/", "open/", "uncertain/", "session/", "setting/", "line/"):
        for page in _pages_of_rows(connection, prefix):
            upgraded: dict[str, Any] = {}
            replaced = []
            for key, value in page:
                with suppress(*_DAMAGED):
                    upgraded |= _upgrade_row(connection, key, json.loads(value), long_keys)
                    replaced.append(key)
            if replaced:  # Deleted first, because a write over an existing row leaves its `pot_window` as it is.
                connection.query(*delete_rows(replaced), *write_rows(upgraded))
    _read_ledger(connection)
    connection.run("CREATE INDEX symloop_pots ON symloop_rows (pot_window, key) WHERE pot_window IS NOT NULL")


def _change_tables(connection: Connection) -> None:
    key, clustered = connection.dialect.key, connection.dialect.clustered
    connection.run("ALTER TABLE symloop_rows ADD COLUMN size_bytes BIGINT NOT NULL DEFAULT 0")
    connection.run(f"ALTER TABLE symloop_rows ADD COLUMN pot_window {key}")
    # An older process that connected earlier and has only read so far must fail if it now writes a row. SQLite
    # refuses its three values for five columns. PostgreSQL does so only if one of the others has no default.
    if connection.dialect.can_alter_columns:
        connection.run("ALTER TABLE symloop_rows ALTER COLUMN size_bytes DROP DEFAULT")
    figures = ", ".join(f"{name} BIGINT NOT NULL" for name in _SPEND_FIGURES)
    connection.run(
        f"CREATE TABLE symloop_spend (name {key}, owner {key}, value {key}, day {key}, {figures}, "
        f"PRIMARY KEY (name, owner, value, day)) {clustered}"
    )


def _pages_of_rows(connection: Connection, prefix: str) -> Iterator[list[Any]]:
    sql = f"SELECT key, value FROM symloop_rows WHERE key > ? AND key < ? ORDER BY key LIMIT {ROWS_PER_STATEMENT}"
    after = prefix
    while page := connection.run(sql, after, f"{prefix}\x7f"):
        yield page
        after = page[-1][0]


def _upgrade_row(connection: Connection, key: str, old: list[Any], long_keys: dict[str, list[str]]) -> dict[str, Any]:
    """The rows that take this one's place, by their keys.

    Format 1 kept only a hash of a very long document key. `long_keys` gathers what the sessions' hashes stand for.
    """
    match key.partition("/")[0]:
        case "pot":
            pot, limit_pico, limit_tokens, numbers = old
            held, spent, uncertain = (Sum._make(numbers[start : start + 3]) for start in (0, 3, 6))
            return {key: Balance(pot, limit_pico, limit_tokens, Totals(held=held, spent=spent, uncertain=uncertain))}
        case "limit":
            return {key: Limit(**dict(zip(_LIMIT, old, strict=True)))}
        case "open" | "uncertain":
            hold = dict(zip(_HOLD, old, strict=True))
            return {key: rows.HoldInfo(**hold, user=_user_in(hold["pots"]))}
        case "session":
            # The last two fields were the lease, and no process that could have one is alive.
            row = rows.SessionRow(**dict(zip(_SESSION, old[:-2], strict=True)))
            for document in (["session", row.owner, row.id], ["durable", row.owner, row.id], ["user", row.owner]):
                if "#" in (hashed := escape(rows.to_json(document))):
                    long_keys[hashed] = document
            return {key: _upgrade_session(connection, row)}
        case "setting":
            part = key.removeprefix("setting/")
            return _upgrade_document(long_keys.get(part) or json.loads(unescape(part)), json.loads(old[0]))
    return {}  # A queue's tickets, which have lapsed.


def _upgrade_session(connection: Connection, row: rows.SessionRow) -> rows.SessionRow:
    stored = connection.run("SELECT position, data FROM symloop_records WHERE uid = ? ORDER BY position", row.uid)
    records = {position: upgrade_record(data) for position, data in stored}
    changed = [(row.uid, position, records[position]) for position, data in stored if records[position] is not data]
    sql = "INSERT INTO symloop_records VALUES {} ON CONFLICT (uid, position) DO UPDATE SET data = excluded.data"
    for statement in for_rows(sql, changed):
        connection.query(statement)
    session, title = Session(row.id, row.owner or None), ""
    with suppress(StoreError, SessionError):
        for data in records.values():
            session.append(decode(data))
            title = title or SessionSummary.of(session).title
    summary = SessionSummary.of(session)._replace(title=title)
    return row._replace(size_bytes=sum(map(len, records.values())), **summary._asdict())


def _upgrade_document(key: list[str], value: Any) -> dict[str, Any]:
    from symloop.cache.upgrade import upgrade_learned

    match key:
        case ["durable", owner, session_id]:
            key = ["session", owner, session_id, "durable"]
        case ["bookmark", user, slot]:
            key = ["user", user, "bookmark", slot]
            value["records"] = [upgrade_record(record.encode()).decode() for record in value["records"]]
        case ["correction", _]:
            value = dict(zip(_CORRECTION, value, strict=True))
        case ["learned", _]:
            value = upgrade_learned(value)
    return {rows.path_key(rows.DOCUMENT, key): rows.DocumentRow(key=key, json=rows.to_json(value))}


def _read_ledger(connection: Connection) -> None:
    reserved_at_ms: dict[str, int] = {}  # Of the holds that are open or uncertain at this point of the ledger.
    declared: dict[str, rows.DeclaredRow] = {}
    sql = f"SELECT position, body FROM symloop_entries WHERE position > ? ORDER BY position LIMIT {_ENTRIES_PER_PAGE}"
    after = 0
    while page := connection.run(sql, after):
        after, charges = page[-1][0], []
        for _, body in page:
            with suppress(*_DAMAGED):
                entry = json.loads(body)
                if entry["kind"] == "reserved":
                    reserved_at_ms[entry["hold"]] = entry["at_ms"]
                elif entry["kind"] == "limit":
                    limit = entry["limit"]
                    first = rows.DeclaredRow(limit["limit_pico"], limit["limit_tokens"])
                    declared.setdefault(rows.DECLARED + escape(limit["name"]), first)
                else:
                    entry["reserved_at_ms"] = reserved_at_ms.pop(entry["hold"], entry["at_ms"])
                    if entry.get("outcome", entry["kind"]) == "uncertain":
                        reserved_at_ms[entry["hold"]] = entry["reserved_at_ms"]
                    if entry["kind"] != "voided":
                        charges.append(entry | {"user": _user_in(entry["pots"])})
        for statement in for_rows(spend_table.ADD, spend_table.to_columns(totals_of(charges))):
            connection.query(statement)
    for statement in write_rows(declared):
        connection.query(statement)


def _user_in(pots: list[str]) -> str | None:
    """Format 1 named a call's user only in the key of a per-user pot."""
    return next((read_key(pot).owner for pot in pots if pot.startswith("user=")), None)
