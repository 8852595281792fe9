"""Putting a run together from its agent, its arguments, its session and its parent."""

from __future__ import annotations

import os

from symloop.budget import Budget, Scope
from symloop.cache import CachePolicy
from symloop.config import budgets_in
from symloop.conversation import Conversation, Journal, ModelList, Toolbox
from symloop.metering import Labels, Payer, StoredLearning, UsageObserver, load_corrections
from symloop.preferences import PolicyLevels
from symloop.reporting import Reporter, StreamReader
from symloop.runtime.budgets import RunBudgets
from symloop.runtime.compiled import CompiledAgent
from symloop.runtime.run import Run
from symloop.runtime.start import Start
from symloop.session import RunBegan
from symloop.store import Store

_NO_POLICY = CachePolicy()


def run_record(start: Start, resumed: RunBegan | None) -> tuple[RunBegan, list[Budget]]:
    """The record that names the run in its session's log, and the budgets that were given on the call."""
    given = budgets_in(start.budget)
    if resumed and start.budget is None:  # Forgetting the argument must not lift the cap.
        given = [Budget.from_json(budget) for budget in resumed.budgets]
    run_id = resumed.id if resumed else start.run_id or os.urandom(12).hex()
    return RunBegan(run_id, tuple(budget.to_json() for budget in given)), given


async def new_run(
    agent: CompiledAgent,
    start: Start,
    *,
    run_id: str,
    given_budgets: list[Budget],
    journal: Journal,
    toolbox: Toolbox,
    store: Store,
    own_store: Store | None,
    parent: Run | None,
    on_usage: UsageObserver,
    reader: StreamReader | None,
) -> Run:
    """A run that is ready for its first step. Nothing has been added to its session yet."""
    settings, session = agent.settings, journal.session
    scope = Scope(
        run=run_id,
        session=parent.budgets.delegated_session if parent else journal.uid,
        user=session.user,
        durable=store.durable,
        agent=settings.name if own_store else None,
    )
    budgets = RunBudgets(scope, declared=agent.budgets, given=given_budgets, parent=parent.budgets if parent else None)
    budgets.check(store, is_own_store=own_store is not None, now=settings.clock.now())
    budgets.keep_while_resumable(session, store)

    reporter = Reporter(run_id, settings.subscribers, reader=reader, parent=parent.reporter if parent else None)
    payer = Payer(
        store=store,
        reporter=reporter,
        budgets=budgets.applying,
        labels=Labels(agent=settings.name, user=session.user, session=session.id, tags=scope.tags),
        counters=parent.payer.counters if parent and parent.payer.store is store else start.counters,
        clock=settings.clock,
        on_usage=on_usage,
        parent=parent.payer if parent else None,
    )
    await load_corrections(
        store, [(provider.account, provider.model) for provider in agent.providers], settings.clock.now()
    )

    levels = PolicyLevels(
        store=own_store, agent=agent.policy, request=CachePolicy.of(start.cache), user=session.user, session=session.id
    )
    above = parent.conversation if parent else None
    policy = above.policy.for_child(agent.policy) if above and levels.request == _NO_POLICY else await levels.resolve()
    learning = StoredLearning(agent.learned, store=own_store, name=settings.name, policy=policy)
    await learning.load()
    conversation = Conversation(
        session=session,
        journal=journal,
        settings=settings,
        toolbox=toolbox,
        models=ModelList(agent.providers),
        payer=payer,
        reporter=reporter,
        own_store=own_store,
        policy=policy,
        policy_levels=above.policy_levels if above else levels,
        learning=learning,
        cache_namespaces=[*filter(None, [settings.cache_namespace]), *(above.cache_namespaces if above else ())],
        dispatcher=start.dispatcher,
        earlier_failures=start.earlier_failures,
    )
    return Run(
        id=run_id,
        session=session,
        deps=start.deps,
        settings=settings,
        conversation=conversation,
        payer=payer,
        reporter=reporter,
        budgets=budgets,
        answer_tool=agent.answer,
        parent=parent,
    )
