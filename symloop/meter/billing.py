"""Who pays for a metered call: the meter, the scope that it is in, and the run whose tool makes it."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from symloop.budget import Budget, Scope, Settlement
from symloop.cache import Miss, Notice
from symloop.clock import Clock
from symloop.errors import ConfigError
from symloop.metering import Labels, Payer
from symloop.money import Amount
from symloop.reporting import Reporter, Subscriber
from symloop.runtime import Run, RunBudgets
from symloop.store import Store, open_store

MAX_KEPT_MISSES = 100


@dataclass(frozen=True, kw_only=True, eq=False)
class CallScope:
    """Whom a call is for."""

    user: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    budgets: Sequence[Budget] = ()
    outermost: CallScope | None = None
    """The outermost scope around this one. That is what a budget with per="run" counts as a run."""
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    cache_namespace: str | None = None
    shares_account: bool = False
    """Whether others use the provider's account too, so that the user may name only ids from their own replies."""


NO_SCOPE = CallScope()


class Totals:
    """What all of a meter's calls have cost, and what kept them from the cache. Any thread may add to it."""

    def __init__(self, store: Store) -> None:
        self.payer = Payer(store=store, reporter=Reporter(""))
        self.misses: deque[Miss] = deque(maxlen=MAX_KEPT_MISSES)
        self.notices: dict[str, Notice] = {}
        self._lock = threading.Lock()

    def count(self, settlement: Settlement) -> None:
        """Add a settlement. One with no price adds only its tokens, so that it cannot wipe out the sum."""
        amount, unconfirmed = (
            Amount(pico or 0, tokens) for pico, tokens in (settlement.amount, settlement.unconfirmed)
        )
        self.payer.count(settlement._replace(amount=amount, unconfirmed=unconfirmed))

    def take_reports(self, reporter: Reporter) -> None:
        """Keep a call's misses and notices."""
        if reporter.misses or reporter.notices:
            with self._lock:
                self.misses = deque([*self.misses, *reporter.misses], maxlen=MAX_KEPT_MISSES)
                self.notices = self.notices | reporter.notices


@dataclass(kw_only=True, eq=False, repr=False)
class _CallPayer(Payer):
    """Its `parent` is the run above it, if any, so the meter's own totals need a second way up."""

    totals: Totals

    def count(self, settlement: Settlement) -> None:
        super().count(settlement)
        self.totals.count(settlement)


class Billing:
    """A meter's budgets and store."""

    def __init__(
        self,
        *,
        name: str,
        budgets: Sequence[Budget],
        store: Store | None,
        clock: Clock,
        subscribers: Sequence[Subscriber],
    ) -> None:
        self.name, self.budgets, self.store, self.clock = name, budgets, store, clock
        self._subscribers = subscribers
        self.totals = Totals(store or open_store("memory"))

    def has_budget(self, scope: CallScope, run: Run[Any, Any] | None) -> bool:
        """Whether any budget applies to a call."""
        return bool(self.budgets or scope.budgets or (run and run.payer.budgets))

    def payer(self, scope: CallScope, run: Run[Any, Any] | None) -> Payer:
        """The payer of one call. Raises `ConfigError` for a budget that cannot be kept."""
        own = [*self.budgets, *scope.budgets]
        own_store = self.store or (run.conversation.own_store if run else None)
        store = self._store_for(run, has_own_budgets=bool(own))
        outermost = scope.outermost or scope
        if any(budget.per == "run" for budget in own):
            if scope is NO_SCOPE:
                raise ConfigError(
                    'A budget with per="run" is for one `with meter.scope():` block. This call is in none.'
                )
            store.forget_with(outermost, run=outermost.id)
        user = scope.user or (run.payer.labels.user if run else None)
        tags = {**run.payer.labels.tags, **scope.tags} if run else scope.tags
        is_on_own_store = store is own_store
        pot_scope = Scope(
            run=outermost.id,
            session=outermost.id,
            user=user,
            durable=store.durable,
            agent=self.name if is_on_own_store else None,
            tags=tags,
        )
        budgets = RunBudgets(pot_scope, declared=self.budgets, given=scope.budgets, parent=run.budgets if run else None)
        budgets.check(store, is_own_store=is_on_own_store, now=self.clock.now())
        return _CallPayer(
            store=store,
            reporter=Reporter(os.urandom(12).hex(), self._subscribers, parent=run.reporter if run else None),
            budgets=budgets.applying,
            labels=Labels(agent=self.name, user=user, tags=tags),
            counters=run.payer.counters if run and run.payer.store is store else (),
            clock=self.clock,
            parent=run.payer if run else None,
            totals=self.totals,
        )

    def _store_for(self, run: Run[Any, Any] | None, *, has_own_budgets: bool) -> Store:
        if run and run.payer.budgets:
            if self.store not in (None, run.payer.store):
                raise ConfigError(
                    f"The meter {self.name!r} has another store than the agent whose tool uses it, so one hold cannot "
                    "cover the budgets of both. Give both the same store."
                )
            return run.payer.store
        return self.store or (run.payer.store if run and not has_own_budgets else open_store("memory"))


def check_budgets(budgets: Sequence[Budget], store: Store | None) -> None:
    """Raise `ConfigError` for a budget that a meter could never keep."""
    for budget in budgets:
        if budget.per == "session":
            raise ConfigError(
                f'{budget!r} is for sessions, and a meter has none. Use per="conversation" or any other tag, '
                'with meter.scope(tags={"conversation": ...}).'
            )
        if budget.needs_store and store is None:
            raise ConfigError(f'{budget!r} must be kept somewhere. Give the meter store="sqlite:///meter.db".')
