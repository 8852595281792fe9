"""Making room in a long conversation: rarely, and in one large step.

The summary request is the last request plus one instruction, so it reads the cache that is already there.
What came after that request, the latest reply and its results or the new prompt, is carried over word for word.
"""

from __future__ import annotations

from symloop.conversation import CallSpec
from symloop.errors import ErrorCause, ProviderError
from symloop.messages import Message, Reply, Stop
from symloop.runtime.run import Run
from symloop.runtime.trimming import summary_limit
from symloop.session import Compaction, Record

FULL_AT_FRACTION = 0.8
SUMMARY_TOKENS = 2048
INSTRUCTION = (
    "This conversation is about to be replaced by a summary of it. Write that summary now, as plain text, and call no "
    "tools. Keep what is needed to carry on: the user's requests and constraints in their own words, decisions, "
    "findings, exact names and figures, what has been done, and what remains."
)
PREFACE = "The earlier part of this conversation was replaced by this summary of it:\n\n"


async def compact_if_full(run: Run, *, is_overfull: bool = False) -> bool:
    """Summarise the history if it is too large, and say whether that made room.

    `is_overfull` means that the provider has said so, which counts for more than our estimate.
    """
    session, conversation = run.session, run.conversation
    if session.last_step is None or not _is_worth_compacting(run, covered := session.last_step.messages, is_overfull):
        return False

    def keep(reply: Reply) -> list[Record]:
        # Anything short of a whole summary would lose the history's content for good.
        if reply.stop is not Stop.END or not reply.message.blocks:
            return []
        messages = (Message.note(PREFACE + reply.message.text), *session.messages[covered:])
        return [Compaction(messages, run=session.run, pico=session.pico, planner=conversation.cache_snapshot())]

    spec = CallSpec(
        purpose="summary",
        messages=covered,
        note=Message.note(INSTRUCTION),
        useful_output_tokens=SUMMARY_TOKENS,
        keep=keep,
    )
    while conversation.summary_tries_left:
        try:
            await conversation.call(spec)
        except ProviderError as error:
            if not error.blames_request:
                raise
            # The history only grows, so one that does not fit never will. Another fault may be cured by the next step.
            is_hopeless = error.cause is ErrorCause.OVERFLOW
            conversation.summary_tries_left = 0 if is_hopeless else conversation.summary_tries_left - 1
            break
        if isinstance(session.log[-1], Compaction):
            session.drop_before(session.length - 1)
            return True
        conversation.summary_tries_left -= 1
    return False


def _is_worth_compacting(run: Run, covered: int, is_overfull: bool) -> bool:
    encoded, _ = run.conversation.encoded(len(run.session.messages))
    head, end = encoded.totals[0], encoded.totals[-1]
    # Where the tools and instructions or the newest turn fill the window, a summary would cost money and free nothing.
    freed = encoded.totals[covered].guess_tokens - head.guess_tokens
    if is_overfull:
        return freed >= end.guess_tokens // 4
    limit = run.settings.compact_at_tokens or _default_limit(run)
    if limit is None or freed < limit // 10:
        return False
    # What the provider has not counted yet is taken at twice our guess, which is what dense text counts.
    tokens, usage = 2 * end.guess_tokens, run.session.last_step and run.session.last_step.usage
    if usage and usage.input_tokens:
        last = encoded.totals[covered]
        # A report that sums several readings of the prompt, as after a search, says nothing of its size.
        reported = last.guess_tokens if usage.provider_tool_calls else min(usage.input_tokens, last.bound_tokens)
        tokens = reported + 2 * (end.guess_tokens - last.guess_tokens)
    return tokens >= limit


def _default_limit(run: Run) -> int | None:
    rules, wanted = run.conversation.model.rules, run.settings.max_output_tokens
    limits = [summary_limit(run)] if run.conversation.trim else []
    if window := rules.context_window:
        limits.append(int(FULL_AT_FRACTION * max(window - min(wanted, rules.max_output_tokens or wanted), window // 2)))
    return min(limits, default=None)
