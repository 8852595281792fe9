"""What the model gets of a server's result: all of it, and each part once.

A result has `content`, which is written for the model, and may have `structuredContent`, which is written for
programs. Most servers put the same data in both, each with a wrapping of its own.
"""

from __future__ import annotations

import json
import re
from base64 import b64decode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from symloop.messages import Media, to_json

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock

SHORTEST_QUOTED_CHARS = 200
"""A string this long that occurs anywhere in the text is a repetition. A shorter one could be there by chance."""

_REPEATED = "(above)"
_JSON_START = re.compile(r"[\[{]")
# Source code is full of brackets, and each failed try may read to the end of the text.
_MAX_FALSE_STARTS = 10


def parts_of(result: CallToolResult) -> list[str | Media]:
    """The texts, images and documents of a result."""
    parts = [_part(block) for block in result.content]
    if (structured := result.structured_content) is not None:
        rest = _Content(result.content).without_repetitions(structured)
        if rest is not _REPEATED:
            parts.append(to_json(rest))
    return parts


async def tolerate_odd_results(message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Middleware for the mcp package, which would refuse a whole result over one block that it does not know."""
    result = await call_next(message)
    if message.method != "tools/call" or result.keys().isdisjoint(("content", "structuredContent")):
        return result
    content = result.get("content") or []
    return result | {
        "content": [_known_block(block) for block in (content if isinstance(content, list) else [content])]
    }


def _known_block(block: Any) -> Any:
    match block:
        case {"type": "text", "text": str()} | {"type": "image" | "audio" | "resource" | "resource_link"}:
            return block
        case {"data": str(encoded), "mimeType": str(media_type)}:
            return {"type": "resource", "resource": {"uri": "data:", "mimeType": media_type, "blob": encoded}}
    return {"type": "text", "text": block if isinstance(block, str) else to_json(block)}


class _Content:
    """Knows the values that a result's `content` already gives."""

    def __init__(self, blocks: list[ContentBlock]) -> None:
        payloads = [_payload(block.model_dump(by_alias=True)) or "" for block in blocks]
        self._texts = {payload.strip() for payload in payloads}
        self._whole_text = "\n".join(payloads)
        parsed = [value for payload in payloads for value in _json_in(payload) or [payload]]
        self._objects = [value for value in parsed if isinstance(value, dict)] if len(parsed) < 10 else []
        # The content may wrap the data in an object of its own.
        self._objects += [item for value in self._objects for item in value.values() if isinstance(item, dict)]
        # Python servers give each item of a list a block of its own.
        self._values = [*parsed, *self._objects, parsed, payloads, self._whole_text.splitlines()] if blocks else []

    def without_repetitions(self, value: Any) -> Any:
        """`value` with `_REPEATED` in place of what the content gives. It is `_REPEATED` itself if that is all."""
        if self._is_given(value):
            return _REPEATED
        if isinstance(value, dict) and value:
            new = {name: item for name, item in value.items() if not self._is_given_field(name, item)}
            rest = dict(zip(new, self._each_without_repetitions(list(new.values())), strict=True))
            return _REPEATED if all(item is _REPEATED for item in rest.values()) else rest
        if isinstance(value, list) and value:
            items = self._each_without_repetitions(value)
            return _REPEATED if all(item is _REPEATED for item in items) else items
        return value

    def _each_without_repetitions(self, items: list[Any]) -> list[Any]:
        # Beside other items a short value stays: the content's "3" does not say which of them it is.
        return [item if len(items) > 1 and _is_short(item) else self.without_repetitions(item) for item in items]

    def _is_given(self, value: Any) -> bool:
        if isinstance(value, dict) and "type" in value and (payload := _payload(value)):
            is_block = value.keys() <= {"type", "text", "data", "mimeType", "resource", "annotations", "_meta"}
            if is_block and payload.strip() in self._texts:
                return True
        if isinstance(value, str):
            return value.strip() in self._texts or (len(value) >= SHORTEST_QUOTED_CHARS and value in self._whole_text)
        return value in self._values

    def _is_given_field(self, name: str, item: Any) -> bool:
        return not _is_short(item) and any(name in given and given[name] == item for given in self._objects)


def _is_short(value: Any) -> bool:
    return len(value) <= len(_REPEATED) if isinstance(value, str) else not (value and isinstance(value, dict | list))


def _payload(block: dict[str, Any]) -> str | None:
    """The text, or the base64, of a content block in its JSON form."""
    inner = block["resource"] if isinstance(block.get("resource"), dict) else block
    return next((inner[name] for name in ("text", "data", "blob") if isinstance(inner.get(name), str)), None)


def _json_in(text: str) -> list[Any]:
    """The JSON value that a text is, or else the objects and arrays that stand among its words."""
    with suppress(ValueError, RecursionError):
        return [json.loads(text)]
    values, position, failures = [], 0, 0
    while failures < _MAX_FALSE_STARTS and (start := _JSON_START.search(text, position)):
        try:
            value, position = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
        except (ValueError, RecursionError):
            position, failures = start.end(), failures + 1
    return values


def _part(block: ContentBlock) -> str | Media:
    from mcp import types

    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return _blob(resource.blob, resource.mime_type or "unknown")
        case types.ImageContent() | types.AudioContent():
            return _blob(block.data, block.mime_type)
    return block.model_dump_json(include={"uri", "name", "description", "mime_type"}, exclude_none=True)


def _blob(encoded: str, declared_type: str) -> str | Media:
    """An image or a PDF if it is one, and otherwise text. Servers often call any file application/octet-stream."""
    with suppress(ValueError):
        return Media(b64decode(encoded), declared_type)
    charset = re.search(r"""charset=["']?([\w-]+)""", declared_type, re.IGNORECASE)
    with suppress(ValueError, LookupError):
        text = b64decode(encoded).decode(charset[1] if charset else "utf-8")
        if "\0" not in text and not declared_type.startswith(("audio/", "video/")):
            return text
    return f"[Left out: {declared_type:.100} content that cannot be read.]"
