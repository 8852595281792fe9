"""The ledger's writes. Each signs an entry and changes the rows that follow from it, in one transaction."""

from __future__ import annotations

from collections.abc import Sequence
from operator import add
from typing import Any, NamedTuple

from symloop.budget import Balance, Hold, HoldRequest, Limit, Pot, Settlement
from symloop.budget.balance import EMPTY, effect
from symloop.budget.pot_keys import escape, parts_of
from symloop.money import NOTHING, Amount
from symloop.store.engine import Transaction

POT, LIMIT, OPEN, UNCERTAIN = "pot/", "limit/", "open/", "uncertain/"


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

    @property
    def amount(self) -> Amount:
        return Amount(self.pico, self.tokens)

    @property
    def locks(self) -> Sequence[str]:
        return hold_locks(self.id, self.pots)


class Undeclared(Exception):
    """The store has not met this named budget. Its limit is stored first, under a lock that reserving avoids."""

    def __init__(self, pot: Pot) -> None:
        self.pot = pot


def hold_locks(hold_id: str, pot_keys: Sequence[str]) -> Sequence[str]:
    return pot_keys or (OPEN + escape(hold_id),)


def limit_key(name: str, user: str | None = None) -> str:
    return f"{LIMIT}{escape(name)}/{escape(user or '')}"


def limit_keys(pot_key: str) -> list[str]:
    """Where a pot's limit may be stored: for everyone, then for its user."""
    if "name=" not in pot_key:
        return []
    parts = parts_of(pot_key)
    everyone = f"{LIMIT}{parts['name']}/"
    return [everyone, everyone + parts["user"]] if "user" in parts else [everyone]


def with_stored_limit(tx: Transaction, balance: Balance) -> Balance:
    for key in reversed(limit_keys(balance.pot)):
        if limit := tx.get(key, Limit):
            return Balance(balance.pot, limit.limit_pico, limit.limit_tokens, balance.totals)
    return balance


def balance_of(tx: Transaction, pot: Pot) -> Balance:
    row = tx.get(POT + pot.key, Balance)
    balance = Balance(pot.key, pot.limit_pico, pot.limit_tokens, tuple(row.totals) if row else EMPTY)
    return balance if pot.budget.name is None else with_stored_limit(tx, balance)


def check_declared(tx: Transaction, pot: Pot) -> None:
    if pot.budget.name is not None:
        limit = tx.get(limit_key(pot.budget.name), Limit)
        if limit is None:
            raise Undeclared(pot)
        limit.check_declared_as(pot.budget)


def post_limit(tx: Transaction, limit: Limit, reason: str) -> Limit:
    key = limit_key(limit.name, limit.user)
    was = tx.get(key, Limit)
    tx.sign({"kind": "limit", "reason": reason, "limit": limit._asdict(), "was": was and was._asdict()})
    tx.put(key, limit)
    return limit


def post_hold(tx: Transaction, ask: HoldRequest, hold: Hold, balances: Sequence[Balance]) -> None:
    pots = [balance.pot for balance in balances]
    info = HoldInfo(
        ask.id, pots, ask.model, ask.purpose, *hold.amount, tx.now, tx.writer, hold.output_tokens, hold.request_hash
    )
    entry = _entry("reserved", info, hold.amount)
    entry["request_hash"] = hold.request_hash
    entry["max_output_tokens"] = hold.output_tokens
    _post(tx, entry, balances)
    tx.put(OPEN + escape(ask.id), info)


def post_settlement(tx: Transaction, hold_id: str, ending: Settlement) -> None:
    """End an open hold, or correct an uncertain one. Any other has ended for good, and a repeat changes nothing."""
    part = escape(hold_id)
    info = tx.get(OPEN + part, HoldInfo) or tx.get(UNCERTAIN + part, HoldInfo)
    if info is None:
        return
    amount = NOTHING if ending.kind == "voided" else ending.amount
    if amount.pico is None:
        amount = Amount(info.pico, amount.tokens)  # An unknown cost is not zero.
    if info.uncertain and ending.kind == "uncertain" and amount == info.amount:
        return
    entry = _entry("corrected" if info.uncertain else ending.kind, info, amount)
    entry["released"] = (info.pico, info.tokens)
    if info.uncertain:
        entry["outcome"] = ending.kind
    if ending.usage:
        entry["usage"] = ending.usage.counts()
    if ending.reason:
        entry["reason"] = ending.reason
    if amount.tokens > info.tokens or (info.pico is not None and (amount.pico or 0) > info.pico):
        entry["overrun"] = True
    _post(tx, entry, [balance for key in info.pots if (balance := tx.get(POT + key, Balance))])
    tx.put((UNCERTAIN if info.uncertain else OPEN) + part, None)
    if ending.kind == "uncertain":
        row = info._replace(pico=amount.pico, tokens=amount.tokens, uncertain=True, reason=ending.reason)
        tx.put(UNCERTAIN + part, row)


def _entry(kind: str, info: HoldInfo, amount: Amount) -> dict[str, Any]:
    return {
        "kind": kind,
        "hold": info.id,
        "pots": info.pots,
        "model": info.model,
        "purpose": info.purpose,
        "amount": amount,
    }


def _post(tx: Transaction, entry: dict[str, Any], balances: Sequence[Balance]) -> None:
    tx.sign(entry)
    change = effect(entry)
    for pot, limit_pico, limit_tokens, totals in balances:
        tx.put(POT + pot, Balance(pot, limit_pico, limit_tokens, tuple(map(add, totals, change))))
