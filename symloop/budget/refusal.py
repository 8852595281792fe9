"""The refusal of a call that a pot has no room for."""

from __future__ import annotations

import time

from symloop.budget.balance import Balance
from symloop.money import NOTHING, Amount, to_usd


class Exhausted(Exception):
    """A pot has no room for a call. The message says which, what is left, what was needed and when the pot resets.

    An agent turns this into the outcome `budget_exhausted`.
    """

    def __init__(self, balance: Balance, needed: Amount = NOTHING) -> None:
        super().__init__(balance, needed)
        self.balance = balance
        """The pot that refused."""
        self.needed = needed
        """The smallest hold that the call could have made do with."""

    @property
    def left(self) -> Amount:
        """What is neither spent nor uncertain, in each unit that the pot limits. Other units are zero."""
        balance = self.balance
        charged = balance.totals.spent.plus(balance.totals.uncertain)
        return Amount(balance.limit_pico or 0, balance.limit_tokens or 0).less(Amount(charged.pico, charged.tokens))

    @property
    def resets_at(self) -> float | None:
        """When the pot's day or month ends, in seconds since the epoch. None if it has no period."""
        return self.balance.parts.resets_at

    def __str__(self) -> str:
        balance = self.balance
        limit = Amount(balance.limit_pico, balance.limit_tokens or 0)
        sentences = [
            f"The {balance.label} has no room for this call: {self._words(self.left)} of {self._words(limit)} "
            f"is left, and the call needs {self._words(self.needed)} in case it costs the most that it can."
        ]
        if balance.held.tokens or balance.held.pico:
            sentences.append(f"Calls that have not ended hold {self._words(balance.held)} of what is left.")
        if balance.uncertain.tokens or balance.uncertain.pico:
            sentences.append(f"Uncertain charges take up {self._words(balance.uncertain)} until they are reconciled.")
        if self.resets_at is not None:
            sentences.append(time.strftime("It resets at %Y-%m-%d %H:%M UTC.", time.gmtime(self.resets_at)))
        return " ".join(sentences)

    def _words(self, amount: Amount) -> str:
        """An amount in the units that the pot limits."""
        units = [] if self.balance.limit_pico is None else [f"${to_usd(amount.pico or 0):,f}"]
        units += [] if self.balance.limit_tokens is None else [f"{amount.tokens:,} tokens"]
        return " and ".join(units)
