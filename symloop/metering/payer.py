"""Who pays for calls, and what they want saved along with each payment."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from symloop.budget import Balance, Budget, Pot, Scope, Settlement
from symloop.clock import SYSTEM_CLOCK, Clock
from symloop.money import NOTHING, Amount
from symloop.reporting import Reporter
from symloop.store import Append, Store
from symloop.usage import Usage

T = TypeVar("T")

UsageObserver = Callable[[str, str, Usage], object]
"""Is given the provider, the model and the usage of each call, before the call is settled."""

_NO_USAGE = Usage()


@dataclass(kw_only=True, eq=False, repr=False)
class Payer:
    """The budgets that a series of calls must fit, the store that keeps them, and what the calls have cost so far."""

    store: Store
    reporter: Reporter
    budgets: Sequence[tuple[Budget, Scope]] = ()
    """Each budget, with the run, session and user that choose its pot."""
    counters: tuple[Pot, ...] = ()
    """Pots with no limit, which only total in the ledger what these calls are charged."""
    clock: Clock = SYSTEM_CLOCK
    on_usage: UsageObserver | None = None
    parent: Payer | None = None
    """Its totals count these calls too. Its budgets apply only if they are among `budgets`."""

    usage: Usage = _NO_USAGE
    spent: Amount = NOTHING
    uncertain: Amount = NOTHING
    balances: tuple[Balance, ...] = ()
    """The pots as the last settlement left them."""

    def pots(self) -> tuple[Pot, ...]:
        """The pots that a call made now is charged to."""
        now = self.clock.now()
        return (*[budget.pot(scope, now) for budget, scope in self.budgets], *self.counters)

    @property
    def has_token_limit(self) -> bool:
        """Whether a budget counts tokens, as declared in code or as the store has it."""
        return any(budget.tokens is not None for budget, _ in self.budgets) or any(
            balance.limit_tokens is not None for balance in self.balances
        )

    def count(self, settlement: Settlement) -> None:
        """Add a settlement to these totals, and to every ancestor's."""
        if settlement.usage:
            self.usage += settlement.usage
        if settlement.kind == "uncertain":
            self.uncertain = self.uncertain.plus(settlement.amount)
        else:
            self.spent = self.spent.plus(settlement.amount)
        if self.parent:
            self.parent.count(settlement)


class Outbox(Protocol):
    """Records of the caller's that go into the store in the same transaction as a reservation or a settlement."""

    async def save_with(self, write: Callable[[Append | None], Awaitable[T]]) -> T:
        """Call `write` with whatever is not saved yet, and count that as saved once `write` has returned."""


class NothingToSave:
    """The outbox of a caller that keeps no records."""

    async def save_with(self, write: Callable[[Append | None], Awaitable[T]]) -> T:
        """Call `write` with no records."""
        return await write(None)
