"""Turning a conversation into a request body, a block at a time.

A body is its pieces and a tail, joined. Earlier pieces never change, so each is encoded once.
"""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from symloop.errors import ConfigError
from symloop.messages import Media, Message, ToolSpec, json_bytes
from symloop.models import BlockKind, Model
from symloop.providers.head import HeadChange
from symloop.providers.head import RequestHead as RequestHead
from symloop.tools import fit_tools

BRIDGE_TEXT = "Noted."
"""The whole of a turn that we insert where a provider does not allow two roles to follow each other."""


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
    is_deferred: bool = False
    """Whether it is a tool that is sent but stays out of the prompt until the model searches for it."""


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
    sent: Sequence[Message] = ()
    """Every message that has any pieces, oldest first."""


@dataclass(slots=True)
class Lessons:
    """What an endpoint has been seen to refuse. The wires of one account and model share it."""

    refused_refresh_limits: set[int] = field(default_factory=set)
    refuses_changes: bool = False
    expired_containers: deque[str] = field(default_factory=lambda: deque(maxlen=1000))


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
    refresh_limits: Sequence[int] = ()
    """The output limits that a keep-alive can have, cheapest first. Empty when these settings allow no cheap one."""
    adds_search_tool: bool = False
    """Whether the tool that does so is ours to declare. It goes in the lead of the first piece."""
    _head_only: frozenset[str] = frozenset()

    def __init__(self, model: Model) -> None:
        self.model = model
        self.lessons = Lessons()
        self.notices: list[tuple[str, str]] = []
        """A code and a message for each thing in the head that this provider cannot honour."""

    @property
    def refresh_output_tokens(self) -> int | None:
        """The output limit of a keep-alive; None when there is no cheap one that the provider takes."""
        return next((limit for limit in self.refresh_limits if limit not in self.lessons.refused_refresh_limits), None)

    def refresh_was_refused(self, output_tokens: int) -> None:
        """Learn that the provider takes no keep-alive with this output limit."""
        self.lessons.refused_refresh_limits.add(output_tokens)

    def has_pending_provider_call(self, sent: Sequence[Message]) -> bool:
        """Whether sending these messages would make the provider run one of its own tools, which is still open."""
        return False

    def can_append(self, change: HeadChange) -> bool:
        """Whether this model takes the change as a message. Deferred and built-in tools can only be in the head."""
        rules = self.model.rules
        if self.lessons.refuses_changes or (change.instructions is not None and not rules.appends_instructions):
            return False
        if any(spec.native or spec.defer for spec in change.added) or self._head_only.intersection(change.removed):
            return False
        return rules.appends_tools or not (change.added or change.removed)

    def fit(self, tools: Sequence[ToolSpec]) -> Sequence[ToolSpec]:
        """The head's tools as this model takes them. It also notes whether any is deferred."""
        tools = [_with_defer_flag(spec) for spec in tools]
        deferred = sum(spec.defer for spec in tools)
        if deferred and not self.model.rules.tool_search:
            message = f"{self.model.name} has no tool search, so its {deferred} deferred tools are declared as usual."
            self.notices.append(("no_tool_search", message))
            tools = [replace(spec, defer=False) for spec in tools]
        elif deferred:
            self.adds_search_tool = not any(
                (spec.native or {}).get("type", "").startswith("tool_search") for spec in tools
            )
        self._head_only = frozenset(spec.name for spec in tools if spec.native or spec.defer)
        return self.fit_definitions(tools)

    def fit_definitions(self, tools: Sequence[ToolSpec]) -> Sequence[ToolSpec]:
        """The tools with schemas and fields that this model takes, with a notice of any field that is left out."""
        fitted, left_out = [], set[str]()
        for spec in tools:
            kept = {name: value for name, value in spec.provider_fields.items() if self.takes_tool_field(name, value)}
            left_out |= spec.provider_fields.keys() - kept.keys()
            fitted.append(spec if len(kept) == len(spec.provider_fields) else replace(spec, provider_fields=kept))
        if names := ", ".join(sorted(left_out)):
            message = f"{self.model.name} does not take the tool fields {names}, so they are left out."
            self.notices.append(("tool_fields_left_out", message))
        return fit_tools(fitted, self.model.rules)

    def takes_tool_field(self, name: str, value: Any) -> bool:
        """False for a field of `ToolSpec.provider_fields` that belongs to another protocol."""
        return True

    @abstractmethod
    def encode(
        self, message: Message, previous: Message | None, *, stale: bool, sent: Sequence[Message] = ()
    ) -> list[Piece]:
        """The pieces of a message. A stale one is from an earlier epoch, and loses its thinking.

        `sent` is every earlier message that has any pieces, and `previous` is the last of them.
        """

    @abstractmethod
    def marker(self, ttl: str) -> bytes:
        """What is inserted into a piece to mark it."""

    @abstractmethod
    def tail(self, tail: RequestTail) -> bytes:
        """Closes the last message and the body."""


def _with_defer_flag(spec: ToolSpec) -> ToolSpec:
    """The spec with `defer` set, if its definition asks for that in the provider's words."""
    if "defer_loading" in spec.provider_fields:
        fields = dict(spec.provider_fields)
        return replace(spec, defer=bool(fields.pop("defer_loading")) or spec.defer, provider_fields=fields)
    return replace(spec, defer=True) if (spec.native or {}).get("defer_loading") else spec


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


def cache_control(ttl: str) -> bytes:
    """Claude's cache marker, as a field to add to a JSON object."""
    return b',"cache_control":{"type":"ephemeral"%b}' % (b"" if ttl == "5m" else b',"ttl":"%b"' % ttl.encode())


def unpriced(option: str, model: Model) -> ConfigError:
    """The error for an option that may change the price by an unknown amount."""
    way_out = ", or give its price with Prices.per_million(..., tiers={...})" if "tier" in option else ""
    return ConfigError(f"The price of {option} on {model.name} is unknown. Remove that option{way_out}.")


def ttl_of(cache_control: object) -> str:
    """The TTL of a marker that the caller wrote."""
    match cache_control:
        case {"type": "ephemeral", **rest} if rest.keys() <= {"ttl"}:
            return str(rest.get("ttl", "5m"))
    raise ConfigError(f'cache_control={cache_control!r} must be {{"type": "ephemeral"}}, with an optional "ttl".')
