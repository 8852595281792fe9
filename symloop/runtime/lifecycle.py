"""A run from its arguments to its result: everything around the agent's loop."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from symloop import events
from symloop.budget import Budget, Exhausted, Scope
from symloop.cache import CachePolicy, Policy, resolve_policy
from symloop.errors import ConfigError, PlacementError, ProviderError, SessionError, SymloopError
from symloop.money import NOTHING
from symloop.results import Outcome, Result
from symloop.runtime import learning, openings
from symloop.runtime.admission import admit_budgets
from symloop.runtime.holds import load_corrections
from symloop.runtime.inputs import Parts, UserPrompt, read_parts
from symloop.runtime.journal import Journal, working, writing
from symloop.runtime.keep_alive import KeepAlive
from symloop.runtime.preferences import Preferences
from symloop.runtime.run import CALLER, Consumer, Run
from symloop.runtime.sessions import find_session
from symloop.runtime.settings import Budgets, CacheChoice, budgets_in
from symloop.runtime.setup import Observer, Setup, Toolbox
from symloop.session import RunBegan, Session, Withdrawn
from symloop.store import Store, open_store

Loop = Callable[[Run], Awaitable[Outcome]]

_UNSET = CachePolicy()


@dataclass(frozen=True, slots=True)
class Start:
    """The arguments of `run` or `resume`."""

    prompt: UserPrompt | None
    session: Session | str | None = None
    user: str | None = None
    deps: Any = None
    cache: CacheChoice = None
    budget: Budgets = None
    approvals: openings.Decisions | None = None
    run_id: str | None = None
    """Made by a caller that may ask twice. If that run has begun, it goes on as if it had never been interrupted."""


async def execute(
    setup: Setup, loop: Loop, observer: Observer, start: Start, consumer: Consumer | None = None
) -> Result:
    prompt = _read_prompt(start)
    caller = CALLER.get()
    parent = caller and caller.run
    own_store = _store_for(setup, parent)
    store = own_store or (parent.store if parent else open_store("memory"))
    user = (
        parent.session.user if parent and start.user is None and not isinstance(start.session, Session) else start.user
    )
    session, may_create = find_session(start.session, user, own_store)
    _check_nesting(session, parent, setup)
    toolbox = await setup.toolbox(store)
    await _stop_keeping_alive(session)
    settings, run = setup.settings, None
    try:
        create = may_create and bool(prompt.blocks)
        async with writing(
            session, store, agent=settings.name, create=create, wait_s=settings.session_wait_s
        ) as journal:
            await _stop_keeping_alive(session)  # The run that we waited for may have started one.
            if start.run_id and session.run and session.run.id == start.run_id:
                prompt = Parts([], [], [])
            elif start.run_id and not prompt.blocks:
                raise SessionError(f"Session {session.id!r} has gone on with another run, so this one cannot.")
            run, began = await _new_run(setup, toolbox, journal, store, own_store, start, prompt, observer, parent)
            run.consumer = consumer
            called_by = (caller.run.id, caller.call_id) if caller else (None, None)
            run.emit(events.RunStarted(run.id, settings.name, session.id, *called_by))
            outcome = await _drive(run, loop, prompt, began, start)
            await learning.save(run)
            if journal.working.holders:
                journal.working.keep_alive = KeepAlive(run, "user")
        result = run.result(outcome)
        run.emit(events.RunFinished(run.id, result))
        return result
    except BaseException as error:
        if isinstance(error, SymloopError):
            spent, uncertain = (run.spent, run.uncertain) if run else (NOTHING, NOTHING)
            error.session, error.cost, error.uncertain_cost = session, spent.usd, uncertain.usd
        if run:
            run.emit(events.RunFailed(run.id, error))
        raise
    finally:
        if run:
            run.loop = run.consumer = None


@asynccontextmanager
async def held_open(session: Session) -> AsyncIterator[Session]:
    """While anyone holds a session open, its cache may be kept alive between runs."""
    state = working(session)
    state.holders += 1
    is_cancelled = True
    try:
        yield session
        is_cancelled = False
    finally:
        state.holders -= 1
        if not state.holders:
            await _stop_keeping_alive(session, at_once=is_cancelled)


async def _drive(run: Run, loop: Loop, prompt: Parts, began: RunBegan, start: Start) -> Outcome:
    session, asked = run.session, None
    openings.add_results(run, prompt.results)
    if prompt.blocks:
        asked = openings.add_prompt(run, prompt)
    else:
        openings.pick_up(run, start.approvals, is_retry=start.run_id is not None)
    if began != session.run:
        session.append(began)
    try:
        return await loop(run)
    except Exhausted:
        return Outcome.BUDGET_EXHAUSTED
    except (ConfigError, PlacementError, ProviderError) as error:
        can_be_resumed = isinstance(error, ProviderError) and not error.blames_request
        if session.messages[-1] is asked and not run.steps and not can_be_resumed:
            session.append(Withdrawn())
        raise


async def _new_run(
    setup: Setup,
    toolbox: Toolbox,
    journal: Journal,
    store: Store,
    own_store: Store | None,
    start: Start,
    prompt: Parts,
    observer: Observer,
    parent: Run | None,
) -> tuple[Run, RunBegan]:
    session = journal.session
    resumed = None if prompt.blocks else session.run
    given = budgets_in(start.budget)
    if resumed and start.budget is None:  # Forgetting the argument must not lift the cap.
        given = [Budget.from_json(budget) for budget in resumed.budgets]
    began = RunBegan(
        resumed.id if resumed else start.run_id or os.urandom(12).hex(), tuple(budget.to_json() for budget in given)
    )
    session_uid = journal.working.uid or session.id
    scope = Scope(began.id, parent.scope.session if parent else session_uid, session.user, store.durable)
    requested = CachePolicy.of(start.cache)
    run = Run(
        id=began.id,
        setup=setup,
        settings=setup.settings,
        toolbox=toolbox,
        session=session,
        journal=journal,
        store=store,
        has_own_store=own_store is not None,
        scope=scope,
        budgets=[*(parent.budgets if parent else ()), *((budget, scope) for budget in (*setup.budgets, *given))],
        requested_policy=requested,
        policy=await _policy(setup, requested, session, own_store, parent),
        providers=list(setup.providers),
        deps=parent.deps if parent and start.deps is None else start.deps,
        parent=parent,
        subscribers=list(setup.settings.subscribers),
        observer=observer,
        meters=parent.meters if parent and parent.store is store else (),
    )
    if parent:
        run.subscribers += [subscriber for subscriber in parent.subscribers if subscriber not in run.subscribers]
    admit_budgets(run, given)
    await learning.load(run)
    await load_corrections(run)
    return run, began


def _read_prompt(start: Start) -> Parts:
    if start.prompt is None:
        if start.session is None:
            raise ConfigError("Give a prompt, or a session to resume.")
        return Parts([], [], [])
    prompt = read_parts(start.prompt, "prompt")
    if not prompt.blocks and not prompt.results:
        raise ConfigError("The prompt is empty. To go on without one, use resume(session).")
    if start.approvals:
        raise ConfigError("A new prompt declines the calls that wait. Pass approvals to resume(), without a prompt.")
    return prompt


def _store_for(setup: Setup, parent: Run | None) -> Store | None:
    if parent is None or setup.store is None:
        return parent.store if parent and parent.has_own_store else setup.store
    if parent.budgets and setup.store is not parent.store:
        raise ConfigError(
            f"Sub-agent {setup.settings.name} has another store than its parent, so one hold cannot cover both "
            "agents' budgets. Give both the same store, or leave the sub-agent's unset."
        )
    return setup.store


def _check_nesting(session: Session, parent: Run | None, setup: Setup) -> None:
    for depth, ancestor in enumerate(parent.lineage() if parent else (), 1):
        if ancestor.session is session:
            raise SessionError(f"Session {session.id!r} is in use by the run that called this tool. Use another.")
        if depth > ancestor.settings.max_depth:
            raise ConfigError(f"{setup.settings.name} is nested deeper than max_depth={ancestor.settings.max_depth}.")


async def _policy(
    setup: Setup, requested: CachePolicy, session: Session, store: Store | None, parent: Run | None
) -> Policy:
    if parent and requested == _UNSET:
        return parent.policy.for_child(setup.policy)
    if store:
        return await Preferences(store).resolve(
            agent=setup.policy, request=requested, user=session.user, session=session.id
        )
    return resolve_policy(request=requested, agent=setup.policy)


async def _stop_keeping_alive(session: Session, *, at_once: bool = False) -> None:
    state = working(session)
    if keep_alive := state.keep_alive:
        state.keep_alive = None
        await keep_alive.stop(at_once=at_once)
