"""How a run opens: with a prompt, with decisions on approvals, or where an earlier one broke off."""

from __future__ import annotations

from collections.abc import Mapping

from symloop.config.inputs import MAX_TEXT_CHARS, Parts
from symloop.errors import ConfigError, SessionError
from symloop.messages import Message, Stop, Text, ToolResult, clean
from symloop.runtime.rejections import set_aside_what_was_refused
from symloop.runtime.run import Run
from symloop.runtime.start import Decisions, Start
from symloop.runtime.tool_calls import can_stay_open
from symloop.session import Paused, RunBegan, Withdrawn
from symloop.tools import ClientTool, to_result, with_capped_text

UNKNOWN = "The run was interrupted, so the outcome of this call is unknown: it may or may not have taken effect."
GO_ON = "Go on from where you stopped. Tools are available."


def open_run(run: Run, start: Start, *, prompt: Parts, began: RunBegan) -> None:
    """Add what the caller brought to the session."""
    add_results(run, prompt.results)
    if prompt.blocks:
        add_prompt(run, prompt)
    else:
        pick_up(run, start.approvals, is_retry=bool(start.run_id or start.idempotency_key))
    if began != run.session.run:
        run.session.append(began)


def add_results(run: Run, results: list[ToolResult]) -> None:
    """Take the results of tools that the caller ran. All are checked before any is added."""
    session, tools = run.session, run.conversation.tools
    # A caller may stop declaring a tool in the very request that brings its result.
    expected = {call.id for call in session.open_calls if isinstance(tools.get(call.name), ClientTool | None)}
    given = [result.call_id for result in results]
    if len(set(given) & expected) < len(given):
        raise SessionError(f"Results came for calls {given}, but those that wait for one are {sorted(expected)}.")
    for result in results:  # The caller has chosen what the model should see, so only a prompt's limit applies.
        texts = [part.text for part in result.content if isinstance(part, Text)]
        is_sendable = result.content and all(text.strip() and text == clean(text) for text in texts)
        fits = sum(map(len, texts)) <= MAX_TEXT_CHARS
        session.append(result if is_sendable and fits else with_capped_text(result, result.text, MAX_TEXT_CHARS))


def add_prompt(run: Run, prompt: Parts) -> None:
    """Add the user's message, after answering any calls that the last run left open."""
    session = run.session
    reason = "Not run: the user went on without approving." if session.approvals else UNKNOWN
    session.extend([ToolResult.error(call, reason) for call in session.open_calls])
    if session.has_unsent_prompt:  # It would be refused again, or paid for long after it was meant.
        session.append(Withdrawn())
    set_aside_what_was_refused(run)
    message = run.prompt = Message("user", tuple(prompt.blocks))
    run.conversation.add_prompt(message, prompt.marks)


def pick_up(run: Run, decisions: Decisions | None, *, is_retry: bool) -> None:
    """Leave the session so that the loop can go on without a prompt."""
    session = run.session
    if not session.messages:
        raise SessionError(f"Session {session.id!r} has nothing to resume. Start it with a prompt.")
    if decisions or session.approvals:
        decide(run, decisions or {})
        return
    session.extend([ToolResult.error(call, UNKNOWN) for call in session.open_calls if not can_stay_open(run, call)])
    reply = session.last_reply
    if reply and is_retry:  # Nobody has seen how that reply ends the run, so it is concluded as it stands.
        return
    was_cut_short = (
        reply.stop not in (Stop.END, Stop.TOOL_USE, Stop.PAUSED) if reply else session.messages[-1].role == "assistant"
    )
    if was_cut_short and not session.open_calls:
        session.append(Message.note(GO_ON))


def are_decisions(given: object) -> bool:
    """Whether a caller's value has the form of `Decisions`."""
    return isinstance(given, Mapping) and all(isinstance(one, bool | str) for one in given.values())


def decide(run: Run, decisions: Decisions) -> None:
    """Apply a person's decisions. The turn's calls may run once none of them waits."""
    session = run.session
    waiting = {approval.id: approval.call for approval in session.approvals}
    if not are_decisions(decisions):
        raise ConfigError("approvals must map each approval's id to True, False, or a reason for saying no.")
    if unknown := decisions.keys() - waiting.keys():
        raise SessionError(f"No call waits for approval {min(unknown)!r}. Those that wait: {list(waiting) or 'none'}.")
    for approval_id, decision in decisions.items():
        if decision is not True:
            reason = f"Not run: the user declined. {decision or ''}".strip()
            session.append(
                to_result(waiting[approval_id].id, reason, run.settings.max_tool_output_chars, is_error=True)
            )
    if decisions:
        session.append(Paused(tuple(call.id for approval_id, call in waiting.items() if approval_id not in decisions)))
        run.tool_activity.is_approved = bool(session.open_calls) and not session.approvals
