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
from symloop.budget.balance import Totals, effect, left_uncertain
from symloop.budget.pot_keys import escape
from symloop.errors import ConfigError, StoreError
from symloop.store.backends.backend import LAST_POSITION, Snapshot, Transaction
from symloop.store.rows import LIMIT, OPEN, POT, RECEIPTED, UNCERTAIN, HoldInfo, limit_key
from symloop.store.signing.chain import LedgerEntry, link

if TYPE_CHECKING:
    from symloop.store.ledger.sums import SpillingSums

_HEAD = re.compile(r"(\d{1,18}):[0-9a-f]{64}")
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


class Report(NamedTuple):
    """What an audit found."""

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
        """Whether the audit found nothing wrong."""
        return self.problem is None


class _Fault(Exception):
    def __init__(self, problem: str, position: int | None = None) -> None:
        self.problem = problem
        self.position = position


class _Tip(NamedTuple):
    """The last entry of a chain so far."""

    key: str
    seq: int
    link: str
    entry: LedgerEntry | None = None


def audit(snapshot: Snapshot, trusted: set[str], head: str | None) -> Report:
    """Check a ledger against the `trusted` public keys and, if one is given, an earlier head."""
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
        from symloop.store.ledger.sums import SpillingSums

        try:
            with closing(SpillingSums()) as sums:
                self._check_entries(sums)
                if self._whole:
                    self._check_rows(sums)
        except _Fault as fault:
            return Report(self._count, len(self._tips), "", fault.problem, fault.position)
        return Report(self._count, len(self._tips), self._head(), whole=self._whole)

    def _head(self) -> str:
        return f"{self._count}:{self._digest.hexdigest()}"

    def _check_entries(self, sums: SpillingSums) -> None:
        head_count = int(self._earlier_head.partition(":")[0]) if self._earlier_head else -1
        head_then = self._head()
        for entry in _entries(self._snapshot.tx, -LAST_POSITION - 1):
            if not self._count and self._snapshot.forgetful:
                self._whole = entry.position == 1
            try:
                fields = json.loads(entry.body)
                self._check_position(entry, fields)
                self._digest.update(self._follow(entry, fields).encode())
                _count_entry(sums, fields)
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

    def _check_rows(self, sums: SpillingSums) -> None:
        """Subtract the stored rows from what the entries add up to. Every sum must then be zero."""
        tx, forgetful = self._snapshot.tx, self._snapshot.forgetful
        try:
            for key, balance in tx.scan(POT, Balance):
                if POT + balance.pot != key:
                    raise ValueError(ascii(key))
                sums.add(key, [-number for number in _numbers(balance.totals)])
            for prefix, state in ((OPEN, OPEN), (RECEIPTED, OPEN), (UNCERTAIN, UNCERTAIN)):
                for key, hold in tx.scan(prefix, HoldInfo):
                    sums.add(_hold_fact(state + key.removeprefix(prefix), hold.amount, hold.pots), [-1])
            for key, limit in tx.scan(LIMIT, Limit):
                sums.add(f"{key} {limit!a}", [-1])
        except (*_MALFORMED, StoreError) as error:
            raise _Fault(f"A stored balance, hold or limit cannot be read: {error}") from None
        for fact in sums.leftovers():
            key = fact.partition(" ")[0]
            is_dropped = forgetful and not (tx.get(key, Balance) or tx.get(key, HoldInfo) or tx.get(key, Limit))
            if not is_dropped:
                raise _Fault(
                    f"The stored {key!a} is not what the entries add up to. "
                    "It was edited, or entries were cut from the end of a chain."
                )


def _entries(tx: Transaction, after: int) -> Iterator[LedgerEntry]:
    while page := tx.entries(after=after, before=LAST_POSITION, limit=1000):
        yield from page
        after = page[-1].position


def _count_entry(sums: SpillingSums, fields: dict[str, Any]) -> None:
    kind = fields["kind"]
    if kind == "limit":
        for name, count in (("limit", 1), ("was", -1)):
            if fields[name]:
                sums.add(_limit_fact(Limit._make(fields[name][field] for field in Limit._fields)), [count])
        return
    change, pots, hold = _numbers(effect(fields)), fields["pots"], escape(fields["hold"])
    for pot in pots:
        sums.add(POT + pot, change)
    if kind == "reserved":
        sums.add(_hold_fact(OPEN + hold, fields["amount"], pots), [1])
        return
    sums.add(_hold_fact((UNCERTAIN if kind == "corrected" else OPEN) + hold, fields["released"], pots), [-1])
    if (uncertain := left_uncertain(fields)) is not None:
        sums.add(_hold_fact(UNCERTAIN + hold, uncertain, pots), [1])


def _numbers(totals: Totals) -> list[int]:
    return list(chain.from_iterable(totals))


def _hold_fact(key: str, amount: Any, pots: Any) -> str:
    """A text that is counted up when an entry implies this row, and down when an entry ends it or it is found."""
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
