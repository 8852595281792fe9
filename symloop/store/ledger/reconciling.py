"""Settling uncertain charges at what the provider really billed: one at a time, or together against an invoice."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from symloop.budget.pot_keys import escape, window
from symloop.budget.pots import parse_limits
from symloop.errors import ConfigError
from symloop.money import Amount, Dollars, to_usd
from symloop.store.backends.backend import Backend, Transaction
from symloop.store.ledger.postings import hold_locks, post_reconciliation
from symloop.store.ledger.spend import Day, SpendTotals, day_range
from symloop.store.rows import UNCERTAIN, HoldInfo

_SETTLED_PER_COMMIT = 100


class Reconciliation(NamedTuple):
    """The outcome of reconciling against an invoice."""

    charges: int
    """How many uncertain charges were settled."""
    settled_pico: int
    """The part of the invoice that was settled already."""
    charged_pico: int
    """What the uncertain charges came to before."""
    billed_pico: int
    """What they come to now: the rest of the invoice."""


class Reconciler:
    """Reconciles the uncertain charges of one backend. `Store` documents each method."""

    def __init__(self, backend: Backend, spend: SpendTotals) -> None:
        self._backend = backend
        self._spend = spend

    async def one(self, hold_id: str, *, usd: Dollars | None, tokens: int | None) -> Amount:
        pico, tokens = parse_limits(usd, tokens)

        def find(tx: Transaction) -> HoldInfo:
            if hold := tx.get(UNCERTAIN + escape(hold_id), HoldInfo):
                return hold
            raise ConfigError(f"No uncertain hold has the id {hold_id!r}. It is unknown, still open or settled.")

        def work(tx: Transaction) -> Amount:
            hold = find(tx)
            billed = Amount(hold.pico if pico is None else pico, hold.tokens if tokens is None else tokens)
            post_reconciliation(tx, hold, billed)
            return billed

        locks = hold_locks(hold_id, (await self._backend.run(find)).pots)
        return await self._backend.run(work, locks=locks, repeatable=False)

    async def together(
        self, *, usd: Dollars, since: Day, until: Day, model: str | None, dry_run: bool
    ) -> Reconciliation:
        invoice_pico, _ = parse_limits(usd, None)
        if invoice_pico is None:
            raise ConfigError("Give usd, the invoice's total for these days and this model.")
        holds = await self._backend.run(partial(_priced_charges, days=day_range(since, until), model=model))
        if not holds:
            raise ConfigError("No uncertain charge with a price has that model and those days, so nothing was changed.")
        lines = await self._spend.report("model", since=since, until=until, user=None)
        settled_pico = sum(line.spent_pico for line in lines if is_model(line.value or "", model))
        charges = [hold.pico or 0 for hold in holds]
        outcome = Reconciliation(
            charges=len(holds),
            settled_pico=settled_pico,
            charged_pico=sum(charges),
            billed_pico=invoice_pico - settled_pico,
        )
        _check_explains_invoice(outcome)
        shares = list(zip(holds, _in_proportion(outcome.billed_pico, charges), strict=True))
        # If this is interrupted, running it again finishes it: what was reconciled then counts as settled.
        for start in () if dry_run else range(0, len(shares), _SETTLED_PER_COMMIT):
            page = shares[start : start + _SETTLED_PER_COMMIT]
            locks = [lock for hold, _ in page for lock in hold_locks(hold.id, hold.pots)]
            reads = [UNCERTAIN + escape(hold.id) for hold, _ in page]
            await self._backend.run(partial(_settle_shares, shares=page), locks=locks, reads=reads)
        return outcome


def is_model(name: str, wanted: str | None) -> bool:
    """Whether the ledger's `provider:id` is the wanted model, given with or without its provider, or its provider."""
    provider, _, model_id = name.partition(":")
    return wanted in (None, name, model_id, f"{provider}:")


def _priced_charges(tx: Transaction, *, days: tuple[str, str], model: str | None) -> list[HoldInfo]:
    return [
        hold
        for _, hold in tx.scan(UNCERTAIN, HoldInfo)
        if hold.pico is not None and is_model(hold.model, model)
        if days[0] <= window("day", hold.reserved_at) <= days[1]
    ]


def _check_explains_invoice(outcome: Reconciliation) -> None:
    invoice, settled = to_usd(outcome.settled_pico + outcome.billed_pico), to_usd(outcome.settled_pico)
    if outcome.billed_pico < 0:
        raise ConfigError(
            f"The invoice's ${invoice:f} is less than the ${settled:f} that is already settled for that model and "
            "those days. Give the invoice's whole figure for them, before credits. Nothing was changed."
        )
    if outcome.billed_pico > outcome.charged_pico:
        raise ConfigError(
            f"The invoice's ${invoice:f} is more than the ${settled:f} settled and the "
            f"${to_usd(outcome.charged_pico):f} uncertain for that model and those days. It must include calls from "
            "elsewhere, or other days or models. Give the figure for this store's calls only. Nothing was changed."
        )


def _in_proportion(total: int, weights: Sequence[int]) -> list[int]:
    """Whole shares of `total` that add up to it exactly."""
    whole = sum(weights) or 1
    boundaries = [total * so_far // whole for so_far in accumulate(weights, initial=0)]
    return [end - start for start, end in pairwise(boundaries)]


def _settle_shares(tx: Transaction, *, shares: Sequence[tuple[HoldInfo, int]]) -> None:
    for found, pico in shares:
        if hold := tx.get(UNCERTAIN + escape(found.id), HoldInfo):
            post_reconciliation(tx, hold, Amount(pico, hold.tokens))  # An invoice in dollars says nothing of tokens.
