"""Who pays for calls, and what they want saved along with each payment."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from symloop.budget import Balance, Budget, Exhausted, Pot, Scope, Settlement
from symloop.clock import SYSTEM_CLOCK, Clock
from symloop.money import NOTHING, Amount
from symloop.reporting import Reporter
from symloop.store import Append, Store
from symloop.usage import Usage

T = TypeVar("T")

UsageObserver = Callable[[str, str, Usage], object]
"""Is given the provider, the model and the usage of each call, before the call is settled."""


class Labels(NamedTuple):
    """Whom calls are for. The ledger records this with each of them, so that spending can be reported by it."""

    agent: str = ""
    user: str | None = None
    session: str | None = None
    tags: Mapping[str, str] = {}


_NO_LABELS, _NO_USAGE = Labels(), Usage()


@dataclass(kw_only=True, eq=False, repr=False)
class Payer:
    """The budgets that a series of calls must fit, the store that keeps them, and what the calls have cost so far."""

    store: Store
    reporter: Reporter
    budgets: Sequence[tuple[Budget, Scope]] = ()
    """Each budget, with the run, session and user that choose its pot."""
    labels: Labels = _NO_LABELS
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
    refusal: Exhausted | None = None
    """Why the latest call that asked for a hold did not get one."""
    _counting: threading.Lock = field(default_factory=threading.Lock)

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
        is_uncertain = settlement.kind == "uncertain"
        with self._counting:  # A sub-agent may run on another thread.
            self.usage = self.usage + settlement.usage if settlement.usage else self.usage
            self.spent = self.spent if is_uncertain else self.spent.plus(settlement.amount)
            self.uncertain = self.uncertain.plus(settlement.amount if is_uncertain else settlement.unconfirmed)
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


NOTHING_TO_SAVE = NothingToSave()
