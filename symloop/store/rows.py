"""The rows of the current store format, and their keys.

A row is stored as a JSON object of its fields, with the format's number under "v". A reader ignores fields that it
does not know and gives missing ones their defaults, so a field with a default can be added without a migration.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar, get_type_hints

from symloop.budget.pot_keys import escape
from symloop.errors import StoreError
from symloop.money import Amount

FORMAT = 2

Row = TypeVar("Row", bound=tuple[Any, ...])

# How keys start, and the type of the rows under each.
POT = "pot/"  # budget.Balance
LIMIT = "limit/"  # budget.Limit
DECLARED = "declared/"  # DeclaredRow
OPEN = "open/"  # HoldInfo
RECEIPTED = "receipted/"  # HoldInfo: open, and kept for a receipt rather than for a process
UNCERTAIN = "uncertain/"  # HoldInfo
RECEIPT = "receipt/"  # ReceiptRow
UNCOUNTED = "uncounted/"  # UncountedRow
SESSION = "session/"  # SessionRow
DOCUMENT = "document/"  # DocumentRow
TICKETS = "tickets/"  # TicketsRow

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class HoldInfo(NamedTuple):
    """A hold that is open, or that ended as uncertain and has not been corrected."""

    id: str
    pots: Sequence[str]
    model: str
    purpose: str
    pico: int | None
    tokens: int
    reserved_at: float
    writer: str
    output_tokens: int
    request_hash: str
    uncertain: bool = False
    reason: str = ""
    agent: str = ""
    user: str | None = None
    session: str | None = None
    tags: Mapping[str, str] = {}
    is_queued: bool = False
    """Whether its request is not sent until the hold is on a receipt."""
    partly_settled: bool = False
    """Whether this is only the unconfirmed part of a call whose other part is settled."""

    @property
    def amount(self) -> Amount:
        """What is held, or charged as uncertain."""
        return Amount(self.pico, self.tokens)


class DeclaredRow(NamedTuple):
    """The amounts that the code last gave for a named limit. They tell a change in code from an operator's."""

    limit_pico: int | None
    limit_tokens: int | None


class ReceiptRow(NamedTuple):
    """What a process needs to collect the results of requests that another one submitted."""

    key: Sequence[str]
    json: str
    hold_ids: Sequence[str]
    expires_at: float
    writer: str


class UncountedRow(NamedTuple):
    """A ledger entry that has not yet been added to the totals of the spend report."""

    entry: Mapping[str, Any]


class SessionRow(NamedTuple):
    """A session, without its records."""

    owner: str
    id: str
    uid: str
    agent: str
    created_at: float
    updated_at: float
    length: int = 0
    checkpoint: int = 0
    size_bytes: int = 0
    lease_token: str = ""
    lease_writer: str = ""
    title: str = ""
    cost_pico: int | None = 0
    is_waiting: bool = False


class DocumentRow(NamedTuple):
    """A document. It is kept as text, so that no caller can change another's copy."""

    key: Sequence[str]
    json: str

    @property
    def size_bytes(self) -> int:
        """What it counts towards a user's storage."""
        return len(self.json)


class TicketsRow(NamedTuple):
    """The processes that wait for a pot or a session."""

    by_writer: dict[str, dict[str, float]]
    """For each, when its first waiter came ("arrived_at") and when the ticket lapses ("lapses_at")."""


def path_key(prefix: str, parts: Sequence[str]) -> str:
    """A key made of any texts. It starts with the key of each shorter start of `parts`, and with no other's."""
    return prefix + "".join([f"{escape(part)}/" for part in parts])


def limit_key(name: str, user: str | None = None) -> str:
    """Where a named limit is kept: the one for everyone, or one user's."""
    return f"{LIMIT}{escape(name)}/{escape(user or '')}"


def session_key(owner: str, session_id: str) -> str:
    """Where a session is kept. With no id, this is how the keys of all the owner's sessions start."""
    return f"{SESSION}{escape(owner)}/{escape(session_id)}"


def encode_row(row: tuple[Any, ...]) -> str:
    """A row as it is stored."""
    return to_json(_add_fields({"v": FORMAT}, row))


def decode_row(key: str, stored: str, kind: type[Row]) -> Row:
    """Read a stored row. Raises `StoreError` if it is damaged."""
    try:
        fields = json.loads(stored)
        if fields["v"] > FORMAT:
            raise StoreError(f"The store's row {key!a} was written by a newer symloop. Upgrade symloop.")
        row: Row = _build(kind, fields)
        return row
    except (ValueError, TypeError, KeyError, AttributeError):
        raise StoreError(f"The store's row {key!a} is damaged. Restore the database from a backup.") from None


def _add_fields(fields: dict[str, Any], row: Any) -> dict[str, Any]:
    fields.update(zip(row._fields, row, strict=True))
    for name in _nested_types(row.__class__):
        fields[name] = _add_fields({}, fields[name])
    return fields


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    known = {name: fields[name] for name in kind._fields if name in fields}
    for name, nested in _nested_types(kind).items():
        known[name] = _build(nested, known[name])
    return kind(**known)


@cache
def _nested_types(kind: type) -> dict[str, type]:
    """The fields of a row that are named tuples themselves."""
    return {name: hint for name, hint in get_type_hints(kind).items() if hasattr(hint, "_fields")}
