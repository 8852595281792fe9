"""Checking a run's budgets before it starts, and keeping their pots for as long as it can be resumed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from symloop.budget import Budget
from symloop.errors import ConfigError
from symloop.runtime.journal import key_of
from symloop.runtime.run import Run
from symloop.store import SessionKey, Store

_homes: WeakKeyDictionary[Budget, Store] = WeakKeyDictionary()
_claims: WeakKeyDictionary[object, dict[SessionKey, _Claim]] = WeakKeyDictionary()


@dataclass(eq=False)
class _Claim:
    """The memory store keeps a run's pots, and its call's budgets live, only while this does."""

    budgets: Sequence[Budget]


def admit_budgets(run: Run, given: Sequence[Budget]) -> None:
    for budget in (*run.compiled.budgets, *given):
        if budget.needs_store and not run.has_own_store:
            raise ConfigError(
                f'{budget!r} must be kept somewhere. Set store="sqlite:///agent.db" (or "memory", or SYMLOOP_STORE).'
            )
        is_one_pot = budget.name is None and budget.per not in ("run", "session")
        if is_one_pot and _homes.setdefault(budget, run.store) is not run.store:
            raise ConfigError(f"{budget!r} is in use on another store, and would be spent once on each. Use one store.")
    run.pots()  # A per-user budget with no user fails here, before the session changes.
    if run.budgets or key_of(run.session) in _claims_of(run):
        _claim(run, given)
        if (root := run.lineage()[-1]).claim is None:  # It keeps its sub-agents' per-session pots.
            _claim(root, ())


def delegated(session: str) -> str:
    """The scope of sub-agents' own per-session budgets, which the top agent's spending must not use up."""
    return f"{session}-delegated"


def drop_claim(store: Store, key: SessionKey) -> None:
    _claims.get(store, {}).pop(key, None)


def _claim(run: Run, given: Sequence[Budget]) -> None:
    # Only a session's last run can be resumed, so each claim replaces the one before.
    _claims_of(run)[key_of(run.session)] = run.claim = _Claim(given)
    run.store.forget_with(run.claim, run=run.id, session=None if run.parent else run.scope.session)
    if not run.parent:
        run.store.forget_with(run.claim, session=delegated(run.scope.session))


def _claims_of(run: Run) -> dict[SessionKey, _Claim]:
    """A session that the memory store keeps can outlive its object. Any other's claim goes with the object."""
    return _claims.setdefault(run.store if run.session.stored and not run.store.durable else run.session, {})
