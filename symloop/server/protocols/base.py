"""What both protocols share: one object reads one request and writes its response."""

from __future__ import annotations

import binascii
import os
import time
from abc import ABC, abstractmethod
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Annotated, Any, ClassVar, Generic, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field

from symloop.cache import CachePolicy
from symloop.messages import Media, Message, Text, ToolResult, ToolSpec, json_bytes
from symloop.results import Outcome
from symloop.server import limits
from symloop.server.client_request import ClientReply, ClientRequest, split_turn
from symloop.server.output_format import OutputFormat
from symloop.server.problems import Problem, parse_body

Json = dict[str, Any]
Content = str | list[Json] | None
OutputLimit = Annotated[int | None, Field(gt=0)]
Part = TypeVar("Part")

_MAX_IGNORED_NAMES = 30
_READ_MESSAGE_FIELDS = {"role", "content", "tool_calls", "tool_call_id"}
_READ_BLOCK_FIELDS = {"type", "text", "source", "image_url", "file", "id", "name", "input"}
_READ_BLOCK_FIELDS |= {"tool_use_id", "content", "is_error"}

CUT_SHORT = (Outcome.TRUNCATED, Outcome.MAX_STEPS, Outcome.BUDGET_EXHAUSTED)


class CacheOverride(BaseModel):
    """The fields with which one request overrides the caching preferences."""

    model_config = ConfigDict(strict=True, extra="forbid")

    prompt_caching_enabled: bool | None = None
    prompt_caching_strategy: str | None = None
    prompt_caching_ttl: str | None = None

    @property
    def cache(self) -> CachePolicy:
        """The fields as a policy."""
        return CachePolicy(
            self.prompt_caching_strategy, ttl=self.prompt_caching_ttl, enabled=self.prompt_caching_enabled
        )


class Body(CacheOverride):
    """The fields that both protocols' requests have."""

    model_config = ConfigDict(extra="allow")

    model: str
    messages: list[Json]
    tools: list[Json] | None = None
    stream: bool | None = None
    max_tokens: OutputLimit = None


BodyType = TypeVar("BodyType", bound=Body)


class Protocol(ABC, Generic[BodyType]):
    """Reads one request in a provider's format, and writes its response in that format."""

    body_type: type[BodyType]
    platforms: ClassVar[frozenset[str]]
    """Those whose models understand the further fields of this protocol's tools."""
    ignored_fields: ClassVar[frozenset[str]]
    """Fields that tune the model or the provider's account. The agent's author decides those, so they are ignored."""
    no_op_values: ClassVar[Mapping[str, object]]
    """Fields that cannot be honoured, each with the value that asks for nothing."""

    def __init__(self, raw: bytes) -> None:
        limits.check_json_values(raw)
        self.body = body = parse_body(self.body_type, raw)
        limits.check_count(len(body.messages), limits.MAX_MESSAGES, "messages")
        limits.check_count(len(body.tools or ()), limits.MAX_TOOLS, "tools")
        extra = {name: value for name, value in (self.body.model_extra or {}).items() if value is not None}
        self.ignored = {*(extra.keys() & self.ignored_fields), *_unread_fields(body.messages)}
        """The fields of the request that do not reach the model."""
        for name, value in extra.items():
            if name not in self.ignored_fields and value != self.no_op_values.get(name):
                raise Problem(400, f"{name:.100}: This server does not support that field. Leave it out.")
        self.id = os.urandom(12).hex()
        self.created = int(time.time())

    @property
    def headers(self) -> dict[str, str]:
        """The headers of a successful response, once the request has been read."""
        names = [quote(name[:60]) for name in sorted(self.ignored)[:_MAX_IGNORED_NAMES]]
        return {"x-symloop-ignored": ", ".join(names)} if names else {}

    @abstractmethod
    def read_request(self, platforms: Set[str]) -> ClientRequest:
        """Translate the body for an agent with models on these platforms, or raise a 400 that names the bad field."""

    @abstractmethod
    def response_body(self, reply: ClientReply) -> Json:
        """The body of a response that is not streamed."""

    @abstractmethod
    def first_event(self) -> bytes:
        """What a stream starts with."""

    @abstractmethod
    def text_event(self, text: str) -> bytes:
        """A piece of the reply's text, for a stream."""

    @abstractmethod
    def last_events(self, reply: ClientReply) -> bytes:
        """What a stream ends with: tool calls, the stop reason and the usage."""

    @staticmethod
    @abstractmethod
    def error_body(problem: Problem) -> Json:
        """The body of an error response."""

    @abstractmethod
    def error_event(self, problem: Problem) -> bytes:
        """What ends a stream that fails after it has begun."""

    def _request(
        self,
        *,
        system: Sequence[str],
        tools: Sequence[ToolSpec],
        messages: list[Message],
        limit: int | None,
        output_format: OutputFormat | None,
    ) -> ClientRequest:
        blocks = len(system) + sum(len(message.blocks) for message in messages)
        limits.check_count(blocks, limits.MAX_BLOCKS, "blocks of content")
        history, new_input = split_turn(messages)
        return ClientRequest(
            agent=self.body.model,
            system=tuple(system),
            tools=tools,
            history=history,
            new_input=new_input,
            max_output_tokens=limit,
            output_format=output_format,
            cache=self.body.cache,
        )

    def _tool_spec(self, definition: Json, where: str, *, schema_field: str, platforms: Set[str]) -> ToolSpec:
        """A client's tool. Fields that only this protocol has are kept if every model of the agent understands them."""
        fields = {name: value for name, value in definition.items() if value is not None and name != "type"}
        name, description = fields.pop("name"), fields.pop("description", "")
        schema, strict = fields.pop(schema_field, {}), fields.pop("strict", False)
        if not (isinstance(description, str) and isinstance(schema, dict) and isinstance(strict, bool)):
            raise Problem(400, f"{where}: A tool's description must be a string, its schema an object, strict a flag.")
        ignored = fields.keys() & {"cache_control"} if platforms <= self.platforms else fields.keys()
        self.ignored |= {f"tools.{field}" for field in ignored}
        kept = {field: value for field, value in fields.items() if field not in ignored}
        schema = schema or {"type": "object", "properties": {}}
        return ToolSpec(name, description, schema, strict=strict, provider_fields=kept)


