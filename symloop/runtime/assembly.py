"""Putting a run together from its agent, its arguments, its session and its parent."""

from __future__ import annotations

from types import MappingProxyType

from symloop.budget import Budget, Scope
from symloop.cache import CachePolicy, Policy
from symloop.conversation import Conversation, Journal, ModelList, Toolbox
from symloop.metering import Labels, Payer, StoredLearning, UsageObserver
from symloop.preferences import PolicyLevels
from symloop.reporting import Reporter, StreamReader
from symloop.runtime.budgets import RunBudgets
from symloop.runtime.compiled import CompiledAgent
from symloop.runtime.run import Run
from symloop.runtime.run_record import remainders
from symloop.runtime.start import Start
from symloop.session import RunBegan
from symloop.store import Store
from symloop.tools import Context

_NO_POLICY = CachePolicy()


async def new_run(
    agent: CompiledAgent,
    start: Start,
    *,
    began: RunBegan,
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
    settings, session, run_id = agent.settings, journal.session, began.id
    if session.is_from_json and not store.durable:
        given_budgets = given_budgets + remainders([*agent.budgets, *given_budgets], session, run_id)
    scope = Scope(
        run=run_id,
        session=parent.budgets.delegated_session if parent else journal.uid,
        user=session.user,
        durable=store.durable,
        agent=settings.name if own_store else None,
        tags=MappingProxyType(dict(began.tags)),
    )
    # A budget belongs to an agent's name only in a database that the agent has set, and not in one that it borrows.
    declared, given = (agent.budgets, given_budgets) if agent.store else ([], [*agent.budgets, *given_budgets])
    budgets = RunBudgets(scope, declared=declared, given=given, parent=parent.budgets if parent else None)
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

    levels = PolicyLevels(
        store=own_store, agent=agent.policy, request=CachePolicy.of(start.cache), user=session.user, session=session.id
    )
    above = parent.conversation if parent else None
    policy = above.policy.for_child(agent.policy) if above and levels.request == _NO_POLICY else await levels.resolve()
    context = Context(start.deps, session.user, session.id, tags=scope.tags)
    conversation = Conversation(
        session=session,
        journal=journal,
        settings=settings,
        toolbox=await agent.instructions.toolbox_for(context, toolbox),
        models=ModelList(agent.providers),
        payer=payer,
        reporter=reporter,
        own_store=own_store,
        policy=policy,
        policy_levels=above.policy_levels if above else levels,
        learning=await learning_for(agent, own_store, policy),
        cache_namespaces=[*filter(None, [settings.cache_namespace]), *(above.cache_namespaces if above else ())],
        trim=agent.trim,
        dispatcher=start.dispatcher,
        earlier_failures=start.earlier_failures,
    )
    return Run(
        id=run_id,
        session=session,
        deps=start.deps,
        agent=agent,
        agents=(settings.name,),
        conversation=conversation,
        payer=payer,
        reporter=reporter,
        budgets=budgets,
        scope=scope,
        on_save=start.on_save,
        parent=parent,
    )


async def learning_for(agent: CompiledAgent, own_store: Store | None, policy: Policy) -> StoredLearning:
    """What the policy's strategy has learned of this agent, here and in other processes."""
    learning = StoredLearning(agent.learned, store=own_store, name=agent.settings.name, policy=policy)
    await learning.load()
    return learning
