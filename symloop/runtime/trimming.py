"""Keeping a long run small: replacing old tool results and arguments with stubs.

What to clear, and when, is the trimming policy's decision. A clearing is an `Edited` record, so the session's log still
has the originals.
"""

from __future__ import annotations

from symloop.cache import Notice
from symloop.messages import Block, Media, Message, Reply, Text, ToolCall, ToolResult, to_json
from symloop.runtime.recall import recall_cleared
from symloop.runtime.run import Run
from symloop.session import TRIM, Edited, Replacement

SUMMARY_AT_TOKENS = 150_000
# A step's size is only estimated before it is sent, so the summary comes a little ahead of a dearer tier.
_FRACTION_OF_TIER = 0.95
# Short arguments, such as a path, tell the model what a call was about. So many characters of them are kept.
_KEPT_ARGUMENT_CHARS = 160


def clear_if_it_pays(run: Run) -> None:
    """Clear whatever the trimming policy wants cleared before the next step."""
    conversation, messages = run.conversation, run.session.messages
    replacements = []
    for position, at in conversation.blocks_to_clear():
        block = messages[position].blocks[at]
        call = block if isinstance(block, ToolCall) else _call_for(block, messages[position - 1])
        called = conversation.tools.get(call.name)
        is_built_in = bool(called and called.spec.native)  # The provider checks the form of those calls and pictures.
        if isinstance(block, ToolResult) and not (is_built_in and _media_in(block)):
            replacements.append(Replacement(position, at, (_stub_of_result(block),)))
        elif isinstance(block, ToolCall) and not is_built_in:
            replacements.append(Replacement(position, at, (_stub_of_call(block),)))
    if replacements:
        conversation.edit(Edited(TRIM, tuple(replacements)))


def summary_limit(run: Run) -> int:
    """The size at which a trimmed run is summarised, unless its window is smaller."""
    prices = run.conversation.model.prices
    return min([SUMMARY_AT_TOKENS, *(int(_FRACTION_OF_TIER * above) for above, _ in (prices.tiers if prices else ()))])


def notice_dearer_tier(run: Run, reply: Reply) -> None:
    """Say so if the prompt has grown into a tier at which the model charges more for every token."""
    model = run.conversation.model
    if model.prices and model.prices.tiers and reply.usage:
        above, rates = model.prices.tiers[0]
        if reply.usage.input_tokens > above:
            message = (
                f"The prompt is over {above:,} tokens, where {model.name} charges "
                f"{rates.input / max(1, model.prices.base.input):.2g} times as much for input. "
                "Set trim=True, or a lower compact_at_tokens, to stay below that."
            )
            run.reporter.notice(Notice("long_context_tier", message))


def _call_for(result: Block, reply: Message) -> ToolCall:
    return next(call for call in reply.calls if isinstance(result, ToolResult) and call.id == result.call_id)


def _media_in(result: ToolResult) -> list[Media]:
    return [part for part in result.content if isinstance(part, Media)]


def _stub_of_result(result: ToolResult) -> ToolResult:
    files = f" and {len(media)} files" if (media := _media_in(result)) else ""
    size = f"{len(result.text):,} characters{files}"
    text = f"[Cleared: {size}. {recall_cleared.name} with id {result.call_id} has them.]"
    return ToolResult(result.call_id, (Text(text),), is_error=result.is_error)


def _stub_of_call(call: ToolCall) -> ToolCall:
    kept, cleared, room = {}, [], _KEPT_ARGUMENT_CHARS
    for name, value in call.arguments.items():
        if (size := len(name) + len(to_json(value))) <= room:
            kept[name], room = value, room - size
        else:
            cleared.append(name)
    note = f"[Cleared: {', '.join(cleared):.60}. {recall_cleared.name} with id {call.id} has the arguments.]"
    return ToolCall(call.id, call.name, to_json(kept | {"cleared": note}))
