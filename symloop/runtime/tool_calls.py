"""Running a turn's tool calls. Each result is saved as it arrives."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from symloop import events
from symloop.conversation import keep_alive_during_tools
from symloop.errors import ErrorCause, ProviderError, ToolError
from symloop.messages import ToolCall, ToolResult
from symloop.results import Outcome
from symloop.runtime.endings import Finish, HandedOff, Handoff, UnknownHandoff, finished_output, record_ending
from symloop.runtime.recall import CONVERSATION
from symloop.runtime.run import Run
from symloop.runtime.subagents import CALLER, Caller
from symloop.runtime.threads import carry_into_threads
from symloop.session import Paused
from symloop.tools import ClientTool, to_result

RunTool = Callable[[Run, ToolCall], Awaitable[object]]


async def answer_open_calls(run: Run, run_tool: RunTool) -> Outcome | None:
    """Give each open call a result, or return the outcome that says who must."""
    session, tools = run.session, run.conversation.tools
    if not (calls := session.open_calls):
        return _ending(run)
    if not session.approvals and not run.tool_activity.is_approved:
        waiting = tuple(call.id for call in calls if call.name in tools and tools[call.name].needs_approval(call))
        if waiting:  # The whole turn waits: its calls may depend on each other.
            session.append(Paused(waiting))
    if session.approvals:
        return Outcome.AWAITING_APPROVAL
    was_approved, run.tool_activity.is_approved = run.tool_activity.is_approved, False
    await run.reporter.wait_for_readers()
    await run.save()  # Saved first, a yes cannot be used again after a crash.
    if was_approved:
        await run.hand_to_caller()
    max_chars = _max_chars_for_each(run, len(calls))
    for batch in _batches(run, calls):
        if run.conversation.safety_stop:
            break
        tasks = {asyncio.create_task(_answer(run, call, run_tool, max_chars)): call for call in batch}
        await _finish_all(run, tasks, was_approved=was_approved)
    if safety_stop := run.conversation.safety_stop:
        session.extend([ToolResult.error(call, "Not run: the provider stopped it.") for call in session.open_calls])
        raise safety_stop
    if session.open_calls:
        return Outcome.AWAITING_TOOLS
    if outcome := _ending(run):
        return outcome
    return Outcome.TOOL_FAILED if _keeps_failing(run, calls) else None


def answer_unstarted_calls(run: Run) -> None:
    """After an interruption: these calls are known not to have run, which a resumed run could not tell."""
    for call in () if run.session.approvals else run.session.open_calls:
        if call.id not in run.tool_activity.running and not can_stay_open(run, call):
            run.session.append(ToolResult.error(call, "Not run: the run was interrupted before this call started."))


def can_stay_open(run: Run, call: ToolCall) -> bool:
    """Whether an interrupted call needs no error result, because it is safe to run again or the caller runs it."""
    tool = run.conversation.tools.get(call.name)
    return bool(tool and (tool.idempotent or isinstance(tool, ClientTool)))


async def invoke(run: Run, call: ToolCall) -> object:
    """Run the tool that a call names."""
    tools = run.conversation.tools
    if call.name not in tools:
        raise ToolError(f"There is no tool named {call.name!r}. The tools are: {', '.join(tools) or 'none'}.")
    return await tools[call.name].run(call, run.context(call.id))


def _ending(run: Run) -> Outcome | None:
    """Follow a `Finish` or a `Handoff` that a tool has returned."""
    session = run.session
    if session.finished:
        run.output = finished_output(run, session.finished)
        return Outcome.DONE
    if session.run and session.run.agents != run.agents:
        raise HandedOff
    return None


def _keeps_failing(run: Run, calls: Sequence[ToolCall]) -> bool:
    """Count this turn's failures. A turn in which another tool works, as between two runs of tests, starts anew."""
    is_error = {result.call_id: result.is_error for result in run.session.unanswered_results}
    failed, worked = set[str](), set[str]()
    for call in calls:  # Invented names count as one tool.
        (failed if is_error[call.id] else worked).add(call.name if call.name in run.conversation.tools else "")
    before = run.tool_activity.failures_in_a_row
    counts = ({} if worked else before) | {name: before.get(name, 0) + 1 for name in failed - worked}
    run.tool_activity.failures_in_a_row = counts
    return max(counts.values(), default=0) >= run.settings.max_tool_failures


