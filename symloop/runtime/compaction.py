"""Making room in a long conversation: rarely, and in one large step.

The summary request is the last request plus one instruction, so it reads the cache that is already there.
What came after that request, the latest reply and its results or the new prompt, is carried over word for word.
"""

from __future__ import annotations

from symloop.errors import ProviderError
from symloop.messages import Message, Reply, Stop
from symloop.runtime.drafts import Order, current_prompt, output_limit
from symloop.runtime.holds import reported_part
from symloop.runtime.paid_call import paid_call
from symloop.runtime.rejections import is_too_long
from symloop.runtime.run import Run
from symloop.session import Compaction, Record

FULL_AT_FRACTION = 0.8
SUMMARY_TOKENS = 2048
MAX_FAILED_SUMMARIES = 2
INSTRUCTION = (
    "This conversation is about to be replaced by a summary of it. Write that summary now, as plain text, and call no "
    "tools. Keep what is needed to carry on: the user's requests and constraints in their own words, decisions, "
    "findings, exact names and figures, what has been done, and what remains."
)
PREFACE = "The earlier part of this conversation was replaced by this summary of it:\n\n"


async def compact_if_full(run: Run, *, is_overfull: bool = False) -> bool:
    """Whether it made room. `is_overfull` is the provider's word, which beats our estimate."""
    session = run.session
    if session.last_step is None or not _is_worth_compacting(run, covered := session.last_step.messages, is_overfull):
        return False

    def keep(reply: Reply) -> list[Record]:
        # Anything short of a whole summary would lose the history's content for good.
        if reply.stop is not Stop.END or not reply.message.blocks:
            return []
        messages = (Message.note(PREFACE + reply.message.text), *session.messages[covered:])
        return [Compaction(messages, session.run, session.pico, run.journal.planner.snapshot(full=True))]

    order = Order("summary", covered, Message.note(INSTRUCTION), SUMMARY_TOKENS, keep=keep)
    while not run.has_given_up_compacting:
        try:
            await paid_call(run, order)
        except ProviderError as error:
            if not is_too_long(error):
                raise
            run.has_given_up_compacting = True
            break
        if isinstance(session.log[-1], Compaction):
            run.journal.working.prompt = None
            session.drop_before(session.length - 1)
            return True
        run.has_given_up_compacting = not run.allows("failed summary", MAX_FAILED_SUMMARIES)
    return False


def _is_worth_compacting(run: Run, covered: int, is_overfull: bool) -> bool:
    prompt, _ = current_prompt(run)
    window, limit = prompt.wire.model.rules.context_window, run.settings.compact_at_tokens
    if limit is None and window:
        limit = int(FULL_AT_FRACTION * max(window - output_limit(run, prompt.wire), window // 2))
    prompt.follow(run.session.messages, len(run.session.messages))
    head, end = prompt.ends[0], prompt.ends[-1]
    reported, since = reported_part(prompt, run.session.last_step) or (head.guess_tokens, head)
    # Dense text counts about twice our guess.
    tokens = min(reported, since.bound_tokens) + 2 * (end.guess_tokens - since.guess_tokens)
    # Where the head or the newest turn is what fills the window, a summary would cost money and free nothing.
    freed = prompt.ends[covered].guess_tokens - head.guess_tokens
    if is_overfull:
        return freed >= end.guess_tokens // 2
    return limit is not None and tokens >= limit and freed >= limit // 10
