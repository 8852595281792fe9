"""Reading the items of a request, in any of the three APIs.

Clients send their history again with each request, so an item is read once, and is then known by the hash of its bytes.
"""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import sha256
from typing import Any

from msgspec import Raw

from symloop.meter.apis import MESSAGES, Api
from symloop.meter.body import decode
from symloop.meter.held import reference_to_item
from symloop.meter.items import MAX_LABEL_CHARS, Item, ItemBuilder
from symloop.models import BlockKind, Model

MAX_REMEMBERED_BLOCKS = 40_000

_CLAUDE_KINDS: dict[str, BlockKind] = {
    "tool_use": "tool_use",
    "tool_result": "tool_result",
    "thinking": "thinking",
    "redacted_thinking": "thinking",
}
_USER_PARTS = ("text", "image", "document", "search_result", "tool_addition", "tool_removal", "image_url", "file")
_CALLS = ("function_call", "custom_tool_call")
_FROM_MODEL = (*_CALLS, "reasoning", "item_reference")
_RESULTS = ("function_call_output", "custom_tool_call_output")


class ItemReader:
    """Reads items, and remembers a bounded number of them. Any thread may use it."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], dict[bytes, Item]] = {}
        """By the field and the model, and then by the hash."""
        self._blocks = 0

    def read(self, raws: Iterable[Raw], *, field: str, api: Api, model: Model) -> list[Item]:
        """The items in one field of a request."""
        known, items = self._known.setdefault((field, model.name), {}), []
        for raw in raws:
            if (item := known.get(key := sha256(raw).digest())) is None:
                item = known[key] = _read(raw, field, api, model)
                self._blocks += 1 + len(item.blocks) + len(item.references) + len(item.hosted_tools)
            items.append(item)
        if self._blocks + len(self._known) > MAX_REMEMBERED_BLOCKS:  # Forgetting costs only the time to read again.
            self._known, self._blocks = {}, 0
        return items


def _read(raw: Raw, field: str, api: Api, model: Model) -> Item:
    value = decode(raw)
    if field == api.list_field and not isinstance(value, str):
        return _read_message(value, api, model)
    if field == api.list_field:  # The whole `input` of a Responses request, which has no place for a marker.
        builder = ItemBuilder(model, {"role": "user"})
        builder.add("user", {"type": api.text_type, "text": value})
    elif field in ("tools", "functions"):
        builder = ItemBuilder(model, {})
        builder.tools += value
        for slot, tool in enumerate(value):
            name = (tool.get("function") or tool).get("name") or tool.get("type")
            builder.add("tool", tool, None if tool.get("defer_loading") else slot, label=str(name)[:MAX_LABEL_CHARS])
    else:
        builder = ItemBuilder(model, {})
        for slot, part in enumerate(_parts(value, api)):
            builder.add("instructions", part, _slot(slot, part) if api is MESSAGES else None)
    return builder.item()


def _read_message(message: dict[str, Any], api: Api, model: Model) -> Item:
    kind, role = str(message.get("type") or "message"), message.get("role")
    is_result = kind in _RESULTS or role in ("tool", "function")
    content_field = "output" if kind in _RESULTS else "content"
    if is_result or (kind == "message" and role):
        parts, calls = _parts(message.pop(content_field, None), api), message.pop("tool_calls", None) or ()
        builder = ItemBuilder(model, message)
        if is_result:
            builder.add("tool_result", parts, _slot(len(parts) - 1, parts[-1]) if parts else None)
        for slot, part in enumerate(() if is_result else parts):
            builder.add(_kind_of(part, role), part, None if "clear_at" in message else _slot(slot, part))
        for call in calls:
            builder.add("tool_use", call)
    else:
        builder = ItemBuilder(model, {})
        builder.add("tool_use" if kind in _CALLS else "thinking" if kind == "reasoning" else "other", message)
        builder.references += reference_to_item(message)
    return builder.item(
        content_field,
        is_instructions=api is not MESSAGES and role in ("system", "developer"),
        is_from_model=role == "assistant" or kind in _FROM_MODEL,
    )


def _kind_of(part: dict[str, Any], role: object) -> BlockKind:
    part_type = str(part.get("type"))
    if part_type == "tool_result" and isinstance(part.get("content"), str):
        part["content"] = [{"type": "text", "text": part["content"]}]  # So that both forms have one digest.
    if part_type in _CLAUDE_KINDS:
        return _CLAUDE_KINDS[part_type]
    if role == "assistant":
        return "text" if part_type in ("text", "output_text") else "other"
    return "user" if part_type in _USER_PARTS or part_type.startswith("input_") else "other"


def _parts(content: Any, api: Api) -> list[dict[str, Any]]:
    return [{"type": api.text_type, "text": content}] if isinstance(content, str) else content or []


def _slot(slot: int, part: dict[str, Any]) -> int | None:
    text = part.get("text")
    return None if isinstance(text, str) and (not text or text.isspace()) else slot
