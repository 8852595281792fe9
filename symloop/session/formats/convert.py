"""Whole histories: checking that calls and results pair up, and keeping what an export needs to be exact."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from symloop.errors import ConfigError, SessionError
from symloop.messages import Message, Thinking, ToolResult, clean
from symloop.session.formats import anthropic, chat, responses
from symloop.session.formats.parts import InvalidMessage, Json

MessageFormat = Literal["anthropic", "openai", "openai-chat"]
"""Anthropic's Messages API, OpenAI's Responses API, or Chat Completions."""


class _Format(NamedTuple):
    read: Callable[[Json], list[Message | ToolResult]]
    write: Callable[[Message], list[Json]]
    splits_replies: bool = False
    """Whether one reply is several items in a row."""


_FORMATS = {
    "anthropic": _Format(anthropic.read, anthropic.write),
    "openai": _Format(responses.read, responses.write, splits_replies=True),
    "openai-chat": _Format(chat.read, chat.write),
}


class HistoryError(SessionError, ValueError):
    """A message list that cannot be imported. The text names the message by its index."""


def records_from_messages(messages: Iterable[Any], format: MessageFormat) -> list[Message | ToolResult]:
    """The records of a session that has had this conversation. Its last calls may still wait for their results."""
    reader = _HistoryReader(_format_named(format))
    if isinstance(messages, str | bytes | dict) or not isinstance(messages, Iterable):
        raise HistoryError(f"The history is a {type(messages).__name__}. It must be a list of messages.")
    for index, given in enumerate(messages):
        try:
            reader.add(index, _as_json(given))
        except InvalidMessage as error:
            raise HistoryError(f"messages[{index}] is not valid in the format {format!r}: {error}.") from None
    return [record for turn in reader.finish() for record in turn.records(format)]


def messages_in_format(messages: Sequence[Message], format: MessageFormat) -> list[Json]:
    """The conversation as plain JSON values. What was imported from this format comes back as it was given."""
    write = _format_named(format).write
    written: list[Json] = []
    position = 0
    while position < len(messages):
        source = json.loads(messages[position].source or "{}")
        if source.get("format") == format:
            covered = messages[position : position + source["count"]]
            # The original no longer applies once a message that it covers has been edited or withdrawn.
            if source["digest"] == _digest([item for message in covered for item in write(message)]):
                written += source["messages"]
                position += len(covered)
                continue
        written += write(messages[position])
        position += 1
    return written


@dataclass
class _Turn:
    """A reply and all that follows it up to the next reply. The first turn holds what comes before any reply."""

    given: list[Json] = field(default_factory=list)
    reply: Message | None = None
    results: dict[str, ToolResult] = field(default_factory=dict)
    said: list[Message] = field(default_factory=list)

    def records(self, format: MessageFormat) -> list[Message | ToolResult]:
        calls = self.reply.calls if self.reply else []
        results = [self.results[call.id] for call in calls if call.id in self.results]
        first = [self.reply] if self.reply else []
        messages = [*first, *([Message("user", tuple(results))] if results else []), *self.said]
        rewritten = [item for message in messages for item in _FORMATS[format].write(message)]
        records: list[Message | ToolResult] = [*first, *results, *self.said]
        if rewritten != self.given:
            source = {"format": format, "count": len(messages), "digest": _digest(rewritten), "messages": self.given}
            records[0] = replace(messages[0], source=_dump(source).decode())
        return records


class _HistoryReader:
    def __init__(self, format: _Format) -> None:
        self._format = format
        self._turns = [_Turn()]
        self._open_calls: dict[str, int] = {}
        """The calls that have no result yet, each with the index of the message that made it."""

    def add(self, index: int, given: Json) -> None:
        for record in self._format.read(given):
            if isinstance(record, ToolResult):
                self._add_result(record)
            elif record.role == "assistant":
                self._add_reply(index, record)
            else:
                self._check_all_answered()
                self._turns[-1].said.append(record)
        self._turns[-1].given.append(given)

    def finish(self) -> list[_Turn]:
        """The turns, each with at least one message. What gives the model nothing to read joins a neighbour."""
        turns: list[_Turn] = []
        leading: list[Json] = []
        for turn in self._turns:
            turn.reply = _sendable(turn.reply)
            if turn.reply or turn.said:
                turn.given, leading = leading + turn.given, []
                turns.append(turn)
            else:
                (turns[-1].given if turns else leading).extend(turn.given)
        if leading:
            raise HistoryError("messages[0] and all that follow it are empty, so there is no conversation to import.")
        return turns

    def _add_result(self, result: ToolResult) -> None:
        if self._open_calls.pop(result.call_id, None) is None:
            if result.call_id in self._turns[-1].results:
                raise InvalidMessage(f"it has a second result for the call {result.call_id!r:.80}")
            raise InvalidMessage(
                f"it has a result for {result.call_id!r:.80}, but the reply before it has no such call. If the "
                "provider kept the earlier messages (a thread, or previous_response_id), give the whole history"
            )
        self._turns[-1].results[result.call_id] = result

    def _add_reply(self, index: int, reply: Message) -> None:
        turn = self._turns[-1]
        if turn.reply and not (turn.results or turn.said) and (self._format.splits_replies or self._open_calls):
            turn.reply = replace(turn.reply, blocks=turn.reply.blocks + reply.blocks)
        else:
            self._check_all_answered()
            self._turns.append(_Turn(reply=reply))
        for call in reply.calls:
            if not (call.id and call.name) or call.id in self._open_calls:
                raise InvalidMessage(f"its call {call.id!r:.80} needs a name, and an id of its own")
            self._open_calls[call.id] = index

    def _check_all_answered(self) -> None:
        for call_id, index in self._open_calls.items():
            raise InvalidMessage(
                f"it comes before the result of the call {call_id!r:.80} in messages[{index}]. "
                "Add that result, or remove the call"
            )


def _sendable(reply: Message | None) -> Message | None:
    """Providers refuse a reply that is empty, or that ends in thinking."""
    while reply and reply.blocks and isinstance(reply.blocks[-1], Thinking):
        reply = replace(reply, blocks=reply.blocks[:-1])
    return reply if reply and reply.blocks else None


def _format_named(name: str) -> _Format:
    if not isinstance(name, str) or name not in _FORMATS:
        raise ConfigError(f"format={name!r} must be one of {', '.join(map(repr, _FORMATS))}.")
    return _FORMATS[name]


def _dump(value: object) -> bytes:
    """Also takes an SDK's reply objects, which people append to their history as the SDKs' own examples do."""
    from pydantic_core import PydanticSerializationError, to_json

    try:
        return to_json(value, by_alias=True, exclude_none=True)
    except PydanticSerializationError:  # The quick encoder refuses half of an emoji, which cut text often ends in.
        return clean(json.dumps(value, ensure_ascii=False, default=_sdk_object_as_json)).encode()


def _sdk_object_as_json(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.model_dump(by_alias=True, exclude_none=True)


def _as_json(given: object) -> Json:
    """A private copy, which is certain to be a JSON object that can be sent."""
    from pydantic_core import from_json

    try:
        copied = from_json(_dump(given), allow_inf_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidMessage(f"it is not plain JSON ({error})") from None
    if not isinstance(copied, dict):
        raise InvalidMessage(f"it is a {type(given).__name__}, and must be an object")
    return copied


def _digest(written: list[Json]) -> str:
    return hashlib.sha256(_dump(written)).hexdigest()[:16]
