"""A session in the trace format that `symloop replay` reads: sizes and times, and no text.

Each request's size is the provider's own count. How that is shared among its blocks is an estimate.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from symloop.budget.bound import block_sizes
from symloop.cache.snapshots import saved_head
from symloop.messages import Block, Media, Message, Text, Thinking, ToolCall, ToolResult
from symloop.models import Rules
from symloop.session.records import Edited, Epoch, Paused, Record, RunBegan, Step
from symloop.session.state import Session
from symloop.usage import Usage

Sized = tuple[str, int]
"""A block's kind and tokens."""

_SUMMARY_NOTE: Sized = ("user", 80)
# A digest of a shorter prompt could be matched by guessing its text, and sharing so little saves next to nothing.
_MIN_TOKENS_FOR_AN_ID = 256
_TOOL_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)


class _Request(NamedTuple):
    step: Step
    epoch: Epoch
    is_first_of_epoch: bool
    keep: int
    added: list[Sized]
    """With guessed sizes."""
    after: str
    tools: list[str]
    id: str
    block_ids: list[str | None]
    keep_alives: list[Step]

    @property
    def guessed_head(self) -> int:
        return self.epoch.tools_tokens + self.epoch.instructions_tokens

    def head(self) -> list[int]:
        """The sizes of the tools and the instructions, from the first request of an epoch."""
        guesses = [self.epoch.tools_tokens, self.epoch.instructions_tokens, *(size for _, size in self.added)]
        return share_out(self.step.usage.input_tokens if self.step.usage else sum(guesses), guesses)[:2]


def to_trace(session_id: str, log: Sequence[Record], agent: str = "") -> dict[str, Any] | None:
    """One line of a trace, from a whole log; None if it made no request."""
    if not (requests := _requests(log)):
        return None
    # A trace has one prefix. It is the smallest, and what the others have more goes into their first block.
    smallest = min((each for each in requests if each.is_first_of_epoch), key=lambda each: sum(each.head()))
    tools_tokens, system_tokens = smallest.head()
    steps, blocks = [], list[Sized]()
    for previous, request in zip([None, *requests], requests, strict=False):
        added, usage = list(request.added), request.step.usage
        del blocks[request.keep :]
        if request.is_first_of_epoch:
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
        **_parts_of_head(requests[0].step, system_tokens),
        "model": first.model,
        "agent": agent,
        "started_at": requests[0].step.started_at,
        "steps": steps,
    }


def _requests(log: Sequence[Record]) -> list[_Request]:
    session, requests, after, steps_of_run = Session("trace"), list[_Request](), "user", 0
    tools: list[str] = []
    ends = [0]  # Item n is how many blocks the last request had in its first n messages.
    is_new_epoch = True
    for record in log:
        match record:
            case Epoch():
                ends, is_new_epoch = [0], True
            case Edited() if record.positions:
                del ends[record.positions[0] + 1 :]
            case RunBegan():
                after, steps_of_run = "user", 0
            case Paused():
                after = "user"
            case ToolResult():  # The name is the model's to write, so one that could be a sentence is left out.
                names = [call.name for call in session.open_calls if call.id == record.call_id]
                tools += filter(_TOOL_NAME.fullmatch, names)
            case Step() if record.purpose == "refresh" and requests:
                requests[-1].keep_alives.append(record)
            case Step() if session.epoch:
                del ends[record.messages + 1 :]
                keep, blocks = ends[-1], list[tuple[Block, Message]]()
                for number in range(len(ends) - 1, record.messages):
                    message = session.messages[number]
                    is_stale = number < session.epoch.stale_messages or number in session.messages.without_thinking
                    blocks += [(each, message) for each in message.blocks if not (is_stale and type(each) is Thinking)]
                    ends.append(keep + len(blocks))
                added = [(_kind(block, message), _guess(block)) for block, message in blocks]
                request = _Request(
                    step=record,
                    epoch=session.epoch,
                    is_first_of_epoch=is_new_epoch,
                    keep=keep,
                    added=[*added, _SUMMARY_NOTE] if record.purpose == "summary" else added,
                    after=after,
                    tools=tools,
                    # A fork has copies of its parent's runs, so these tell replay which requests it only inherited.
                    id=f"{session.run.id}:{steps_of_run}" if session.run else "",
                    block_ids=[] if requests or record.purpose == "summary" else _ids([block for block, _ in blocks]),
                    keep_alives=[],
                )
                requests.append(request)
                after, tools, is_new_epoch, steps_of_run = "tool", [], False, steps_of_run + 1
        session.append(record)
    return requests


def _ids(blocks: Sequence[Block]) -> list[str | None]:
    """For each block of a first request, a digest of the messages up to it."""
    digest, tokens, ids = hashlib.sha256(), 0, []
    for block in blocks:
        digest.update(block.data if isinstance(block, Media) else repr(block).encode(errors="replace"))
        tokens += _guess(block)
        ids.append(digest.hexdigest()[:16] if tokens >= _MIN_TOKENS_FOR_AN_ID else None)
    return ids


def _parts_of_head(first: Step, system_tokens: int) -> dict[str, Any]:
    """Ids for the tools and for each layer of the instructions, since sessions may share only some of them."""
    head = saved_head(first.planner)
    tools, layers = ([block for block in head if block.kind == kind] for kind in ("tool", "instructions"))
    parts: dict[str, Any] = {"tools_id": tools[-1].digest} if tools else {}
    if any(layer.tokens for layer in layers):
        sizes = share_out(system_tokens, [layer.tokens for layer in layers])
        parts["layers"] = [{"tokens": size, "id": layer.digest} for layer, size in zip(layers, sizes, strict=True)]
    return parts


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
        "request_id": request.id,
    }
    if any(request.block_ids):
        fields["block_ids"] = request.block_ids
    if previous and previous.epoch.model != request.epoch.model:
        fields["model_changed"] = True
    elif previous and previous.epoch.prefix != request.epoch.prefix:
        fields["prefix_changed"] = True
    if usage and usage.cache_read_tokens is not None:
        fields["observed"] = _observed(usage)
    if request.keep_alives:
        fields["keep_alives"] = [_observed(each.usage) for each in request.keep_alives if each.usage]
    return fields


def _observed(usage: Usage) -> list[int]:
    long = sum(tokens for ttl, tokens in usage.cache_write_by_ttl.items() if ttl.endswith("h"))
    return [usage.uncached_tokens, (usage.cache_write_tokens or 0) - long, long, usage.cache_read_tokens or 0]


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
