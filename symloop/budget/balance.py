"""What a pot has spent, holds and may have spent, and how each ledger entry changes that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from symloop.budget.pot_keys import describe
from symloop.budget.pots import Budget, Per, Period
from symloop.errors import ConfigError
from symloop.money import Amount

# A pot's totals are three columns, each of picodollars, tokens and the number of charges that had no price.
HELD, SPENT, UNCERTAIN = 0, 3, 6
EMPTY = (0,) * 9
_COLUMN_OF = {"reserved": HELD, "settled": SPENT, "uncertain": UNCERTAIN}


class Limit(NamedTuple):
    """A named budget's limit as the store keeps it: for everyone, or for one user."""

    name: str
    user: str | None
    per: Per | None
    period: Period | None
    limit_pico: int | None
    limit_tokens: int | None

    def check_declared_as(self, budget: Budget) -> None:
        if (self.per, self.period) != (budget.per, budget.period):
            raise ConfigError(
                f"The store has budget {self.name!r} with per={self.per!r} and period={self.period!r}, but the code "
                f"says {budget!r}. Make the code match, use another name, or change it with `symloop budget set`."
            )


class Balance(NamedTuple):
    """A pot at one moment. A limit of None is no limit."""

    pot: str
    limit_pico: int | None
    limit_tokens: int | None
    totals: Sequence[int] = EMPTY

    @property
    def label(self) -> str:
        return describe(self.pot)

    @property
    def spent(self) -> Amount:
        return self._column(SPENT)

    @property
    def held(self) -> Amount:
        return self._column(HELD)

    @property
    def uncertain(self) -> Amount:
        return self._column(UNCERTAIN)

    @property
    def used(self) -> float:
        """The largest fraction of a limit that is spent or uncertain."""
        fractions = [
            (self.totals[SPENT + unit] + self.totals[UNCERTAIN + unit]) / limit if limit else 1.0
            for unit, limit in enumerate((self.limit_pico, self.limit_tokens))
            if limit is not None
        ]
        return max(fractions, default=0.0)

    def _column(self, start: int) -> Amount:
        pico, tokens, unpriced = self.totals[start : start + 3]
        # A dollar limit admits no unpriced call, so under one this is the sum that counts against it.
        return Amount(None if unpriced and self.limit_pico is None else pico, tokens)


class Exhausted(Exception):
    """A pot has no room for the call. The runtime turns this into an outcome."""

    def __init__(self, balance: Balance) -> None:
        super().__init__(balance)
        self.balance = balance

    def __str__(self) -> str:
        return f"The {self.balance.label} has no room for this call."


def effect(entry: Mapping[str, Any]) -> list[int]:
    """What an entry adds to the totals of each of its pots. Writing and auditing share this one rule."""
    change = list(EMPTY)
    kind = entry["kind"]
    if kind != "reserved":
        _add(change, UNCERTAIN if kind == "corrected" else HELD, entry["released"], -1)
    outcome = entry.get("outcome", kind)
    if outcome != "voided":
        _add(change, _COLUMN_OF[outcome], entry["amount"], 1)
    return change


def _add(totals: list[int], column: int, amount: Sequence[Any], sign: int) -> None:
    pico, tokens = amount
    if pico is None:
        totals[column + 2] += sign
    else:
        totals[column] += sign * pico
    totals[column + 1] += sign * tokens
