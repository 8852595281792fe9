"""Turning a conversation into a request body, a block at a time.

A body is its pieces and a tail, joined. Earlier pieces never change, so each is encoded once.
"""

from __future__ import annotations

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from symloop.errors import ConfigError
from symloop.messages import Media, Message, ToolSpec, json_bytes
from symloop.models import BlockKind, Model


@dataclass(frozen=True, slots=True)
class RequestHead:
    """All of a request that comes before the conversation."""

    instructions: Sequence[str]
    tools: Sequence[ToolSpec]
    options: Mapping[str, Any]


class Piece(NamedTuple):
    """One block of a request, such as a tool or a part of a message, as the bytes that are sent."""

    kind: BlockKind
    lead: bytes
    """The JSON between the piece before and this one."""
    data: bytes
    mark_at: int = 0
    """How far from the end of `data` a cache marker goes; 0 where none may."""
    media: Sequence[Media] = ()
    """The images and PDFs inside `data`, whose tokens do not follow from their bytes."""
    label: str = ""
    """A tool's name, for reports of what changed."""


class RequestTail(NamedTuple):
    """What can differ between two requests with the same pieces."""

    last: Message
    """The last message that has any pieces."""
    output_tokens: int
    streamed: bool
    automatic: str | None
    """The TTL of the top-level marker, if there is one."""
    is_placed: bool
    """Whether the markers, even if there are none, are all that should be cached."""
    conversation: str
    """Stable for a session and free of users' text, for providers that route by it."""
    tenant: str | None
    """Stable for a tenant, where users have one, for providers that can keep caches apart."""


class Wire(ABC):
    """One protocol's encoding, for one model and head. It does no I/O."""

    head: Sequence[Piece]
    """Tools, then instructions, in the head's order: one piece each."""
    options: Mapping[str, Any]
    """The options as they are sent."""
    settings: Mapping[str, str]
    """Digests of the options whose change loses the cache."""
    own_automatic: str | None = None
    """The TTL of a top-level marker that the caller put in the options."""
    surcharges: Sequence[str] = ()
    """The names, in `Prices.surcharges`, of the price factors that the options may bring."""
    headers: Mapping[str, str] = {}
    has_output_schema: bool = False
    """Whether the options give the reply a JSON schema, which the provider explains to the model at our cost."""
    min_output_tokens: int = 1
    """The lowest output limit that the provider takes with these options."""
    refresh_output_tokens: int | None = None
    """The output limit of a keep-alive; None when these settings allow no cheap one."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @abstractmethod
    def encode(self, message: Message, previous: Message | None, *, stale: bool) -> list[Piece]:
        """The pieces of a message. A stale one is from an earlier epoch, and loses its thinking."""

    @abstractmethod
    def marker(self, ttl: str) -> bytes:
        """What is inserted into a piece to mark it."""

    @abstractmethod
    def tail(self, tail: RequestTail) -> bytes:
        """Closes the last message and the body."""


def members(fields: Mapping[str, Any]) -> bytes:
    """The fields as the inside of a JSON object, each after a comma."""
    return b"," + json_bytes(fields)[1:-1] if fields else b""


def checked_options(options: Mapping[str, Any], refused: Collection[str]) -> dict[str, Any]:
    """A private copy of the options, which must be JSON and must leave the hold true."""
    if found := sorted(name for name in options if name in refused or name.startswith("extra_")):
        raise ConfigError(
            f"options cannot set {', '.join(found)}: that would change the model, input, tools, output limit or "
            "number of calls after the cost was reserved. Use the agent's model, instructions, tools, cache and "
            "max_output_tokens."
        )
    try:
        return dict(json.loads(json.dumps({k: v for k, v in options.items() if v is not None}, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"options must be plain JSON values: {error}.") from error


def digests(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """A short hash of each of these options that is set."""
    return {
        name: hashlib.sha256(json.dumps(options[name], sort_keys=True).encode()).hexdigest()[:8]
        for name in names
        if name in options
    }


def nested(options: Mapping[str, Any], name: str) -> dict[str, Any]:
    """An option that is an object."""
    value = options.get(name, {})
    if not isinstance(value, dict):
        raise ConfigError(f"The option {name}={value!r} must be a dict.")
    return value


def portable_id(call_id: str) -> str:
    """A tool call's id as both Claude and GPT accept it. Other servers' ids can be longer, or hold any character."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id):
        return call_id
    return "call_" + hashlib.sha256(json_bytes(call_id)).hexdigest()[:24]


def cache_control(ttl: str) -> bytes:
    """Claude's cache marker, as a field to add to a JSON object."""
    return b',"cache_control":{"type":"ephemeral"%b}' % (b"" if ttl == "5m" else b',"ttl":"%b"' % ttl.encode())


def unpriced(option: str, model: Model) -> ConfigError:
    """The error for an option that may change the price by an unknown amount."""
    return ConfigError(f"The price of {option} on {model.name} is unknown. Remove that option.")


def ttl_of(cache_control: object) -> str:
    """The TTL of a marker that the caller wrote."""
    match cache_control:
        case {"type": "ephemeral", **rest} if rest.keys() <= {"ttl"}:
            return str(rest.get("ttl", "5m"))
    raise ConfigError(f'cache_control={cache_control!r} must be {{"type": "ephemeral"}}, with an optional "ttl".')
