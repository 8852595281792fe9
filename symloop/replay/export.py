"""A session in the trace format that `symloop replay` reads: sizes and times, and no text.

Each request's size is the provider's own count. How that is shared among its blocks is an estimate.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from symloop.budget.bound import block_sizes
from symloop.messages import Block, Media, Message, Text, Thinking, ToolCall, ToolResult
from symloop.models import Rules
from symloop.session.records import Epoch, Paused, Record, RunBegan, Step
from symloop.session.state import Session

Sized = tuple[str, int]
"""A block's kind and tokens."""

_SUMMARY_NOTE: Sized = ("user", 80)
_TOOL_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)


class _Request(NamedTuple):
    step: Step
    epoch: Epoch
    is_first_of_epoch: bool
    added: list[Sized]
    """With guessed sizes."""
    after: str
    tools: list[str]

    @property
    def guessed_head(self) -> int:
        return self.epoch.tools_tokens + self.epoch.instructions_tokens

    def head(self) -> list[int]:
        """The sizes of the tools and the instructions, from the first request of an epoch."""
        guesses = [self.epoch.tools_tokens, self.epoch.instructions_tokens, *(size for _, size in self.added)]
        return share_out(self.step.usage.input_tokens if self.step.usage else sum(guesses), guesses)[:2]


def to_trace(session_id: str, log: Sequence[Record]) -> dict[str, Any] | None:
    """One line of a trace, from a whole log; None if it made no request. Keep-alives are left to the replay."""
    if not (requests := list(_requests(log))):
        return None
    # A trace has one prefix. It is the smallest, and what the others have more goes into their first block.
    smallest = min((each for each in requests if each.is_first_of_epoch), key=lambda each: sum(each.head()))
    tools_tokens, system_tokens = smallest.head()
    steps, blocks = [], list[Sized]()
    for previous, request in zip([None, *requests], requests, strict=False):
        added, usage = list(request.added), request.step.usage
        if request.is_first_of_epoch:
            blocks.clear()
            added[0] = (added[0][0], added[0][1] + max(0, request.guessed_head - smallest.guessed_head))
        if usage:
            added = fit_sizes(blocks, added, max(0, usage.input_tokens - tools_tokens - system_tokens))
        steps.append({"keep": len(blocks), "append": added, **_circumstances(request, previous)})
        blocks += added[:-1] if request.step.purpose == "summary" else added
    first = requests[0].epoch
    return {
        "id": session_id,
        "source": "symloop",
        "prefix_id": first.prefix,
        "tools_tokens": tools_tokens,
        "system_tokens": system_tokens,
        "model": first.model,
        "steps": steps,
    }


def _requests(log: Sequence[Record]) -> Iterator[_Request]:
    session, sent, after = Session("trace"), 0, "user"
    tools: list[str] = []
    for record in log:
        match record:
            case Epoch():
                sent = 0
            case RunBegan() | Paused():
                after = "user"
            case ToolResult():  # The name is the model's to write, so one that could be a sentence is left out.
                names = [call.name for call in session.open_calls if call.id == record.call_id]
                tools += filter(_TOOL_NAME.fullmatch, names)
            case Step() if session.epoch and record.purpose != "refresh":
                added = [
                    (_kind(block, message), _guess(block))
                    for number, message in enumerate(session.messages[sent : record.messages], sent)
                    for block in message.blocks
                    if not (isinstance(block, Thinking) and number < session.epoch.stale_messages)
                ]
                added += [_SUMMARY_NOTE] if record.purpose == "summary" else []
                yield _Request(record, session.epoch, not sent, added, after, tools)
                sent, after, tools = record.messages, "tool", []
        session.append(record)


def fit_sizes(kept: list[Sized], added: list[Sized], tokens: int) -> list[Sized]:
    """Size the added blocks so that all come to `tokens`. Where the prompt shrank, take back kept ones first."""
    growth = tokens - sum(size for _, size in kept)
    while growth < 0:
        added = [kept.pop(), *added]
        growth += added[0][1]
    return list(zip((kind for kind, _ in added), share_out(growth, [size for _, size in added]), strict=True))


def share_out(total: int, weights: Sequence[int]) -> list[int]:
    """Whole numbers in these proportions, which add up to `total` exactly."""
    whole = sum(weights) or 1
    return [end - start for start, end in pairwise(total * so_far // whole for so_far in accumulate([0, *weights]))]


def _circumstances(request: _Request, previous: _Request | None) -> dict[str, Any]:
    step, usage = request.step, request.step.usage
    fields: dict[str, Any] = {
        "gap_s": round(max(0.0, step.started_at - previous.step.started_at), 3) if previous else None,
        "api_s": round(max(0.0, step.duration_s), 3),
        "output_tokens": usage and usage.output_tokens,
        "after": request.after,
        "tools": request.tools,
    }
    if previous and previous.epoch.model != request.epoch.model:
        fields["model_changed"] = True
    elif previous and previous.epoch.prefix != request.epoch.prefix:
        fields["prefix_changed"] = True
    if usage and usage.cache_read_tokens is not None:
        written, long = usage.cache_write_tokens or 0, usage.cache_write_by_ttl.get("1h", 0)
        fields["observed"] = [usage.uncached_tokens, written - long, long, usage.cache_read_tokens]
    return fields


def _kind(block: Block, message: Message) -> str:
    if message.role == "user":
        return "tool_result" if isinstance(block, ToolResult) else "user"
    return {Text: "text", Thinking: "thinking", ToolCall: "tool_use"}.get(type(block), "other")


def _guess(block: Block) -> int:
    match block:
        case Media():
            return block_sizes(4 * math.ceil(len(block.data) / 3), [block], Rules())[0]
        case ToolResult():
            return 1 + sum(map(_guess, block.content))
        case ToolCall():
            text = block.name + block.arguments_json
        case Text():
            text = block.text
        case _:
            text = block.native
    return 1 + block_sizes(len(text.encode(errors="replace")), (), Rules())[0]
