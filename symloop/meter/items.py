"""The items of a request, with no text. An *item* is one message, or a whole field of tools or instructions."""

from __future__ import annotations

from hashlib import sha256
from typing import Any

from msgspec import Struct

from symloop.meter.body import MARKER_FIELDS, encode
from symloop.meter.held import Reference, ids_in
from symloop.meter.sizes import BUILT_IN_TOOL_TOKENS, is_built_in, is_hosted, nested_parts, size_of
from symloop.metering import least_tokens
from symloop.models import BlockKind, Model

MAX_LABEL_CHARS = 128

# A part with no other field has no marker, file or tool in it. Nearly all are such, and need no closer look.
_PLAIN_FIELDS = frozenset(
    ("type", "text", "id", "name", "input", "arguments", "function", "call_id", "tool_use_id", "content", "is_error")
)
_ALWAYS_IN_THE_PROMPT = ("instructions", "user", "tool_result")


class ItemBlock(Struct, frozen=True, gc=False):
    """One block of an item."""

    kind: BlockKind
    digest: bytes
    """The same with or without a marker, and for a string as for the one text part that it stands for."""
    guess_tokens: int
    slot: int | None = None
    """Which of the item's parts would carry its marker; None where none may."""
    marker_ttls: tuple[str, ...] = ()
    """One for each marker that the client has put in it. A marker that names no TTL has an empty one."""
    label: str = ""


class Item(Struct, frozen=True, gc=False):
    """What the meter needs to know of an item."""

    digest: bytes
    blocks: tuple[ItemBlock, ...]
    bound_tokens: int
    least_tokens: int = 0
    content_field: str | None = None
    """The field that has its parts; None if it is itself their list."""
    is_instructions: bool = False
    """Whether it counts as instructions, provided that no other message comes before it."""
    is_from_model: bool = False
    is_marked: bool = False
    has_document: bool = False
    has_deferred_tools: bool = False
    hosted_tools: tuple[str, ...] = ()
    references: tuple[Reference, ...] = ()
    call_ids: tuple[str, ...] = ()


class ItemBuilder:
    """Takes an item's blocks one by one. The `envelope` is the rest of a message, such as its role."""

    def __init__(self, model: Model, envelope: dict[str, Any]) -> None:
        self.tools: list[dict[str, Any]] = []
        self.references: list[Reference] = []
        self._rules, self._envelope = model.rules, encode(envelope)
        self._may_be_cleared = "clear_at" in envelope
        self._blocks: list[ItemBlock] = []
        self._call_ids: list[str] = []
        self._bound_tokens, self._least_tokens = len(self._envelope), 0
        self._has_document = self._is_marked = False

    def add(self, kind: BlockKind, value: Any, slot: int | None = None, *, label: str = "") -> None:
        """Add a block, which is a part or a list of parts. Its markers are taken off it."""
        parts = nested_parts(value)
        unusual = [part for part in parts if not _PLAIN_FIELDS.issuperset(part)]
        ttls: tuple[str, ...] = ()
        for part in unusual:
            if found := self._look_into(part):
                ttls += found
                # One inside a part, as in a tool result's content, is not the same as a marker on that part.
                slot = slot if part is value or isinstance(value, list) else None
        encoded = encode(value)
        size = size_of(unusual, len(encoded), self._rules)
        guess_tokens = 0 if kind == "tool" and value.get("defer_loading") else size.guess
        digest = sha256(self._envelope + encoded).digest()[:16]
        self._blocks.append(ItemBlock(kind, digest, guess_tokens, slot=slot, marker_ttls=ttls, label=label))
        self._bound_tokens += size.bound
        self._has_document |= size.has_document
        if kind == "tool_use":
            self._call_ids.append(str(value.get("call_id") or value.get("id"))[:MAX_LABEL_CHARS])
        elif kind in _ALWAYS_IN_THE_PROMPT and not self._may_be_cleared:
            for part in parts:
                self._least_tokens += least_tokens(text) if isinstance(text := part.get("text"), str) else 0

    def item(
        self, content_field: str | None = None, *, is_instructions: bool = False, is_from_model: bool = False
    ) -> Item:
        """The item that the blocks make."""
        tools, hosted_tools, has_deferred_tools = self.tools, list[str](), False
        for tool in tools:
            self._bound_tokens += BUILT_IN_TOOL_TOKENS * is_built_in(tool)
            hosted_tools += [str(tool["type"])[:MAX_LABEL_CHARS]] if is_hosted(tool) else []
            has_deferred_tools |= bool(tool.get("defer_loading"))
        return Item(
            digest=sha256(b"".join([self._envelope, *[block.digest for block in self._blocks]])).digest()[:16],
            blocks=tuple(self._blocks),
            bound_tokens=self._bound_tokens,
            least_tokens=self._least_tokens,
            content_field=content_field,
            is_instructions=is_instructions,
            is_from_model=is_from_model,
            is_marked=self._is_marked,
            has_document=self._has_document,
            has_deferred_tools=has_deferred_tools,
            hosted_tools=tuple(hosted_tools),
            references=tuple(self.references),
            call_ids=tuple(self._call_ids),
        )

    def _look_into(self, part: dict[str, Any]) -> tuple[str, ...]:
        """Note the ids that a part names and the tools that it declares. Returns the TTLs of its markers."""
        self.references += map(Reference, ids_in(part))
        for name in ("definition", "tools", "add", "replace"):
            declared = part.get(name)
            tools = [declared] if name == "definition" else declared if isinstance(declared, list) else []
            self.tools += [tool for tool in tools if isinstance(tool, dict)]
        markers = [marker for name in MARKER_FIELDS if isinstance(marker := part.pop(name, None), dict)]
        self._is_marked |= bool(markers)
        return tuple([str(marker.get("ttl") or "")[:8] for marker in markers])
