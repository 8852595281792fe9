"""A run from its arguments to its result: everything around the agent's loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from symloop import events
from symloop.budget import Exhausted
from symloop.config import Parts
from symloop.conversation import find_session, keep_alive_until_next_run, live, writing
from symloop.errors import ConfigError, ErrorCause, PlacementError, ProviderError, SessionError, SymloopError
from symloop.metering import UsageObserver
from symloop.money import NOTHING
from symloop.reporting import StreamReader
from symloop.results import Outcome, Result
from symloop.runtime import resume
from symloop.runtime.assembly import new_run, run_record
from symloop.runtime.compiled import CompiledAgent
from symloop.runtime.run import Run
from symloop.runtime.start import Start
from symloop.runtime.step import Suspended
from symloop.runtime.subagents import check_nesting, current_caller, inherit_arguments, own_store_for
from symloop.runtime.tool_calls import answer_unstarted_calls
from symloop.session import RunBegan, Session, Withdrawn
from symloop.store import open_store

Loop = Callable[[Run], Awaitable[Outcome]]


async def execute(
    agent: CompiledAgent, start: Start, *, loop: Loop, on_usage: UsageObserver, reader: StreamReader | None = None
) -> Result[Any]:
    """Carry out one run: take its session, let `loop` work on it, and give the session back."""
    settings, prompt, caller = agent.settings, start.read_prompt(), current_caller()
    start, parent = inherit_arguments(start, caller), caller.run if caller else None
    own_store = own_store_for(agent, parent)
    store = own_store or (parent.payer.store if parent else open_store("memory"))
    # Nobody could find a sub-agent's unnamed session again, to go on with it or to delete it, so it is not stored.
    session, may_create = find_session(start.session, start.user, own_store if start.session or not parent else None)
    if caller:
        check_nesting(caller, session, settings.name)
    state = live(session)
    state.end_abandoned_stream(reader.task if reader else asyncio.current_task())
    toolbox = await agent.toolbox(store)
    await state.stop_keeping_alive()
    run = None
    try:
        async with writing(
            session,
            store,
            agent=settings.name,
            create=may_create and bool(prompt.blocks),
            wait_s=settings.session_wait_s,
        ) as journal:
            await state.stop_keeping_alive()  # The run that we waited for may have started it again.
            prompt = _unless_added_already(prompt, session, start.run_id)
            began, given_budgets = run_record(start, resumed=None if prompt.blocks else session.run)
            run = await new_run(
                agent,
                start,
                run_id=began.id,
                given_budgets=given_budgets,
                journal=journal,
                toolbox=toolbox,
                store=store,
                own_store=own_store,
                parent=parent,
                on_usage=on_usage,
                reader=reader,
            )
            run.reporter.emit(
                events.RunStarted,
                agent=settings.name,
                session_id=session.id,
                parent_run_id=parent.id if parent else None,
                parent_call_id=caller.call_id if caller else None,
            )
            with state.streaming_to(reader):
                outcome = await _drive(run, loop, start=start, prompt=prompt, began=began)
            await run.conversation.learning.save()
            keep_alive_until_next_run(run.conversation, store)
        result = run.result(outcome)
        run.reporter.emit(events.RunFinished, result)
        return result
    except BaseException as error:
        if isinstance(error, SymloopError):
            spent, uncertain = (run.payer.spent, run.payer.uncertain) if run else (NOTHING, NOTHING)
            error.session, error.cost, error.uncertain_cost = session, spent.usd, uncertain.usd
        if run:
            run.reporter.emit(events.RunFailed, error)
        raise
    finally:
        if run:
            run.has_ended = True
            run.reporter.close_stream()


def _unless_added_already(prompt: Parts, session: Session, run_id: str | None) -> Parts:
    """A caller that names its run may be asking for the second time, and then only resumes it."""
    if run_id and session.run and session.run.id == run_id:
        return Parts.empty()
    if run_id and not prompt.blocks:
        raise SessionError(f"Session {session.id!r} has gone on with another run, so this one cannot.")
    return prompt


async def _drive(run: Run, loop: Loop, *, start: Start, prompt: Parts, began: RunBegan) -> Outcome:
    """Add what the caller brought to the session, run the loop, and leave the history valid however that ends."""
    session, asked = run.session, None
    resume.add_results(run, prompt.results)
    if prompt.blocks:
        asked = resume.add_prompt(run, prompt)
    else:
        resume.pick_up(run, start.approvals, is_retry=start.run_id is not None)
    if began != session.run:
        session.append(began)
    try:
        return await loop(run)
    except Exhausted:
        return Outcome.BUDGET_EXHAUSTED
    except Suspended:
        return Outcome.MAX_STEPS
    except (ConfigError, PlacementError, ProviderError) as error:
        can_be_resumed = isinstance(error, ProviderError) and not (
            error.blames_request or error.cause is ErrorCause.SAFETY
        )
        if session.messages[-1] is asked and not run.steps and not can_be_resumed:
            session.append(Withdrawn())
        raise
    except (asyncio.CancelledError, SessionError):
        answer_unstarted_calls(run)
        raise