def _unread_fields(messages: Sequence[Json]) -> Iterator[str]:
    """The fields of messages and of their blocks that have a value, and that a session has no place for."""
    for message in messages:
        yield from (f"messages.{name}" for name in message.keys() - _READ_MESSAGE_FIELDS if message[name])
        for block in content if isinstance(content := message.get("content"), list) else ():
            if isinstance(block, dict):
                yield from (f"messages.content.{name}" for name in block.keys() - _READ_BLOCK_FIELDS if block[name])


def tool_rules(tools: Sequence[ToolSpec], choice: str, name: str | None, one_at_a_time: bool) -> list[str]:
    """A tool choice as an instruction. It is asked for and never forced, since current models refuse to be forced."""
    if name is not None and name not in [tool.name for tool in tools]:
        raise Problem(400, f"tool_choice: There is no tool named {name!r:.100} in tools.")
    must = f"Reply by calling {f'the tool {name}' if name else 'a tool'}, never with text alone."
    rules = {"auto": [], "none": ["Do not call any tool now."], "required": [must]}[choice]
    return rules + ["Call at most one tool in each reply."] * one_at_a_time if tools else []


def read_each(items: Content, where: str, read: Callable[[Json, str], Part | None]) -> Iterator[Part]:
    """Read a list of objects, or a string as one text block. Providers reject blank text, so that is left out."""
    if not isinstance(items, str | list | None):
        raise Problem(400, f"{where}: This must be a string or a list.")
    for index, item in enumerate([{"type": "text", "text": items}] if isinstance(items, str) else items or ()):
        part = read(item, f"{where}.{index}")
        if part is not None and not (isinstance(part, Text) and not part.text.strip()):
            yield part


def read_text(block: Json, where: str) -> Text:
    """Read a block that must be text."""
    match block:
        case {"type": "text", "text": str(text)}:
            return Text(text)
    raise unsupported(where, "text")


def read_media(data: str, media_type: str, where: str) -> Media:
    """Read an image or a PDF from base64."""
    try:
        return Media(b64decode(data, validate=True), media_type)
    except (binascii.Error, ValueError) as error:
        raise Problem(400, f"{where}: {error}") from None


def tool_result(call_id: str, content: Iterable[Text | Media], *, is_error: bool = False) -> ToolResult:
    """A client's tool result, whole. Providers reject an empty one, so that says in words that it is empty."""
    return ToolResult(call_id, tuple(content) or (Text("(no output)"),), is_error)


def unsupported(where: str, expected: str) -> Problem:
    """A 400 for the part at `where`, which says what to send instead."""
    return Problem(400, f"{where}: This is incomplete, or of a kind that this server does not take. Send {expected}.")


def event(data: object, name: str = "") -> bytes:
    """One server-sent event."""
    return (b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % json_bytes(data)
