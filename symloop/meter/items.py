"""Reading the items of a request into blocks that hold no text.

An *item* is one message, or a whole field of tools or instructions. Clients send their history again with each request,
so an item is read once, and is then known by the hash of its bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec import Raw

from symloop.meter.apis import MESSAGES, Api
from symloop.meter.body import MARKER_FIELDS, decode, encode
from symloop.meter.held import Reference, ids_in, reference_to_item
from symloop.meter.sizes import BUILT_IN_TOOL_TOKENS, is_built_in, is_hosted, nested_parts, size_of
from symloop.metering import least_tokens
from symloop.models import BlockKind, Model

MAX_REMEMBERED_BLOCKS = 40_000
MAX_LABEL_CHARS = 128

_CLAUDE_KINDS: dict[str, BlockKind] = {
    "tool_use": "tool_use",
    "tool_result": "tool_result",
    "thinking": "thinking",
    "redacted_thinking": "thinking",
}
_USER_PARTS = ("text", "image", "document", "search_result", "tool_addition", "tool_removal", "image_url", "file")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")


class ItemBlock(NamedTuple):
    """One block of an item."""

    kind: BlockKind
    digest: bytes
    """The same with or without a marker, and for a string as for the one text part that it stands for."""
    guess_tokens: int
    slot: int | None
    """Which of the item's parts would carry its marker; None where none may."""
    marker_ttls: tuple[str, ...]
    """One for each marker that the client has put in it. A marker that names no TTL has an empty one."""
    label: str


class Item(NamedTuple):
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


class _Found(NamedTuple):
    kind: BlockKind
    value: Any
    slot: int | None = None


class ItemReader:
    """Reads items, and remembers a bounded number of them. Any thread may use it."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, bytes], Item] = {}
        self._blocks = 0

    def read(self, raws: Iterable[Raw], *, field: str, api: Api, model: Model) -> list[Item]:
        """The items in one field of a request."""
        known, place = self._known, f"{field} {model.name}"
        return [
            known.get(key := (place, sha256(raw).digest())) or self._remember(key, _read(raw, field, api, model))
            for raw in raws
        ]

    def _remember(self, key: tuple[object, bytes], item: Item) -> Item:
        self._blocks += 1 + len(item.blocks) + len(item.references)
        if self._blocks > MAX_REMEMBERED_BLOCKS:  # Forgetting costs only the time to read them again.
            self._known, self._blocks = {}, 0
        else:
            self._known[key] = item
        return item


def _read(raw: Raw, field: str, api: Api, model: Model) -> Item:
    value = decode(raw)
    if field in ("tools", "functions"):
        tools = [_Found("tool", tool, None if tool.get("defer_loading") else slot) for slot, tool in enumerate(value)]
        return _item(tools, {}, model, tools=value)
    if field != api.list_field:
        layers = _parts(value, api)
        found = [_Found("instructions", part, _slot(n, part) if api is MESSAGES else None) for n, part in layers]
        return _item(found, {}, model)
    if isinstance(value, str):  # The whole `input` of a Responses request.
        return _item([_Found("user", part) for _, part in _parts(value, api)], {"role": "user"}, model)
    return _read_message(value, api, model)


def _read_message(message: dict[str, Any], api: Api, model: Model) -> Item:
    kind, role = str(message.get("type") or "message"), message.get("role")
    content_field = "output" if kind in _RESULTS else "content"
    envelope = {name: value for name, value in message.items() if name not in (content_field, "tool_calls")}
    if kind in _RESULTS or role in ("tool", "function"):
        parts = [part for _, part in _parts(message.get(content_field), api)]
        found = [_Found("tool_result", parts, _slot(len(parts) - 1, parts[-1]) if parts else None)]
    elif kind == "message" and role:
        found = [*_message_parts(message, api), *(_Found("tool_use", call) for call in message.get("tool_calls") or ())]
    else:
        whole: BlockKind = "tool_use" if kind in _CALLS else "thinking" if kind == "reasoning" else "other"
        found, envelope = [_Found(whole, message)], {}
    calls = (each.value.get("call_id") or each.value.get("id") for each in found if each.kind == "tool_use")
    item = _item(found, envelope, model, tools=_tools_added_by(message) if role != "user" else [])
    return item._replace(
        content_field=content_field,
        is_instructions=api is not MESSAGES and role in ("system", "developer"),
        is_from_model=role == "assistant" or kind in (*_CALLS, "reasoning", "item_reference"),
        references=(*item.references, *reference_to_item(message)),
        call_ids=tuple([str(call_id)[:MAX_LABEL_CHARS] for call_id in calls]),
    )


def _message_parts(message: dict[str, Any], api: Api) -> Iterator[_Found]:
    for slot, part in _parts(message.get("content"), api):
        part_type = str(part.get("type"))
        if part_type in _CLAUDE_KINDS:
            kind = _CLAUDE_KINDS[part_type]
        elif message["role"] == "assistant":
            kind = "text" if part_type in ("text", "output_text") else "other"
        else:
            kind = "user" if part_type in _USER_PARTS or part_type.startswith("input_") else "other"
        if kind == "tool_result" and isinstance(part.get("content"), str):
            part["content"] = [{"type": "text", "text": part["content"]}]
        yield _Found(kind, part, None if "clear_at" in message else _slot(slot, part))


def _parts(content: Any, api: Api) -> Iterable[tuple[int, dict[str, Any]]]:
    return enumerate([{"type": api.text_type, "text": content}] if isinstance(content, str) else content or ())


def _slot(slot: int, part: dict[str, Any]) -> int | None:
    text = part.get("text")
    return None if isinstance(text, str) and (not text or text.isspace()) else slot


def _tools_added_by(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The tools that a message declares in the middle of a conversation."""
    added = []
    for part in nested_parts(message):
        if isinstance(part.get("definition"), dict):
            added.append(part["definition"])
        for name in ("tools", "add", "replace"):
            if isinstance(part.get(name), list):
                added += [tool for tool in part[name] if isinstance(tool, dict)]
    return added