def _max_chars_for_each(run: Run, calls: int) -> int:
    """A turn's results fill about half the window at most, unless their text is dense."""
    limit, window = run.settings.max_tool_output_chars, run.conversation.model.rules.context_window
    return limit if window is None else min(limit, 2 * window // calls)


def _batches(run: Run, calls: Sequence[ToolCall]) -> list[list[ToolCall]]:
    """The calls that we run, in groups whose members run at once. A sequential tool is a group of its own."""
    batches: list[list[ToolCall]] = [[]]
    for call in calls:
        tool = run.conversation.tools.get(call.name)
        if isinstance(tool, ClientTool):
            continue
        if tool and tool.sequential:
            batches += ([call], [])
        else:
            batches[-1].append(call)
    return [batch for batch in batches if batch]


async def _finish_all(run: Run, tasks: dict[asyncio.Task[None], ToolCall], *, was_approved: bool) -> None:
    """Run all to their end, keeping the cache alive. If one fails or we are cancelled, stop all that may stop."""
    keep_alive = None
    try:
        await asyncio.sleep(0)  # Tools that wait for nothing are done after this.
        for task in tasks:
            if not task.done():
                keep_alive = keep_alive or keep_alive_during_tools(run.conversation)
                await asyncio.wait([task])  # Awaiting the task itself would pass a cancellation on to it.
            task.result()
    except BaseException:
        activity = run.tool_activity
        activity.finishing = [
            task for task, call in tasks.items() if not task.done() and _must_finish(run, call, was_approved)
        ]
        try:
            await _cancel([task for task in tasks if task not in activity.finishing])
        finally:
            if keep_alive:
                await keep_alive.stop(at_once=True)
        raise
    if keep_alive:
        await keep_alive.stop()


def _must_finish(run: Run, call: ToolCall, was_approved: bool) -> bool:
    """Whether the call has begun a side effect that a cancellation must not cut in half."""
    tool = run.conversation.tools.get(call.name)
    has_begun = call.id in run.tool_activity.running or call not in run.session.open_calls
    return bool(tool and has_begun and (tool.finish_on_cancel or (was_approved and tool.needs_approval(call))))


async def _answer(run: Run, call: ToolCall, run_tool: RunTool, max_chars: int) -> None:
    run.tool_activity.running.add(call.id)
    clock = run.settings.clock
    run.reporter.emit(events.ToolStarted, call)
    started_at, exception = clock.now(), None
    try:
        value = await _within_time(run, call, run_tool)
        result = to_result(
            call.id, record_ending(run, value) if isinstance(value, Finish | Handoff) else value, max_chars
        )
    except UnknownHandoff:
        raise
    except ToolError as error:
        result = to_result(call.id, str(error), max_chars, is_error=True)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from error
        # Only the type: the text may hold secrets.
        result = to_result(call.id, f"The tool failed with {type(error).__name__}.", max_chars, is_error=True)
        exception = error
        for affected in run.lineage():
            affected.tool_activity.errors.append(error)
        if isinstance(error, ProviderError) and error.cause is ErrorCause.SAFETY:  # A sub-agent was stopped.
            run.conversation.safety_stop = error
    run.session.append(result)
    run.tool_activity.running.remove(call.id)
    tool = run.conversation.tools.get(call.name)
    is_watched = run.reporter.reader or run.settings.subscribers
    if run.session.open_calls or is_watched or (tool and (tool.approval or tool.finish_on_cancel)):
        await run.save()
    else:
        run.conversation.journal.save_soon()  # The next call's reservation is about to be written.
    run.reporter.emit(events.ToolFinished, call, result, exception, clock.now() - started_at)


async def _within_time(run: Run, call: ToolCall, run_tool: RunTool) -> object:
    tool = run.conversation.tools.get(call.name)
    seconds = (tool and tool.timeout_s) or run.settings.tool_timeout_s
    deadline = asyncio.timeout(None)

    async def expire() -> None:
        with suppress(RuntimeError):  # The tool finished in this same instant.
            deadline.reschedule(0)

    timer = run.settings.clock.call_later(seconds, expire)
    try:
        async with deadline:
            return await _as_caller(run, call, run_tool)
    except TimeoutError:
        if not deadline.expired():
            raise
        raise ToolError(f"Timed out after {seconds:g} s. Its outcome is unknown: it may have taken effect.") from None
    finally:
        timer.cancel()


async def _as_caller(run: Run, call: ToolCall, run_tool: RunTool) -> object:
    carry_into_threads(CALLER)
    CONVERSATION.set(run.conversation)
    CALLER.set(caller := Caller(run, call.id))
    try:
        return await run_tool(run, call)
    except asyncio.CancelledError:
        caller.is_abandoned = True
        await _cancel(list(caller.blocking))
        raise
    finally:
        caller.is_over = True


async def _cancel(tasks: Sequence[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
