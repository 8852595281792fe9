"""What both protocols share: one object reads one request and writes its response."""

from __future__ import annotations

import binascii
import os
import time
from abc import ABC, abstractmethod
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from symloop.cache import CachePolicy
from symloop.messages import Media, Message, Text, ToolSpec, json_bytes
from symloop.results import Outcome
from symloop.server.client_request import ClientReply, ClientRequest, split_turn
from symloop.server.problems import Problem, parse_body

Json = dict[str, Any]
Content = str | list[Json] | None
OutputLimit = Annotated[int | None, Field(gt=0)]
Part = TypeVar("Part")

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
    ignored_fields: ClassVar[frozenset[str]]
    """Fields that tune the model or the provider's account. The agent's author decides those, so they are ignored."""
    no_op_values: ClassVar[Mapping[str, object]]
    """Fields that cannot be honoured, each with the value that asks for nothing."""

    def __init__(self, raw: bytes) -> None:
        self.body = parse_body(self.body_type, raw)
        extra = {name: value for name, value in (self.body.model_extra or {}).items() if value is not None}
        self.ignored = sorted(extra.keys() & self.ignored_fields)
        for name, value in extra.items():
            if name not in self.ignored_fields and value != self.no_op_values.get(name):
                raise Problem(400, f"{name:.100}: This server does not support that field. Leave it out.")
        self.id = os.urandom(12).hex()
        self.created = int(time.time())

    @abstractmethod
    def read_request(self) -> ClientRequest:
        """Translate the body, or raise a 400 that names the field at fault."""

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
        self, *, system: Sequence[str], tools: Sequence[ToolSpec], messages: list[Message], limit: int | None
    ) -> ClientRequest:
        history, new_input = split_turn(messages)
        return ClientRequest(
            agent=self.body.model,
            system=tuple(system),
            tools=tools,
            history=history,
            new_input=new_input,
            max_output_tokens=limit,
            cache=self.body.cache,
        )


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


def tool_spec(name: str, description: object, schema: object, where: str) -> ToolSpec:
    """Check and build the definition of a client's tool."""
    if not (isinstance(description, str | None) and isinstance(schema, dict | None)):
        raise Problem(400, f"{where}: A tool's description must be a string, and its schema an object.")
    return ToolSpec(name, description or "", schema or {"type": "object", "properties": {}})


def unsupported(where: str, expected: str) -> Problem:
    """A 400 for the part at `where`, which says what to send instead."""
    return Problem(400, f"{where}: This is incomplete, or of a kind that this server does not take. Send {expected}.")


def event(data: object, name: str = "") -> bytes:
    """One server-sent event."""
    return (b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % json_bytes(data)