def _item(found: list[_Found], envelope: dict[str, Any], model: Model, tools: Iterable[dict[str, Any]] = ()) -> Item:
    around = encode(envelope)
    blocks, references = [], list[Reference]()
    bound_tokens, least, has_document, is_marked = len(around), 0, False, False
    for kind, value, slot in found:
        parts = list(nested_parts(value))
        markers = [(part, part.pop(name)) for part in parts for name in MARKER_FIELDS if name in part]
        markers = [(part, marker) for part, marker in markers if isinstance(marker, dict)]
        if isinstance(value, dict) and any(part is not value for part, _ in markers):
            slot = None  # The marker is inside the block, and a second one on it would not be the same.
        encoded = encode(value)
        size = size_of(parts, len(encoded), model.rules)
        name = (value.get("function") or value).get("name") or value.get("type") if kind == "tool" else ""
        blocks.append(
            ItemBlock(
                kind=kind,
                digest=sha256(around + encoded).digest()[:16],
                guess_tokens=0 if kind == "tool" and value.get("defer_loading") else size.guess,
                slot=slot,
                marker_ttls=tuple([str(marker.get("ttl") or "")[:8] for _, marker in markers]),
                label=str(name)[:MAX_LABEL_CHARS],
            )
        )
        references += [Reference(held_id) for part in parts for held_id in ids_in(part)]
        bound_tokens += size.bound
        if kind in ("instructions", "user", "tool_result") and "clear_at" not in envelope:
            least += sum([least_tokens(part["text"]) for part in parts if isinstance(part.get("text"), str)])
        has_document |= size.has_document
        is_marked |= bool(markers)
    tools = list(tools)
    return Item(
        digest=sha256(b"".join([around, *[block.digest for block in blocks]])).digest()[:16],
        blocks=tuple(blocks),
        bound_tokens=bound_tokens + BUILT_IN_TOOL_TOKENS * sum(map(is_built_in, tools)),
        least_tokens=least,
        is_marked=is_marked,
        has_document=has_document,
        has_deferred_tools=any(part.get("defer_loading") for part in nested_parts(tools)),
        hosted_tools=tuple([str(tool["type"])[:MAX_LABEL_CHARS] for tool in tools if is_hosted(tool)]),
        references=tuple(references),
    )
