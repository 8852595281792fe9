"""A run from its arguments to its result: everything around the agent's loop."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from symloop import events
from symloop.budget import Budget, Exhausted, Scope
from symloop.cache import CachePolicy, Policy, resolve_policy
from symloop.config.inputs import Parts, UserPrompt, read_parts
from symloop.config.settings import Budgets, CacheChoice, budgets_in
from symloop.errors import ConfigError, PlacementError, ProviderError, SessionError, SymloopError
from symloop.money import NOTHING
from symloop.preferences import Preferences
from symloop.results import Outcome, Result
from symloop.runtime import learning, openings
from symloop.runtime.admission import admit_budgets, delegated
from symloop.runtime.compiled import CompiledAgent, Observer, Toolbox
from symloop.runtime.holds import load_corrections
from symloop.runtime.journal import Journal, working, writing
from symloop.runtime.keep_alive import KeepAlive
from symloop.runtime.run import CALLER, Caller, Run
from symloop.runtime.sessions import find_session
from symloop.runtime.streaming import Consumer
from symloop.runtime.tool_calls import answer_unstarted_calls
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

    @classmethod
    def of(
        cls,
        prompt: UserPrompt | None,
        session: Session | str | None,
        options: Mapping[str, Any],
        approvals: openings.Decisions | None = None,
    ) -> Start:
        if unknown := options.keys() - {"user", "deps", "cache", "budget"}:
            raise ConfigError(
                f"A run takes session, user, deps, cache and budget, and not {min(unknown)}. "
                "To change a setting for one run, use agent.replace(...)."
            )
        return cls(prompt, session, approvals=approvals, **options)


async def execute(
    compiled: CompiledAgent, loop: Loop, observer: Observer, start: Start, consumer: Consumer | None = None
) -> Result:
    prompt = _read_prompt(start)
    caller, start = _called_from(start)
    parent = caller.run if caller else None
    own_store = _store_for(compiled, parent)
    store = own_store or (parent.store if parent else open_store("memory"))
    # Nobody could find a sub-agent's unnamed session again, to go on with it or to delete it.
    session, may_create = find_session(start.session, start.user, own_store if start.session or not parent else None)
    _check_nesting(session, caller, compiled)
    _end_unread_stream(session, consumer)
    toolbox = await compiled.toolbox(store)
    await _stop_keeping_alive(session)
    settings, run = compiled.settings, None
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
            run, began = await _new_run(compiled, toolbox, journal, store, own_store, start, prompt, observer, parent)
            run.consumer = journal.working.consumer = consumer
            called_by = (caller.run.id, caller.call_id) if caller else (None, None)
            run.emit(events.RunStarted, settings.name, session.id, *called_by)
            outcome = await _drive(run, loop, prompt, began, start)
            await learning.save(run)
            if journal.working.holders:
                journal.working.keep_alive = KeepAlive(run, "user")
        result = run.result(outcome)
        run.emit(events.RunFinished, result)
        return result
    except BaseException as error:
        if isinstance(error, SymloopError):
            spent, uncertain = (run.spent, run.uncertain) if run else (NOTHING, NOTHING)
            error.session, error.cost, error.uncertain_cost = session, spent.usd, uncertain.usd
        if run:
            run.emit(events.RunFailed, error)
        raise
    finally:
        if run:
            run.loop = run.consumer = None


@asynccontextmanager
async def held_open(session: Session, compiled: CompiledAgent) -> AsyncIterator[Session]:
    """While anyone holds a session open, its cache may be kept alive between runs."""
    state = working(session)
    if compiled.store and session.stored and state.uid is None:
        with suppress(SessionError):  # It is new, or busy. Its next run will load it.
            async with writing(session, compiled.store, agent=compiled.settings.name, create=False, wait_s=0):
                pass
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
    except (asyncio.CancelledError, SessionError):
        answer_unstarted_calls(run)
        raise


async def _new_run(
    compiled: CompiledAgent,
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
    scope_id = delegated(parent.lineage()[-1].scope.session) if parent else journal.working.uid or session.id
    scope = Scope(began.id, scope_id, session.user, store.durable)
    requested = CachePolicy.of(start.cache)
    run = Run(
        id=began.id,
        compiled=compiled,
        settings=compiled.settings,
        toolbox=toolbox,
        session=session,
        journal=journal,
        store=store,
        has_own_store=own_store is not None,
        scope=scope,
        budgets=[*(parent.budgets if parent else ()), *((budget, scope) for budget in (*compiled.budgets, *given))],
        requested_policy=requested,
        policy=await _policy(compiled, requested, session, own_store, parent),
        providers=list(compiled.providers),
        deps=start.deps,
        parent=parent,
        subscribers=list(compiled.settings.subscribers),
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


def _store_for(compiled: CompiledAgent, parent: Run | None) -> Store | None:
    if parent is None or compiled.store is None:
        return parent.store if parent and parent.has_own_store else compiled.store
    if parent.budgets and compiled.store is not parent.store:
        raise ConfigError(
            f"Sub-agent {compiled.settings.name} has another store than its parent, so one hold cannot cover both "
            "agents' budgets. Give both the same store, or leave the sub-agent's unset."
        )
    return compiled.store


def _called_from(start: Start) -> tuple[Caller | None, Start]:
    """The tool call that this run is part of, and its arguments with what they inherit from there."""
    caller = CALLER.get()
    if caller is None or caller.run.loop is None:
        return None, start
    if caller.is_over:  # Its run still pays, but this may be work for another user.
        return caller, start
    parent = caller.run
    user = parent.session.user if start.user is None and not isinstance(start.session, Session) else start.user
    return caller, replace(start, user=user, deps=parent.deps if start.deps is None else start.deps)


def _end_unread_stream(session: Session, consumer: Consumer | None) -> None:
    """A stream that this same task has stopped reading would keep the session for ever."""
    earlier = working(session).consumer
    if earlier and earlier.task is (consumer.task if consumer else asyncio.current_task()):
        earlier.release(has_left=True)


def _check_nesting(session: Session, caller: Caller | None, compiled: CompiledAgent) -> None:
    for depth, ancestor in enumerate(caller.run.lineage() if caller else (), 1):
        if ancestor.session is session and not (caller and caller.is_over):
            raise SessionError(f"Session {session.id!r} is in use by the run that called this tool. Use another.")
        if depth > ancestor.settings.max_depth:
            raise ConfigError(
                f"{compiled.settings.name} is nested deeper than max_depth={ancestor.settings.max_depth}."
            )


async def _policy(
    compiled: CompiledAgent, requested: CachePolicy, session: Session, store: Store | None, parent: Run | None
) -> Policy:
    if parent and requested == _UNSET:
        return parent.policy.for_child(compiled.policy)
    if store:
        return await Preferences(store).resolve(
            agent=compiled.policy, request=requested, user=session.user, session=session.id
        )
    return resolve_policy(request=requested, agent=compiled.policy)


async def _stop_keeping_alive(session: Session, *, at_once: bool = False) -> None:
    state = working(session)
    if keep_alive := state.keep_alive:
        state.keep_alive = None
        await keep_alive.stop(at_once=at_once)
