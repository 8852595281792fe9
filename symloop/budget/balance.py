"""What a pot has spent, holds and may have spent, and how each ledger entry changes that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from symloop.budget.pot_keys import PotParts, describe, read_key
from symloop.budget.pots import Budget, Per, Period
from symloop.errors import ConfigError
from symloop.money import Amount


class Limit(NamedTuple):
    """A named budget's limit as the store keeps it: for everyone, or for one user."""

    name: str
    user: str | None
    per: Per | None
    period: Period | None
    limit_pico: int | None
    limit_tokens: int | None

    def check_declared_as(self, budget: Budget) -> None:
        """Raise `ConfigError` if the code divides this budget into other pots than the store does."""
        if self.per != budget.per or self.period != budget.period:
            raise ConfigError(
                f"The store has budget {self.name!r} with per={self.per!r} and period={self.period!r}, but the code "
                f"says {budget!r}. Make the code match, use another name, or change it with `symloop budget set`."
            )


class Sum(NamedTuple):
    """Charges added up. Those with no known price are counted, so that the sum is known again when they are gone."""

    pico: int = 0
    tokens: int = 0
    unpriced: int = 0

    @classmethod
    def of(cls, amount: Sequence[Any], sign: int = 1) -> Sum:
        """One charge, given as an `Amount` or as the pair that a ledger entry has."""
        pico, tokens = amount
        return cls(0, sign * tokens, sign) if pico is None else cls(sign * pico, sign * tokens, 0)

    def plus(self, other: Sum) -> Sum:
        """The two sums together."""
        if other is _ZERO:
            return self
        return Sum(self.pico + other.pico, self.tokens + other.tokens, self.unpriced + other.unpriced)


_ZERO = Sum()


class Totals(NamedTuple):
    """The three sums that count against a pot's limit, or a change to them."""

    held: Sum = _ZERO
    spent: Sum = _ZERO
    uncertain: Sum = _ZERO

    def plus(self, other: Totals) -> Totals:
        """These totals after a change."""
        return Totals(self.held.plus(other.held), self.spent.plus(other.spent), self.uncertain.plus(other.uncertain))


NO_TOTALS = Totals()


class Balance(NamedTuple):
    """A pot at one moment. A limit of None is no limit."""

    pot: str
    limit_pico: int | None
    limit_tokens: int | None
    totals: Totals = NO_TOTALS

    @property
    def label(self) -> str:
        """The pot in words, such as "budget 'team' for user 'ann' in 2027-01"."""
        return describe(self.pot)

    @property
    def parts(self) -> PotParts:
        """Which budget this pot belongs to, whose it is, and when it resets."""
        return read_key(self.pot)

    @property
    def spent(self) -> Amount:
        """What settled calls cost."""
        return self._amount(self.totals.spent)

    @property
    def held(self) -> Amount:
        """What is reserved for calls that have not ended."""
        return self._amount(self.totals.held)

    @property
    def uncertain(self) -> Amount:
        """What is charged for calls whose real cost is not known."""
        return self._amount(self.totals.uncertain)

    @property
    def used(self) -> float:
        """The largest fraction of a limit that is spent or uncertain."""
        _, spent, uncertain = self.totals
        return max(
            _fraction(spent.pico + uncertain.pico, self.limit_pico),
            _fraction(spent.tokens + uncertain.tokens, self.limit_tokens),
        )

    def _amount(self, total: Sum) -> Amount:
        # A dollar limit admits no unpriced call, so under one the priced calls are all that counts.
        return Amount(None if total.unpriced and self.limit_pico is None else total.pico, total.tokens)


def effect(entry: Mapping[str, Any]) -> Totals:
    """What a ledger entry adds to the totals of each of its pots. Writing, auditing and reporting share this rule."""
    kind = entry["kind"]
    if kind == "reserved":
        return Totals(held=Sum.of(entry["amount"]))
    held = spent = uncertain = _ZERO
    if kind == "corrected":
        uncertain = Sum.of(entry["released"], sign=-1)
    else:
        held = Sum.of(entry["released"], sign=-1)
    if entry.get("outcome", kind) == "settled":
        spent = Sum.of(entry["amount"])
    if (amount := left_uncertain(entry)) is not None:
        uncertain = uncertain.plus(Sum.of(amount))
    return Totals(held=held, spent=spent, uncertain=uncertain)


def left_uncertain(entry: Mapping[str, Any]) -> Sequence[Any] | None:
    """The amount that stays charged as uncertain after an entry that ends or corrects a hold, if any does."""
    is_uncertain = entry.get("outcome", entry["kind"]) == "uncertain"
    amount: Sequence[Any] | None = entry["amount"] if is_uncertain else entry.get("unconfirmed")
    return amount


def _fraction(used: int, limit: int | None) -> float:
    if limit is None:
        return 0.0
    return used / limit if limit else 1.0
