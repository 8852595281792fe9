"""Getting the next reply: making room first, and asking for a closing answer when the budget is nearly spent."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial

from symloop import events
from symloop.budget import Exhausted
from symloop.conversation import CallSpec, live, records_of
from symloop.errors import ErrorCause, ProviderError
from symloop.messages import Message, Reply, Stop
from symloop.runtime.compaction import compact_if_full
from symloop.runtime.rejections import Recovery, edits_against_repeated_refusals
from symloop.runtime.run import Run
from symloop.runtime.trimming import clear_if_it_pays, notice_dearer_tier
from symloop.session import Edited, Queued

CLOSING_NOTE = (
    "The budget for this task is nearly spent, and no more tools will run. "
    "Without further thinking, give your best final answer now from what you have, and say what is left undone."
)
# A step that follows tool results is worth making only if it could hold an answer of this size.
ANSWER_TOKENS = 1024


class Suspended(Exception):
    """The run was asked to end before its next model call."""


async def next_reply(run: Run, before_step: Callable[[Run], object]) -> Reply:
    """The next reply, paid for and saved. Raises `Exhausted` when not even a closing answer fits."""
    await run.reporter.wait_for_readers()
    if run.is_suspended:
        raise Suspended
    add_steering(run)
    if inspect.isawaitable(preparing := before_step(run)):
        await preparing
    reply = await _accepted_reply(run)
    if reply.stop is Stop.REFUSED:
        reply = await _after_refusal(run, reply)
    if not run.conversation.trim:
        notice_dearer_tier(run, reply)
    run.steps += 1
    run.last_reply = reply
    return reply


def add_steering(run: Run, *, is_last: bool = False) -> None:
    """Add what a person has said to the run since its last step. After the last time, the run takes no more."""
    for message in live(run.session).inbox.take(close=is_last):
        run.session.append(Queued(message))
        run.reporter.emit(events.Steered, message.text)


async def _after_refusal(run: Run, reply: Reply) -> Reply:
    """Give each fallback model its turn, and then see whether something further back in the history is the cause."""
    guesses = edits_against_repeated_refusals(run)
    while reply.stop is Stop.REFUSED:
        if (edits := () if run.conversation.models.fail_over() else next(guesses, None)) is None:
            break
        try:
            reply = await _accepted_reply(run, edits)
        except ProviderError as error:
            if error.cause is ErrorCause.SAFETY:
                raise
            break  # The refusal tells the caller more than a fallback's outage does.
    return reply


async def _accepted_reply(run: Run, edits: tuple[Edited, ...] = ()) -> Reply:
    """Ask until the provider takes the request, setting aside what it rejects."""
    recovery, filtered = Recovery(run, edits), None
    while True:
        try:
            return await _step_or_close(run, recovery.edits)
        except ProviderError as error:
            # A summary loses less than a cut, so it is tried first.
            if (
                error.cause is ErrorCause.OVERFLOW
                and not recovery.edits
                and await compact_if_full(run, is_overfull=True)
            ):
                continue
            if recovery.guess_again(error):
                continue
            if error.rejected and error.rejected.kind == "filtered" and run.conversation.models.fail_over():
                recovery, filtered = Recovery(run, edits), error  # It is the prompt, and filters differ.
            elif filtered and error.cause is not ErrorCause.SAFETY:
                raise filtered from error  # A fallback's outage must not keep that prompt in the session.
            else:
                raise


async def _step_or_close(run: Run, edits: tuple[Edited, ...]) -> Reply:
    session, conversation = run.session, run.conversation
    # Without tool results there is nothing to base a closing answer on, so a plain try is the best use of what is left.
    has_findings = bool(session.unanswered_results if run.steps else session.messages[-1].results)
    turn = partial(CallSpec, keep=partial(records_of, allowed_tools=run.allowed_tools))
    await conversation.prepare()
    try:
        if not edits:  # They name positions, which a summary would change.
            await compact_if_full(run)
            if conversation.trim:
                clear_if_it_pays(run)
        step = partial(turn, purpose="step", messages=len(session.messages), note=_tools_note(run), edits=edits)
        if not has_findings:
            return await conversation.call(step())
        reply = await conversation.call(step(useful_output_tokens=ANSWER_TOKENS, keeps_room=True))
        edits = ()  # They are in the log now.
        # The budget may have cut a reply off while it was still thinking. Room was kept for a closing answer.
        if reply.stop is not Stop.BUDGET or reply.message.blocks:
            return reply
    except Exhausted as exhausted:
        run.reporter.warn(exhausted.balance)
        if not has_findings:
            raise
    closing = turn(purpose="closing", messages=len(session.messages), note=Message.note(CLOSING_NOTE), edits=edits)
    return await conversation.call(closing)


def _tools_note(run: Run) -> Message | None:
    """Taking tools out of the request would lose the whole cache, so the model is told which ones it may call."""
    if run.allowed_tools is None or run.session.messages[-1].role == "assistant":  # A paused turn must go on as it is.
        return None
    names = ", ".join(sorted(run.allowed_tools))
    return Message.note(f"In your next reply, call only these tools: {names}." if names else "Reply without any tool.")
