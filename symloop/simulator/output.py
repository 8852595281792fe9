"""A scripted reply as the model delivers it: counted, and cut at the request's limit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from symloop.simulator.prompt import CALL_TOKENS, Prompt
from symloop.simulator.script import Reply
from symloop.simulator.wire import compact

REASONED = "sim"
"""Starts the ids of a reply that had thinking, so that its absence from a later request can be seen."""

_PIECE_CHARACTERS, _MOST_PIECES = 12, 1000
_FOUND_TOOLS = ("tool_search_tool_result", "tool_search_output")


class MadeCall(NamedTuple):
    """A tool call as the model wrote it, with its id."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Output:
    """What the model wrote for one request, in no protocol's words."""

    id: str
    reply: Reply
    thinking: str | None
    text: str
    calls: list[MadeCall]
    stop: str
    """In Claude's words, unless the script gave another."""
    tokens: int
    thinking_tokens: int


def generate(reply: Reply, prompt: Prompt, call_prefix: str) -> Output:
    """Play a scripted reply. `call_prefix` starts the ids of its tool calls."""
    if prompt.prewarm:
        return Output(
            id="", reply=Reply(), thinking=None, text="", calls=[], stop="max_tokens", tokens=0, thinking_tokens=0
        )
    arguments = [
        call.arguments if isinstance(call.arguments, str) else compact(dict(call.arguments)) for call in reply.calls
    ]
    parts = [reply.thinking or "", reply.text, *arguments]
    tokens = reply.output_tokens
    if tokens is None:
        written = [block for block in reply.blocks if block.get("type") not in _FOUND_TOOLS]
        counted = [*parts, *(call.name for call in reply.calls), *map(compact, written)]
        tokens = sum(map(prompt.count.text, counted)) + CALL_TOKENS * len(reply.calls)
    stop = reply.stop or ("tool_use" if reply.calls else "end_turn")
    for limit, reason in _limits(prompt):
        if tokens > limit:
            parts, tokens, stop = _first(parts, sum(map(len, parts)) * limit // tokens), limit, reason
    thinking, text, *arguments = parts + [""] * (2 - len(parts))
    own_id = ("" if reply.thinking is None else REASONED) + prompt.new_id()
    calls = [
        MadeCall(call.id or f"{call_prefix}{own_id}{number}", call.name, written)
        for number, (call, written) in enumerate(zip(reply.calls, arguments, strict=False))
    ]
    thought = None if reply.thinking is None else thinking
    return Output(
        id=own_id,
        reply=reply,
        thinking=thought,
        text=text,
        calls=calls,
        stop=stop,
        tokens=tokens,
        thinking_tokens=min(tokens, prompt.count.text(thinking)),
    )


def pieces(text: str) -> list[str]:
    """The text as a stream delivers it."""
    size = max(_PIECE_CHARACTERS, len(text) // _MOST_PIECES)
    return [text[start : start + size] for start in range(0, len(text), size)]


def _limits(prompt: Prompt) -> Iterator[tuple[int, str]]:
    rules = prompt.model.rules
    if limit := prompt.output_limit or rules.max_output_tokens:
        yield limit, "max_tokens"
    if rules.context_window:
        yield rules.context_window - prompt.tokens, "model_context_window_exceeded"


def _first(parts: list[str], characters: int) -> list[str]:
    kept = []
    for part in parts:
        kept.append(part[:characters])
        characters -= len(part)
        if characters < 0:
            break
    return kept
