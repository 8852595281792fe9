"""The memory backend's data, in dictionaries that are each bounded."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from heapq import nlargest
from itertools import islice
from operator import attrgetter
from typing import Any

from symloop.budget import Balance
from symloop.budget.pot_keys import window_of
from symloop.store.backends.backend import Figures, SpendKey, Transaction
from symloop.store.rows import UNCERTAIN, HoldInfo, Row, SessionRow
from symloop.store.signing.chain import Chain, LedgerEntry, public_key
from symloop.store.signing.keys import new_key

ENTRIES_KEPT = 2000
UNCERTAIN_HOLDS_KEPT = 1000
SPEND_LINES_KEPT = 4000
PAST_DAYS_KEPT = 7
# What Python needs for a session and for a record, beside the records' own bytes.
_SESSION_OVERHEAD_BYTES, _RECORD_OVERHEAD_BYTES = 1000, 50


class LatestEntries:
    """The end of the ledger. Entries are signed when they are first read, which most never are.

    Signing earlier would prove nothing more, because the key is in the same memory as the entries.
    """

    def __init__(self) -> None:
        self._signed: deque[LedgerEntry] = deque(maxlen=ENTRIES_KEPT)
        self._unsigned: deque[tuple[int, float, dict[str, Any]]] = deque(maxlen=ENTRIES_KEPT)
        self._count = 0
        self._chain: Chain | None = None
        self._public_keys: set[str] = set()

    def add(self, entry: dict[str, Any], now: float) -> None:
        """Add an entry, and drop the oldest if there are too many."""
        self._count += 1
        self._unsigned.append((self._count, now, entry))

    def signed(self) -> deque[LedgerEntry]:
        """All that are kept, oldest first."""
        while self._unsigned:
            position, at, entry = self._unsigned.popleft()
            self._signed.append(LedgerEntry(position, *(self._chain or self._new_chain()).sign(entry, at)))
        return self._signed

    def public_keys(self) -> set[str]:
        """Every key that has signed."""
        self.signed()
        return set(self._public_keys)

    def rotate_key(self) -> str:
        """Sign later entries with a new key, and return its public key."""
        self.signed()
        return public_key(self._new_chain().key)

    def copy(self) -> LatestEntries:
        """The entries so far, apart from any that follow."""
        twin = LatestEntries()
        twin._signed = self.signed().copy()
        return twin

    def _new_chain(self) -> Chain:
        self._chain = Chain(new_key())
        self._public_keys.add(public_key(self._chain.key))
        return self._chain


class MemoryTables(Transaction):
    """A transaction that never ends: each write takes effect at once."""

    shared = False

    def __init__(self) -> None:
        self.ledger = LatestEntries()
        self._record_bytes = 0
        self._rows: defaultdict[type, dict[str, Any]] = defaultdict(dict)
        self._records: dict[str, list[bytes]] = {}
        self._uncertain_keys: deque[str] = deque()
        self._spend: OrderedDict[SpendKey, Figures] = OrderedDict()
        self._spend_by_model: dict[SpendKey, Figures] = {}  # Never dropped, so that every report adds up.
        self._days: set[str] = set()

    @property
    def session_bytes(self) -> int:
        """The memory that all sessions take."""
        return self._record_bytes + len(self._rows[SessionRow]) * _SESSION_OVERHEAD_BYTES

    def copy_for_audit(self) -> MemoryTables:
        """The rows and entries as they are now."""
        twin = copy.copy(self)
        twin.ledger = self.ledger.copy()
        twin._rows = defaultdict(dict, {kind: rows.copy() for kind, rows in self._rows.items()})
        return twin

    def get(self, key: str, kind: type[Row]) -> Row | None:
        return self._rows[kind].get(key)

    def put(self, key: str, row: tuple[Any, ...]) -> None:
        rows = self._rows[type(row)]
        is_new = key not in rows
        rows[key] = row
        if is_new and key.startswith(UNCERTAIN):
            self._bound_uncertain_holds(key)
        elif is_new and isinstance(row, Balance):
            self._bound_past_days(window_of(row.pot))

    def delete(self, key: str, kind: type[Row]) -> None:
        self._rows[kind].pop(key, None)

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
        found = [
            (key, row)
            for key, row in self._rows[kind].items()
            if key.startswith(prefix) and key > after and containing in key
            if window is None or window_of(row.pot) == window
            if updated_before is None or row.updated_at < updated_before
        ]
        return iter(sorted(found))

    def newest(self, prefix: str, kind: type[Row], *, limit: int, offset: int) -> list[Row]:
        rows = (row for _, row in self.scan(prefix, kind))
        return nlargest(offset + limit, rows, key=attrgetter("updated_at"))[offset:]

    def measure(self, prefix: str, kind: type[Row]) -> tuple[int, int]:
        sizes = [row.size_bytes for key, row in self._rows[kind].items() if key.startswith(prefix)]
        return len(sizes), sum(sizes)

    def sign(self, entry: dict[str, Any]) -> None:
        self.ledger.add(entry, self.now)

    def entries(self, *, after: int, before: int, limit: int, newest_first: bool = False) -> list[LedgerEntry]:
        kept = self.ledger.signed()
        ordered = reversed(kept) if newest_first else kept
        return list(islice((entry for entry in ordered if after < entry.position < before), limit))

    def add_records(self, uid: str, at: int, records: Sequence[bytes]) -> None:
        self._records.setdefault(uid, []).extend(records)
        self._record_bytes += _size_of(records)

    def records(self, uid: str, start: int) -> list[bytes]:
        return self._records.get(uid, [])[start:]

    def drop_records(self, uid: str) -> None:
        self._record_bytes -= _size_of(self._records.pop(uid, ()))

    def add_spend(self, changes: Mapping[SpendKey, Figures]) -> None:
        for key, change in changes.items():
            lines = self._spend_by_model if key.name == "model" and not key.user else self._spend
            earlier = lines.pop(key, None)
            lines[key] = earlier.plus(change) if earlier else change
        while len(self._spend) > SPEND_LINES_KEPT:
            self._spend.popitem(last=False)  # The line that has gone longest without a call.

    def sum_spend(self, name: str, *, user: str, days: tuple[str, str], group_by: str) -> dict[str, Figures]:
        sums: defaultdict[str, Figures] = defaultdict(Figures)
        for key, figures in (*self._spend_by_model.items(), *self._spend.items()):
            if key.name == name and key.user == user and days[0] <= key.day <= days[1]:
                group = getattr(key, group_by)
                sums[group] = sums[group].plus(figures)
        return dict(sums)

    def is_alive(self, writer: str) -> bool:
        return writer == self.writer

    def _bound_uncertain_holds(self, new_key: str) -> None:
        self._uncertain_keys.append(new_key)
        if len(self._uncertain_keys) > UNCERTAIN_HOLDS_KEPT:
            self.delete(self._uncertain_keys.popleft(), HoldInfo)  # It stays charged, but can no longer be corrected.

    def _bound_past_days(self, window: str) -> None:
        """Daily budgets make a pot for each user each day. Drop those of the oldest day when a new day begins."""
        if len(window) != len("2027-01-02") or window in self._days:
            return
        self._days.add(window)
        if len(self._days) > PAST_DAYS_KEPT + 1:
            self._days.remove(oldest := min(self._days - {window}))
            for key, _ in self.scan("", Balance, window=oldest):
                self.delete(key, Balance)


def _size_of(records: Sequence[bytes]) -> int:
    return sum(map(len, records)) + len(records) * _RECORD_OVERHEAD_BYTES
