"""Comparing the history that a client sends with the one that the server has.

A client has seen less than the model: no thinking, none of the server's tool calls, and none of the library's notes.
It may also have joined or trimmed the assistant's text, so that is compared without its white space.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from symloop.messages import Media, Message, Text, ToolResult, json_bytes, to_json
from symloop.server.client_request import NewInput
from symloop.server.problems import Problem
from symloop.session import Record


class ConversationDigest:
    """Identifies a conversation as far as its client has seen it."""

    def __init__(self, *scope: object) -> None:
        self._hash = hashlib.sha256(json_bytes(scope))

    def add(self, messages: Iterable[Message]) -> bytes:
        """The digest with these messages added."""
        for message in messages:
            if message.role == "assistant":
                calls = [(call.id, call.name, call.arguments) for call in message.calls]
                self._hash.update(json_bytes({"said": _without_whitespace(message.text), "calls": calls}))
            else:
                self._hash.update(b"".join([json_bytes(_described(block)) for block in message.blocks]))
        return self._hash.digest()


def as_records(messages: Iterable[Message]) -> Iterator[Record]:
    """A client's messages as a session records them, where each tool result is a record of its own."""
    for message in messages:
        yield from message.results
        if not message.results:
            yield message


@dataclass
class Exchange:
    """A prompt, and all that the assistant said until the next."""

    prompt: list[Text | Media]
    said: list[str] = field(default_factory=list)
    is_finished: bool = False


def split_exchanges(messages: Iterable[Message], answer_tool: str | None = None) -> list[Exchange]:
    """Group messages by the user's prompts. A call of `answer_tool` finishes an exchange, as plain text does."""
    found: list[Exchange] = []
    for message in messages:
        if message.role == "assistant" and found:
            found[-1].said += [message.text] if message.text.strip() else []
            found[-1].is_finished = not message.calls or answer_tool in [call.name for call in message.calls]
        elif not (message.results or message.is_note):
            found.append(Exchange([block for block in message.blocks if isinstance(block, Text | Media)]))
    return found


def missing_input(
    stored: Sequence[Message], history: Sequence[Message], new_input: NewInput, answer_tool: str | None
) -> NewInput:
    """The part of `new_input` that the session lacks, or a 409 if the client's history is not the session's.

    It is empty when a client repeats a request that did not finish.
    """
    ours = split_exchanges(stored, answer_tool)
    sent = deque[Text | Media | str]()
    for exchange in split_exchanges(history):
        sent += [*exchange.prompt, _without_whitespace("".join(exchange.said))]
    sent += new_input.blocks
    if not history:
        ours = [exchange for exchange in ours[-1:] if not exchange.is_finished]
    is_repeat = False
    for exchange in ours:
        is_repeat = _remove_exchange(sent, exchange, is_typed=answer_tool is not None)
    if len(sent) > len(new_input.blocks) or not _has_tool_traffic(stored, history):
        raise _diverged()
    blocks = list(new_input.blocks)[len(new_input.blocks) - len(sent) :] if sent or is_repeat else new_input.blocks
    # Some providers reuse call ids, so a result counts as a repeat only if it is at the very end of the session.
    saved = {result.call_id for result in _last_results(stored)}
    return NewInput([result for result in new_input.results if result.call_id not in saved], blocks)


def _remove_exchange(sent: deque[Text | Media | str], exchange: Exchange, *, is_typed: bool) -> bool:
    """Remove an exchange from the front of what was sent. A client may have dropped one that never finished."""
    if len(sent) < len(exchange.prompt) or any(a != b for a, b in zip(sent, exchange.prompt, strict=False)):
        if exchange.is_finished:
            raise _diverged()
        return False
    for _ in exchange.prompt:
        sent.popleft()
    said = sent.popleft() if sent and isinstance(sent[0], str) else None
    # After a retry or an approval the client has only the end of what was said.
    agrees = isinstance(said, str) and (is_typed or _without_whitespace("".join(exchange.said)).endswith(said))
    if exchange.is_finished and not agrees:
        raise _diverged()
    return True


def _has_tool_traffic(stored: Sequence[Message], history: Sequence[Message]) -> bool:
    """Whether the session has each call and result that the client sent. We may have added a note to a result."""
    kept = defaultdict[str, list[str]](list)
    for call_id, text in _traffic(stored if history else ()):
        kept[call_id].append(text)
    return all(any(ours.startswith(text) for ours in kept[call_id]) for call_id, text in _traffic(history))


def _traffic(messages: Sequence[Message]) -> Iterator[tuple[str, str]]:
    for message in messages:
        yield from ((call.id, to_json([call.name, call.arguments])) for call in message.calls)
        yield from ((result.call_id, result.uncut or result.text) for result in message.results)


def _last_results(stored: Sequence[Message]) -> Iterator[ToolResult]:
    for message in reversed(stored):
        if message.role == "assistant":
            return
        yield from message.results


def _diverged() -> Problem:
    return Problem(
        409, "The messages do not extend this session's history. Send only the new turn, or use a new X-Session-Id."
    )


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def _described(block: object) -> object:
    match block:
        case Text():
            return block.text
        case Media():
            return [block.media_type, hashlib.sha256(block.data).hexdigest()]
        case ToolResult():
            return [block.call_id, block.is_error, [_described(part) for part in block.content]]
    raise TypeError(type(block).__name__)
