"""Verifying a ledger: its chains, its signatures, an earlier head, and every row that follows from its entries."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from symloop.budget import Balance, Limit
from symloop.budget.balance import EMPTY, effect
from symloop.budget.pot_keys import escape
from symloop.errors import ConfigError, StoreError
from symloop.store.chain import LedgerEntry, link
from symloop.store.engine import LAST_POSITION, Snapshot, Transaction
from symloop.store.postings import LIMIT, OPEN, POT, UNCERTAIN, HoldInfo, limit_key

if TYPE_CHECKING:
    from symloop.store.tally import Tally

_HEAD = re.compile(r"(\d{1,18}):[0-9a-f]{64}")
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


class Report(NamedTuple):
    entries: int
    chains: int
    head: str
    """Stands for every entry so far. Keep it elsewhere, and a later audit can show that none was cut off."""
    problem: str | None = None
    position: int | None = None
    """The first entry at fault, where the problem lies with one."""
    whole: bool = True
    """False when the memory store has dropped old entries: the rest were checked, but no balance was."""

    @property
    def ok(self) -> bool:
        return self.problem is None


class _Fault(Exception):
    def __init__(self, problem: str, position: int | None = None) -> None:
        self.problem = problem
        self.position = position


class _Tip(NamedTuple):
    key: str
    seq: int
    link: str
    entry: LedgerEntry | None = None


def audit(snapshot: Snapshot, trusted: set[str], head: str | None) -> Report:
    if head is not None and not _HEAD.fullmatch(head := head.strip()):
        raise ConfigError(f"head={head!r:.90} is not a head. Pass what an earlier verify gave, as in 12:9f3c...")
    # A chain's last signature vouches for all of it. The others, which cost most, only serve to place a fault.
    report = _Audit(snapshot, trusted, head, every_signature=False).run()
    return report if report.ok else _Audit(snapshot, trusted, head, every_signature=True).run()


class _Audit:
    def __init__(self, snapshot: Snapshot, trusted: set[str], head: str | None, every_signature: bool) -> None:
        self._snapshot = snapshot
        self._trusted = trusted
        self._earlier_head = head
        self._every_signature = every_signature
        self._tips: dict[str, _Tip] = {}
        self._count = 0
        self._digest = hashlib.sha256()
        self._whole = True

    def run(self) -> Report:
        from symloop.store.tally import Tally

        try:
            with closing(Tally()) as tally:
                self._check_entries(tally)
                if self._whole:
                    self._check_rows(tally)
        except _Fault as fault:
            return Report(self._count, len(self._tips), "", fault.problem, fault.position)
        return Report(self._count, len(self._tips), self._head(), whole=self._whole)

    def _head(self) -> str:
        return f"{self._count}:{self._digest.hexdigest()}"

    def _check_entries(self, tally: Tally) -> None:
        head_count = int(self._earlier_head.partition(":")[0]) if self._earlier_head else -1
        head_then = self._head()
        for entry in _entries(self._snapshot.tx, -LAST_POSITION - 1):
            if not self._count and self._snapshot.forgetful:
                self._whole = entry.position == 1
            try:
                fields = json.loads(entry.body)
                self._check_position(entry, fields)
                self._digest.update(self._follow(entry, fields).encode())
                _count_entry(tally, fields)
            except _MALFORMED:
                raise _edited(entry) from None
            self._count += 1
            if self._count == head_count:
                head_then = self._head()
        for tip in self._tips.values():
            if tip.entry and not _is_signed(tip.entry, tip.key):
                raise _edited(tip.entry)
        if self._count < head_count:
            raise _Fault(f"The ledger was cut off: it has {self._count} entries, and had {head_count} at that head.")
        if self._earlier_head and head_then != self._earlier_head:
            raise _Fault(f"The first {head_count} entries are not those that the head stands for.")

    def _check_position(self, entry: LedgerEntry, fields: dict[str, Any]) -> None:
        """Where positions are signed, they also fix the order of the chains among each other."""
        expected, signed = self._count + 1, fields.get("position", entry.position)
        if not (self._snapshot.gapless and self._whole) or entry.position == signed == expected:
            return
        key = tip.key if (tip := self._tips.get(fields["chain"])) else None
        if not any(_is_signed(entry, each) for each in ([key] if key else self._trusted)):
            raise _edited(entry)
        if signed < expected:
            raise _Fault(f"Entry {entry.position} was repeated: it was written as entry {signed}.", entry.position)
        mark = f',"position":{expected},'
        if signed == expected or any(mark in later.body for later in _entries(self._snapshot.tx, entry.position)):
            raise _Fault(f"Entry {expected} was reordered: it is not in the place that it was written to.", expected)
        raise _Fault(f"Entry {expected} was removed.", expected)

    def _follow(self, entry: LedgerEntry, fields: dict[str, Any]) -> str:
        """Check that an entry continues its chain, and return its link."""
        name, seq, prev = fields["chain"], fields["seq"], fields["prev"]
        tip = self._tips.get(name)
        if tip is None:
            # A chain's first entry names its key. Where that one is gone, the signature says which it was.
            key = prev if seq == 1 else next((key for key in self._trusted if _is_signed(entry, key)), "")
            if not _is_signed(entry, key):
                raise _edited(entry)
            if key not in self._trusted:
                raise _Fault(
                    f"Entry {entry.position} is signed by a key that is not trusted: {escape(key)}. "
                    "If that key is one of yours, add it to the trusted keys.",
                    entry.position,
                )
            tip = _Tip(key, 0, key) if self._whole else _Tip(key, seq - 1, prev)
        if self._every_signature and not _is_signed(entry, tip.key):
            raise _edited(entry)
        if seq != tip.seq + 1 or prev != tip.link:
            raise self._out_of_place(entry, name, seq, tip.seq + 1)
        self._tips[name] = tip = _Tip(tip.key, seq, link(entry.body.encode(), entry.signature), entry)
        return tip.link

    def _out_of_place(self, entry: LedgerEntry, name: str, seq: int, expected: int) -> _Fault:
        opening = f'{{"chain":"{name}","seq":{expected},'
        if seq <= expected:
            problem = f"Entry {entry.position} was repeated or moved: it does not follow the last of its chain."
        elif any(later.body.startswith(opening) for later in _entries(self._snapshot.tx, entry.position)):
            problem = f"Entry {entry.position} was reordered: it is number {seq} of its chain, ahead of {expected}."
        else:
            problem = f"Number {expected} of chain {escape(name)} was removed from before entry {entry.position}."
        return _Fault(problem, entry.position)

    def _check_rows(self, tally: Tally) -> None:
        """Take the stored rows from what the entries add up to. Nothing may be left."""
        tx = self._snapshot.tx
        try:
            for key, balance in tx.scan(POT, Balance):
                if POT + balance.pot != key or len(balance.totals) != len(EMPTY):
                    raise ValueError(ascii(key))
                tally.add(key, [-total for total in balance.totals])
            for key, hold in chain(tx.scan(OPEN, HoldInfo), tx.scan(UNCERTAIN, HoldInfo)):
                tally.add(_hold_fact(key, hold.amount, hold.pots), [-1])
            for key, limit in tx.scan(LIMIT, Limit):
                tally.add(f"{key} {limit!a}", [-1])
        except (*_MALFORMED, StoreError) as error:
            raise _Fault(f"A stored balance, hold or limit cannot be read: {error}") from None
        for fact in tally.leftovers():
            key = fact.partition(" ")[0]
            if not (self._snapshot.forgetful and tx.get(key, Balance) is None):
                raise _Fault(
                    f"The stored {key!a} is not what the entries add up to. "
                    "It was edited, or entries were cut from the end of a chain."
                )


def _entries(tx: Transaction, after: int) -> Iterator[LedgerEntry]:
    while page := tx.entries(after, LAST_POSITION, 1000, False):
        yield from page
        after = page[-1].position


def _count_entry(tally: Tally, fields: dict[str, Any]) -> None:
    kind = fields["kind"]
    if kind == "limit":
        tally.add(_limit_fact(Limit(**fields["limit"])), [1])
        if fields["was"]:
            tally.add(_limit_fact(Limit(**fields["was"])), [-1])
        return
    change, pots, hold = effect(fields), fields["pots"], escape(fields["hold"])
    for pot in pots:
        tally.add(POT + pot, change)
    if kind != "reserved":
        tally.add(_hold_fact((UNCERTAIN if kind == "corrected" else OPEN) + hold, fields["released"], pots), [-1])
    if state := {"reserved": OPEN, "uncertain": UNCERTAIN}.get(fields.get("outcome", kind)):
        tally.add(_hold_fact(state + hold, fields["amount"], pots), [1])


def _hold_fact(key: str, amount: Any, pots: Any) -> str:
    return f"{key} {amount[0]} {amount[1]} {' '.join(pots)}"


def _limit_fact(limit: Limit) -> str:
    return f"{limit_key(limit.name, limit.user)} {limit!a}"


def _edited(entry: LedgerEntry) -> _Fault:
    return _Fault(f"Entry {entry.position} was edited: it does not match its signature.", entry.position)


def _is_signed(entry: LedgerEntry, key: str) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(key)).verify(entry.signature, entry.body.encode())
    except (InvalidSignature, ValueError):
        return False
    return True
