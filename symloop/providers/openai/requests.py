"""What request bodies share on Responses and Chat Completions: options, tiers, breakpoints and content parts."""

from __future__ import annotations

import hashlib
from abc import abstractmethod
from base64 import b64encode
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from symloop.errors import ConfigError
from symloop.messages import Media, Message, Text, ToolResult, ToolSpec, json_bytes, portable_id
from symloop.models import BlockKind, Model
from symloop.providers.calls import nine_character_id
from symloop.providers.head import HeadChange
from symloop.providers.openai.options import (
    BREAK_THE_CACHE,
    REFUSED_OPTIONS,
    pin_service_tier,
    turns_implicit_cache_off,
)
from symloop.providers.wire import (
    BRIDGE_TEXT,
    Piece,
    RequestHead,
    RequestTail,
    Wire,
    checked_options,
    digests,
    members,
    nested,
)

LEAST_OUTPUT_TOKENS = 16


class OpenAIWire(Wire):
    """Each message is a whole object in one list. The last of its pieces closes it."""

    list_name: ClassVar[bytes]
    text_type: ClassVar[str]
    refused: ClassVar[Collection[str]] = ()
    """Options that this protocol refuses, besides the common ones."""

    def __init__(self, model: Model, head: RequestHead) -> None:
        super().__init__(model)
        self.is_openai = "openai_fields" in model.rules.quirks
        self.options = options = checked_options(head.options, {*REFUSED_OPTIONS, *self.refused})
        self._is_implicit_cache_off = turns_implicit_cache_off(options.pop("prompt_cache_options", None), model)
        if "thinking" in options:
            self.read_thinking(options)
        self.read_options(options, head)
        effort = options.get("reasoning_effort") or nested(options, "reasoning").get("effort")
        if effort == "none" and "no_effort_none" in model.rules.quirks:
            raise ConfigError(f'{model.name} does not take the effort "none". Its lowest is "low".')
        self.surcharges = [*self.surcharges, *pin_service_tier(options, model)]
        self.settings = digests(options, BREAK_THE_CACHE)
        output_format = options.get("response_format") or nested(options, "text").get("format")
        self.has_output_schema = isinstance(output_format, dict) and output_format.get("type") == "json_schema"
        self._own_key = options.get("prompt_cache_key")
        self._options = members({name: value for name, value in options.items() if name != "prompt_cache_key"})

        specs = self.fit(head.tools)
        start = b'{"model":' + json_bytes(model.id)
        open_tools = start + b',"tools":[' + (b'{"type":"tool_search"},' if self.adds_search_tool else b"")
        tools = [
            Piece(
                "tool",
                b"," if index else open_tools,
                json_bytes(self.tool(spec)),
                mark_at=0 if spec.defer else 1,
                label=spec.name,
                is_deferred=spec.defer,
            )
            for index, spec in enumerate(specs)
        ]
        open_list = b'%b,"%b":[' % (b"]" if tools else start, self.list_name)
        layers = self.message_pieces(
            "instructions", self.instructions_role(), [Text(text) for text in head.instructions]
        )
        self.head = tools + _after(open_list, layers)
        self._before_messages = b"," if layers else open_list

    @abstractmethod
    def read_options(self, options: dict[str, Any], head: RequestHead) -> None:
        """Check the options, and put them in this protocol's words."""

    @abstractmethod
    def tool(self, spec: ToolSpec) -> object:
        """A tool's definition in this protocol."""

    @abstractmethod
    def media(self, media: Media) -> dict[str, Any]:
        """An image or a PDF as a content part."""

    @abstractmethod
    def assistant(self, message: Message, *, is_replayed: bool) -> list[Piece]:
        """A replayed message goes back as it came. Any other is rebuilt from its text and calls."""

    @abstractmethod
    def results(self, results: Sequence[ToolResult], calls: Message | None) -> list[Piece]:
        """The results of the calls in the message `calls`."""

    @abstractmethod
    def closing_fields(self, tail: RequestTail) -> dict[str, Any]:
        """The fields that end the body: cache options, the output limit and streaming."""

    def read_thinking(self, options: dict[str, Any]) -> None:
        """OpenAI has no such field, and its models reason as their effort says. Other servers have one of their own."""
        if self.is_openai:
            if nested(options, "thinking").get("type") == "disabled":
                options.setdefault("effort", "low" if "no_effort_none" in self.model.rules.quirks else "none")
            del options["thinking"]

    def takes_tool_field(self, name: str, value: Any) -> bool:
        is_claudes_caller = name == "allowed_callers" and any("code_execution" in caller for caller in value)
        return name not in ("input_examples", "eager_input_streaming") and not is_claudes_caller

    def instructions_role(self) -> str:
        """The role of the message that carries the instructions."""
        return "system"

    def encode(
        self, message: Message, previous: Message | None, *, stale: bool, sent: Sequence[Message] = ()
    ) -> list[Piece]:
        if message.role == "assistant":
            pieces = self.assistant(message, is_replayed=message.origin == self.model.platform and not stale)
        elif change := HeadChange.in_message(message):
            pieces = [] if stale else self.change(change)
        else:
            pieces = self.results(results, previous) if (results := message.results) else []
            parts = [*self.left_over(results), *(b for b in message.blocks if isinstance(b, Media) or _has_text(b))]
            follows_user = bool(pieces) or (previous is not None and previous.role == "user")
            if parts and follows_user and "alternating_roles" in self.model.rules.quirks:
                pieces += self.assistant(Message("assistant", (Text(BRIDGE_TEXT),)), is_replayed=False)
            has_own_parts = len(results) < len(message.blocks)
            pieces += self.message_pieces("user" if has_own_parts else "tool_result", "user", parts)
        return pieces if previous else _after(self._before_messages, pieces)

    def change(self, change: HeadChange) -> list[Piece]:
        """New instructions or tools, in the middle of a conversation."""
        return self.message_pieces("user", self.instructions_role(), [Text(change.text)] if change.text else [])

    def left_over(self, results: Sequence[ToolResult]) -> list[Text | Media]:
        """What the protocol cannot carry in these results, and so follows them in a user's message."""
        return []

    def marker(self, ttl: str) -> bytes:
        return b',"prompt_cache_breakpoint":{"mode":"explicit","ttl":"%b"}' % ttl.encode()

    def tail(self, tail: RequestTail) -> bytes:
        return b"]%b%b}" % (self._options, members(self._cache_key(tail.tenant) | self.closing_fields(tail)))

    def cache_fields(self, tail: RequestTail) -> dict[str, Any]:
        """The provider's own marker would write all that follows ours, so beside them it is off unless asked for."""
        if tail.automatic:
            return {"prompt_cache_options": {"mode": "implicit", "ttl": tail.automatic}}
        return {"prompt_cache_options": {"mode": "explicit"}} if tail.is_placed or self._is_implicit_cache_off else {}

    def message_pieces(self, kind: BlockKind, role: str, parts: Sequence[Any]) -> list[Piece]:
        """A message, with a piece for each part. Where nothing is marked, text is a string, which all servers take."""
        is_plain = not self.model.rules.slots and all(isinstance(part, Text) for part in parts)
        opening = b'{"role":"%b","content":' % role.encode()
        first, between, last = (b'"', b"\\n\\n", b'"}') if is_plain else (b"[", b",", b"]}")
        pieces = []
        for number, part in enumerate(parts, 1):
            start, end = opening + first if number == 1 else between, last if number == len(parts) else b""
            data = json_bytes(part.text)[1:-1] if is_plain else json_bytes(self.part(part))
            media = (part,) if isinstance(part, Media) else ()
            mark_at = 0 if is_plain else len(end) + 1
            pieces.append(Piece(kind, b"," if number == 1 else b"", start + data + end, mark_at=mark_at, media=media))
        return pieces

    def can_mark(self, results: Sequence[ToolResult]) -> bool:
        return "tool_result" in self.model.rules.markable

    def result(
        self, fields: dict[str, Any], name: str, parts: Sequence[Text | Media], *, is_error: bool, can_mark: bool
    ) -> Piece:
        """A tool's result, under `name`. These protocols have no flag for an error, so the text says it."""
        text = "\n".join(part.text for part in parts if isinstance(part, Text))
        media = [part for part in parts if isinstance(part, Media)]
        if not media and not can_mark:
            return Piece("tool_result", b",", json_bytes({**fields, name: "Error: " * is_error + text}))
        content = [self.part(part) for part in [Text("Error:")] * is_error + list(parts or [Text("")])]
        return Piece("tool_result", b",", json_bytes({**fields, name: content}), mark_at=len(b"}]}"), media=media)

    def part(self, part: Text | Media) -> dict[str, Any]:
        """Text or media as a content part."""
        return {"type": self.text_type, "text": part.text} if isinstance(part, Text) else self.media(part)

    def call_id(self, call_id: str) -> str:
        """A tool call's id as this server takes it."""
        if "nine_character_ids" in self.model.rules.quirks:
            return nine_character_id(call_id)
        # Some open models read the tool's name from the id, so other servers get theirs back untouched.
        return portable_id(call_id) if self.is_openai or self.model.rules.slots else call_id

    def _cache_key(self, tenant: str | None) -> dict[str, Any]:
        """Different keys share no hits, so with no tenant there is none, and every conversation shares the prefix."""
        key = self._own_key
        if tenant and key:
            key = hashlib.sha256(json_bytes([tenant, key])).hexdigest()[:32]
        elif tenant and self.is_openai:
            key = tenant
        return {"prompt_cache_key": key} if key else {}


def function(spec: ToolSpec) -> dict[str, Any]:
    """The fields that describe a function on both protocols."""
    described = {"description": spec.description} if spec.description else {}
    strict = {"strict": True} if spec.strict else {}
    return {"name": spec.name, **described, "parameters": spec.schema, **strict, **spec.provider_fields}


def data_url(media: Media) -> str:
    """The file as a `data:` URL."""
    return f"data:{media.media_type};base64,{b64encode(media.data).decode()}"


def pdf_file(media: Media) -> dict[str, str]:
    """The fields that carry a PDF on both protocols."""
    return {"filename": "document.pdf", "file_data": data_url(media)}


def _has_text(block: object) -> bool:
    return isinstance(block, Text) and bool(block.text.strip())


def _after(lead: bytes, pieces: list[Piece]) -> list[Piece]:
    return [pieces[0]._replace(lead=lead + pieces[0].lead.removeprefix(b",")), *pieces[1:]] if pieces else []
