"""Which budgets apply to a run, checked before it starts."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from symloop.budget import Budget, Scope
from symloop.conversation import retain
from symloop.errors import ConfigError
from symloop.session import Session
from symloop.store import Store

_store_of: WeakKeyDictionary[Budget, Store] = WeakKeyDictionary()


class RunBudgets:
    """A run's own budgets and those of every run above it, each with the scope that chooses its pot.

    Nothing tells the memory store that a run will never be resumed. So it keeps a run's pots for as long as this
    object lives, and this object lives until the session starts another run or is itself collected.
    """

    def __init__(
        self, scope: Scope, *, declared: Sequence[Budget], given: Sequence[Budget], parent: RunBudgets | None
    ) -> None:
        """`declared` are the agent's budgets, and `given` those that came with the call."""
        as_declared = scope._replace(declared=True)
        self._own = [*((budget, as_declared) for budget in declared), *((budget, scope) for budget in given)]
        self.applying: list[tuple[Budget, Scope]] = [*(parent.applying if parent else ()), *self._own]
        self.delegated_session: str = parent.delegated_session if parent else f"{scope.session}-delegated"
        """The session in sub-agents' scopes. It is not the top agent's, whose spending must not use up their pots."""
        self._scope, self._is_topmost = scope, parent is None

    def check(self, store: Store, *, is_own_store: bool, now: float) -> None:
        """Raise `ConfigError` for a budget that cannot be kept. A store that is not the agent's own keeps no names."""
        for budget, scope in self._own:
            if budget.needs_store and not is_own_store:
                raise ConfigError(
                    f'{budget!r} must be kept somewhere. Set store="sqlite:///agent.db" '
                    '(or "memory", or SYMLOOP_STORE).'
                )
            is_one_pot = budget.name is None and budget.per not in ("run", "session")
            if is_one_pot and _store_of.setdefault(budget, store) is not store:
                raise ConfigError(
                    f"{budget!r} is in use on another store, and would be spent once on each. Use one store."
                )
            budget.pot(scope, now)  # A per-user budget with no user fails here, before the session changes.

    def keep_while_resumable(self, session: Session, store: Store) -> None:
        """Keep the run's pots, and the budget objects with their top-ups, for a `resume` in this process."""
        retain(self, session, store)
        if self._is_topmost:
            store.forget_with(self, run=self._scope.run, session=self._scope.session)
            store.forget_with(self, session=self.delegated_session)
        else:
            store.forget_with(self, run=self._scope.run)
