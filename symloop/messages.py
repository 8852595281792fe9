"""A conversation in no provider's words. Each reply remembers who made it, so it can be replayed exactly."""

from __future__ import annotations

import hashlib
import json
import mimetypes
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from symloop.errors import ConfigError
from symloop.usage import Usage

_FIRST_BYTES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}
MEDIA_TYPES = tuple(_FIRST_BYTES)
MAX_MEDIA_BYTES = 50 * 2**20

Purpose = Literal["step", "closing", "summary", "refresh"]
"""Why a model is called: for the next reply, a last answer as the budget ends, a summary, or a keep-alive."""

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
"""A value as compact JSON text."""


def json_bytes(value: object) -> bytes:
    """A value as compact JSON in UTF-8."""
    return to_json(value).encode(errors="replace")


def clean(text: str) -> str:
    """Replace lone surrogates, which no provider accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def portable_id(call_id: str) -> str:
    """A tool call's id as both Claude and GPT accept it. Other servers' ids can be longer, or hold any character."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id):
        return call_id
    return "call_" + hashlib.sha256(json_bytes(call_id)).hexdigest()[:24]


def media_type_of(data: bytes) -> str | None:
    """The type of an image or a PDF, read from its first bytes. None for anything that models cannot read."""
    return next((media_type for media_type, start in _FIRST_BYTES.items() if re.match(start, data)), None)


@dataclass(frozen=True, slots=True)
class Text:
    """Words that a person, a model or a tool wrote."""

    text: str
    native: str | None = field(default=None, repr=False)
    """The block as its provider sent it, in JSON, where that says more than the other fields."""


@dataclass(frozen=True, slots=True)
class Media:
    """An image or a PDF. Its type is read from its bytes, and `media_type` counts only where they do not tell."""

    data: bytes = field(repr=False)
    media_type: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes) or not 0 < len(self.data) <= MAX_MEDIA_BYTES:
            raise ConfigError(f"Media data must be bytes, from 1 byte to {MAX_MEDIA_BYTES >> 20} MiB.")
        # Files are often misnamed, and Claude refuses a type that does not match the bytes.
        object.__setattr__(self, "media_type", media_type_of(self.data) or self.media_type)
        if self.media_type not in MEDIA_TYPES:
            shown = repr(self.media_type) if self.media_type else "this data"
            raise ConfigError(f"Models cannot read {shown}. Use one of {', '.join(MEDIA_TYPES)}.")

    @classmethod
    def from_path(cls, path: str | PathLike[str]) -> Media:
        """Read an image or a PDF from a file."""
        path = Path(path)
        with path.open("rb") as file:
            return cls(file.read(MAX_MEDIA_BYTES + 1), mimetypes.guess_type(path.name)[0] or path.name)

    @property
    def is_image(self) -> bool:
        """False for a PDF."""
        return self.media_type.startswith("image/")


@dataclass(frozen=True, slots=True)
class Thinking:
    """Reasoning, readable or not. It is valid only for the model and the prefix that produced it."""

    text: str
    native: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Opaque:
    """A block that only its provider understands."""

    native: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool. The arguments are kept as it wrote them, so they may not be valid JSON."""

    id: str
    name: str
    arguments_json: str
    native: str | None = field(default=None, repr=False)

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments; none if the model did not write a JSON object."""
        try:
            parsed = json.loads(self.arguments_json)
        except (ValueError, RecursionError):
            return {}
        return parsed if isinstance(parsed, dict) else {}


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What the model is told of the call with the id `call_id`."""

    call_id: str
    content: tuple[Text | Media, ...]
    is_error: bool = False
    uncut: str | None = field(default=None, repr=False)
    """The whole text, where the model sees only a part."""

    @classmethod
    def error(cls, call: ToolCall, text: str) -> ToolResult:
        """A result that tells the model why its call failed."""
        return cls(call.id, (Text(text),), is_error=True)

    @property
    def text(self) -> str:
        """The text that the model sees, without any images or documents."""
        return "\n".join(part.text for part in self.content if isinstance(part, Text))


Block = Text | Media | Thinking | Opaque | ToolCall | ToolResult
"""One part of a message."""


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation. Tool results are sent in the user's role."""

    role: Literal["user", "assistant"]
    blocks: tuple[Block, ...]
    origin: str | None = None
    """The platform whose model wrote it. A block's `native` form is sent back only to that platform."""
    output_tokens: int = 0
    """The output tokens that the provider counted for it. Hidden reasoning can make them far more than its text."""
    container: str | None = None
    """The provider's code container that this reply ran in. Later requests name it."""
    source: str | None = field(default=None, repr=False, compare=False)
    """For an imported message, its original JSON where an export would otherwise differ. It is never sent."""

    @classmethod
    def user(cls, text: str) -> Message:
        """A message of plain text from the user."""
        return cls("user", (Text(text),))

    @classmethod
    def note(cls, text: str) -> Message:
        """Something that we tell the model, in the user's role."""
        return cls("user", (Text(text),), origin="symloop")

    @property
    def is_note(self) -> bool:
        """Whether symloop wrote it, and not the user."""
        return self.origin == "symloop"

    @property
    def text(self) -> str:
        """All of its text, without thinking or tool results."""
        return "".join(block.text for block in self.blocks if isinstance(block, Text))

    @property
    def calls(self) -> list[ToolCall]:
        """Its tool calls, in order."""
        return [block for block in self.blocks if isinstance(block, ToolCall)]

    @property
    def results(self) -> list[ToolResult]:
        """Its tool results, in order."""
        return [block for block in self.blocks if isinstance(block, ToolResult)]


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as the model is told of it."""

    name: str
    description: str
    schema: Mapping[str, Any]
    native: Mapping[str, Any] | None = None
    """The whole definition of one of the provider's built-in tools. It is sent as it is."""
    defer: bool = False
    """Keep the definition out of the prompt until the model finds it through the provider's tool search."""
    strict: bool = False
    """Ask the provider to make the arguments match the schema exactly."""
    provider_fields: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the definition, such as `input_examples`. They are sent as they are."""
    prefers_strict: bool = False
    """Be strict where both the provider and the schema allow it. Fitting the tool to a provider decides."""
    runs_on_client: bool = False
    """True for a built-in tool that the provider defines but does not run, such as Claude's `bash`."""

    @property
    def runs_at_provider(self) -> bool:
        """Whether the provider runs it, and may charge for that, as for web search."""
        return bool(self.native) and not self.runs_on_client


class Stop(StrEnum):
    """Why a reply ended."""

    END = "end"
    TOOL_USE = "tool_use"
    PAUSED = "paused"
    OUTPUT_LIMIT = "output_limit"
    CONTEXT_FULL = "context_full"
    REFUSED = "refused"
    INVALID = "invalid"
    BUDGET = "budget"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Reply:
    """What one call of a model gave: the message, why it ended, and the tokens that it used."""

    message: Message
    stop: Stop
    usage: Usage | None = None
    billed: bool = True
    """False where the provider reports usage but waives it, as for most refusals before any output."""
    refusal_category: str | None = None
    """The provider's label for why it refused, such as `cyber`."""
    refusal_explanation: str | None = None
    """The provider's own words on why it refused."""
    response_id: str | None = None
    """The provider's id for this response."""
    response_model: str | None = None
    """The model that the provider says answered, which can be more exact than the name that was asked for."""
