"""The ledger's writes. Each signs an entry and changes the rows that follow from it, in one transaction."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from symloop.budget import Balance, Hold, HoldRequest, Limit, Settlement
from symloop.budget.balance import NO_TOTALS, effect, left_uncertain
from symloop.budget.pot_keys import escape
from symloop.money import NOTHING, Amount
from symloop.store.backends.backend import Transaction
from symloop.store.rows import OPEN, POT, RECEIPTED, UNCERTAIN, UNCOUNTED, HoldInfo, UncountedRow, limit_key

NEVER_SENT = Settlement("voided", NOTHING, reason="not_sent")

_uncounted_numbers = itertools.count()


def hold_locks(hold_id: str, pot_keys: Sequence[str]) -> Sequence[str]:
    """What work must lock to change a hold."""
    return pot_keys or (OPEN + escape(hold_id),)


def post_limit(tx: Transaction, *, was: Limit | None, limit: Limit | None, reason: str) -> None:
    """Create, change or remove a named limit."""
    tx.sign({"kind": "limit", "reason": reason, "limit": limit and limit._asdict(), "was": was and was._asdict()})
    if limit:
        tx.put(limit_key(limit.name, limit.user), limit)
    elif was:
        tx.delete(limit_key(was.name, was.user), Limit)


def post_hold(tx: Transaction, request: HoldRequest, hold: Hold, balances: Sequence[Balance]) -> None:
    """Open a hold in the pots of `balances`, which also give the limits that it was granted under."""
    info = HoldInfo(
        id=hold.id,
        pots=[balance.pot for balance in balances],
        model=request.model,
        purpose=request.purpose,
        pico=hold.amount.pico,
        tokens=hold.amount.tokens,
        reserved_at=tx.now,
        writer=tx.writer,
        output_tokens=hold.output_tokens,
        request_hash=hold.request_hash,
        agent=request.agent,
        user=request.user,
        session=request.session,
        tags=dict(request.tags),
        is_queued=request.is_queued,
    )
    entry = _entry("reserved", info, hold.amount)
    entry["request_hash"] = hold.request_hash
    entry["max_output_tokens"] = hold.output_tokens
    tx.sign(entry)
    change = effect(entry) if balances else NO_TOTALS
    for balance in balances:
        # Not `balance.totals`, which can include those of a pot from store format 1.
        stored = tx.get(POT + balance.pot, Balance)
        totals = (stored.totals if stored else NO_TOTALS).plus(change)
        tx.put(POT + balance.pot, Balance(balance.pot, balance.limit_pico, balance.limit_tokens, totals))
    tx.put(OPEN + escape(hold.id), info)


def post_settlement(tx: Transaction, hold_id: str, settlement: Settlement) -> None:
    """End an open hold, or correct an uncertain one. Any other has ended for good, and a repeat changes nothing."""
    for prefix in (OPEN, RECEIPTED, UNCERTAIN):
        if info := tx.get(prefix + escape(hold_id), HoldInfo):
            if not info.partly_settled:
                _end(tx, prefix, info, settlement)
            return


def post_reconciliation(tx: Transaction, info: HoldInfo, billed: Amount) -> None:
    """Settle an uncertain charge at what the provider billed for it."""
    _end(tx, UNCERTAIN, info, Settlement("settled", billed, reason="reconciled"))


def _end(tx: Transaction, prefix: str, info: HoldInfo, settlement: Settlement) -> None:
    amount = NOTHING if settlement.kind == "voided" else settlement.amount
    if amount.pico is None:
        amount = Amount(info.pico, amount.tokens)  # An unknown cost is not zero.
    if info.uncertain and settlement.kind == "uncertain" and amount == info.amount:
        return
    entry = _ending_entry(info, settlement, amount)
    tx.sign(entry)
    change = effect(entry) if info.pots else NO_TOTALS
    for key in info.pots:
        if stored := tx.get(POT + key, Balance):
            tx.put(POT + key, Balance(key, stored.limit_pico, stored.limit_tokens, stored.totals.plus(change)))
    tx.delete(prefix + escape(info.id), HoldInfo)
    if (uncertain := left_uncertain(entry)) is not None:
        pico, tokens = uncertain
        is_part = settlement.kind == "settled"
        row = info._replace(pico=pico, tokens=tokens, uncertain=True, reason=settlement.reason, partly_settled=is_part)
        tx.put(UNCERTAIN + escape(info.id), row)
    if entry["kind"] != "voided":
        tx.put(f"{UNCOUNTED}{tx.writer}/{next(_uncounted_numbers):012}", UncountedRow(entry))


def _ending_entry(info: HoldInfo, settlement: Settlement, amount: Amount) -> dict[str, Any]:
    entry = _entry("corrected" if info.uncertain else settlement.kind, info, amount)
    entry["released"] = info.amount
    entry["reserved_at_ms"] = int(info.reserved_at * 1000)
    if info.uncertain:
        entry["outcome"] = settlement.kind
    if settlement.kind == "settled" and settlement.unconfirmed != NOTHING:
        entry["unconfirmed"] = settlement.unconfirmed
    if settlement.saved_pico:
        entry["saved_pico"] = settlement.saved_pico
    if settlement.usage:
        entry["usage"] = settlement.usage.counts()
    if settlement.reason:
        entry["reason"] = settlement.reason
    if amount.tokens > info.tokens or (info.pico is not None and (amount.pico or 0) > info.pico):
        entry["overrun"] = True
    return entry


def _entry(kind: str, info: HoldInfo, amount: Amount) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "kind": kind,
        "hold": info.id,
        "pots": info.pots,
        "model": info.model,
        "purpose": info.purpose,
        "amount": amount,
    }
    for name, label in (("agent", info.agent), ("user", info.user), ("session", info.session), ("tags", info.tags)):
        if label:
            entry[name] = label
    return entry
