"""A run from its arguments to its result: everything around the agent's loop."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import Any

from symloop import events
from symloop.budget import Exhausted
from symloop.conversation import find_session, keep_alive_until_next_run, keep_loaded, live, open_sessions, writing
from symloop.errors import ConfigError, ErrorCause, PlacementError, ProviderError, SessionError, SymloopError
from symloop.metering import UsageObserver
from symloop.money import NOTHING
from symloop.reporting import StreamReader
from symloop.results import Outcome, Result
from symloop.runtime import resume
from symloop.runtime.assembly import new_run
from symloop.runtime.compiled import CompiledAgent
from symloop.runtime.copies import only_copy
from symloop.runtime.endings import HandedOff
from symloop.runtime.finishing import finish_in_background
from symloop.runtime.handoffs import Loop, Team
from symloop.runtime.run import Run
from symloop.runtime.run_record import run_record, unless_added_already
from symloop.runtime.start import Start
from symloop.runtime.step import Suspended, add_steering
from symloop.runtime.subagents import check_nesting, current_caller, inherit_arguments, own_store_for
from symloop.runtime.tool_calls import answer_unstarted_calls
from symloop.session import Unsent, Withdrawn
from symloop.store import open_store


async def execute(
    agent: CompiledAgent, start: Start, *, loop: Loop, on_usage: UsageObserver, reader: StreamReader | None = None
) -> Result[Any]:
    """Carry out one run: take its session, let `loop` work on it, and give the session back."""
    settings, prompt, caller = agent.settings, start.read_prompt(), current_caller()
    start, parent = inherit_arguments(start, caller), caller.run if caller else None
    own_store = own_store_for(agent, parent)
    store = own_store or (parent.payer.store if parent else open_store("memory"))
    # Nobody could find a sub-agent's unnamed session again, to go on with it or to delete it, so it is not stored.
    is_findable = bool(start.session or not parent)
    session, may_create = find_session(start.session, start.user, own_store if is_findable else None)
    if caller:
        check_nesting(caller, session, settings.name)
    state = live(session)
    state.end_abandoned_stream(reader.task if reader else asyncio.current_task())
    toolbox = await agent.toolbox(store)
    await state.stop_keeping_alive()
    run = None
    try:
        async with AsyncExitStack() as in_use:
            in_use.callback(keep_loaded, session, store)
            journal = await in_use.enter_async_context(
                writing(
                    session,
                    store,
                    agent=settings.name,
                    create=may_create and (prompt is None or bool(prompt.blocks)),
                    wait_s=settings.session_wait_s,
                )
            )
            if start.on_save and not session.stored:
                in_use.enter_context(only_copy(session, agent=settings.name))
            journal.is_provisional = not start.keep_unsent
            await state.stop_keeping_alive()  # The run that we waited for may have started it again.
            await open_sessions.continue_in(session, store)
            prompt = unless_added_already(prompt or await start.prompt_for(session), session, start)
            team = Team(agent, loop, earlier=session.run)
            began, given_budgets = run_record(
                start, session, is_resumed=not prompt.blocks, agents=team.names, caller=caller
            )
            run = await new_run(
                agent,
                start,
                began=began,
                given_budgets=given_budgets,
                journal=journal,
                toolbox=toolbox,
                store=store,
                own_store=own_store,
                parent=parent,
                on_usage=on_usage,
                reader=reader,
            )
            await team.take_over(run, began.agents)
            if start.on_save:
                in_use.push_async_callback(_save_for_caller, run)
            is_kept_open = settings.keep_open and is_findable
            try:
                with state.running(reader, is_kept_open=is_kept_open):
                    run.reporter.emit(
                        events.RunStarted,
                        agent=run.settings.name,
                        session_id=session.id,
                        parent_run_id=parent.id if parent else None,
                        parent_call_id=caller.call_id if caller else None,
                    )
                    resume.open_run(run, start, prompt=prompt, began=began)
                    outcome = await _drive(run, team, start)
            except BaseException as error:
                # The caller goes now. The session stays in use until what must not be cut short is done.
                if run.tool_activity.finishing or (start.on_save and isinstance(error, asyncio.CancelledError)):
                    finish_in_background(run, in_use.pop_all())
                raise
            was_refused = outcome is Outcome.BUDGET_EXHAUSTED and journal.take_back_if_provisional()
            journal.is_provisional = False
            await run.conversation.learning.save()
            if is_kept_open and not was_refused:
                await open_sessions.add(session, store, settings.clock)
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
            run.has_ended = not run.tool_activity.finishing  # Until then, their sub-agents are charged to this run.
            run.reporter.close_stream()


async def _save_for_caller(run: Run) -> None:
    if not run.conversation.journal.take_back_if_provisional():
        await asyncio.shield(run.hand_to_caller())


async def _drive(run: Run, team: Team, start: Start) -> Outcome:
    """Run the loop, and leave the history valid however that ends."""
    session, inbox = run.session, live(run.session).inbox
    try:
        if start.before_loop:
            await start.before_loop(run)
        while True:
            with suppress(HandedOff):
                outcome = await team.loop(run)
                if outcome is not Outcome.DONE or inbox.close_if_empty():
                    return outcome
                run.output = None  # Someone has said more since that answer was asked for.
                add_steering(run)
            assert session.run is not None
            await team.take_over(run, session.run.agents)
    except Exhausted as exhausted:
        run.payer.refusal = exhausted
        if session.messages[-1] is run.prompt and not run.steps:
            session.append(Unsent())
        return Outcome.BUDGET_EXHAUSTED
    except Suspended:
        return Outcome.MAX_STEPS
    except (ConfigError, PlacementError, ProviderError) as error:
        is_passing = isinstance(error, ProviderError) and not (error.blames_request or error.cause is ErrorCause.SAFETY)
        if session.messages[-1] is run.prompt and not run.steps and not is_passing:
            session.append(Withdrawn())
        raise
    except (asyncio.CancelledError, SessionError):
        answer_unstarted_calls(run)
        raise
    finally:
        add_steering(run, is_last=True)  # What came too late for this run waits in the session for the next.
