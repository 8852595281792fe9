"""Getting the next reply, with a soft landing when the budget is nearly spent."""

from __future__ import annotations

from symloop.budget import Exhausted
from symloop.errors import ProviderError
from symloop.messages import Message, Reply
from symloop.runtime.compaction import compact_if_full
from symloop.runtime.drafts import Order
from symloop.runtime.holds import ANSWER_TOKENS
from symloop.runtime.paid_call import paid_call
from symloop.runtime.rejections import is_too_long, revise_results
from symloop.runtime.replies import kept
from symloop.runtime.run import Run

CLOSING_NOTE = (
    "The budget for this task is nearly spent, and no more tools will run. "
    "Give your best final answer now from what you have, and say what is left undone."
)


async def next_reply(run: Run) -> Reply:
    """Raises `Exhausted` when not even a closing answer fits."""
    await run.wait_for_consumer()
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
    session = run.session
    # Without findings there is nothing to land with, so a plain try is the best use of what is left.
    has_findings = bool(session.messages[-1].results)
    try:
        await compact_if_full(run)
        if has_findings:
            order = Order("step", len(session.messages), useful_output_tokens=ANSWER_TOKENS, keeps_room=True, keep=kept)
        else:
            order = Order("step", len(session.messages), keep=kept)
        return await paid_call(run, order)
    except Exhausted as exhausted:
        run.warn(exhausted.balance)
        if not has_findings:
            raise
        return await paid_call(run, Order("closing", len(session.messages), Message.note(CLOSING_NOTE), keep=kept))
