"""Getting the next reply: making room first, and asking for a closing answer when the budget is nearly spent."""

from __future__ import annotations

from symloop.budget import Exhausted
from symloop.conversation import CallSpec, records_of
from symloop.errors import ProviderError
from symloop.messages import Message, Reply
from symloop.runtime.compaction import compact_if_full
from symloop.runtime.rejections import is_too_long, revise_results
from symloop.runtime.run import Run

CLOSING_NOTE = (
    "The budget for this task is nearly spent, and no more tools will run. "
    "Give your best final answer now from what you have, and say what is left undone."
)
# A step that follows tool results is worth making only if it could hold an answer of this size.
ANSWER_TOKENS = 1024


class Suspended(Exception):
    """The run was asked to end before its next model call."""


async def next_reply(run: Run) -> Reply:
    """The next reply, paid for and saved. Raises `Exhausted` when not even a closing answer fits."""
    await run.reporter.wait_for_readers()
    if run.is_suspended:
        raise Suspended
    while True:
        try:
            reply = await _step_or_close(run)
        except ProviderError as error:
            # A summary loses less than a cut, so it is tried first.
            has_room = is_too_long(error) and await compact_if_full(run, is_overfull=True)
            if not (has_room or revise_results(run, error)):
                raise
        else:
            run.steps += 1
            return reply


async def _step_or_close(run: Run) -> Reply:
    session, conversation = run.session, run.conversation
    # Without tool results there is nothing to base a closing answer on, so a plain try is the best use of what is left.
    has_findings = bool(session.messages[-1].results)
    try:
        await compact_if_full(run)
        if not has_findings:
            return await conversation.call(CallSpec(purpose="step", messages=len(session.messages), keep=records_of))
        return await conversation.call(
            CallSpec(
                purpose="step",
                messages=len(session.messages),
                keep=records_of,
                useful_output_tokens=ANSWER_TOKENS,
                keeps_room=True,
            )
        )
    except Exhausted as exhausted:
        run.reporter.warn(exhausted.balance)
        if not has_findings:
            raise
        return await conversation.call(
            CallSpec(
                purpose="closing", messages=len(session.messages), keep=records_of, note=Message.note(CLOSING_NOTE)
            )
        )
