"""A server's tools and results, in the forms that providers accept."""

from __future__ import annotations

import hashlib
import json
import re
from base64 import b64decode
from typing import TYPE_CHECKING, Any

from symloop.errors import ToolError
from symloop.messages import Media, ToolCall, ToolSpec, to_json

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock, Tool

MAX_NAME_CHARS = 64


def name_for(prefix: str, name: str) -> str:
    """The name that the model sees. It depends on no other tool, so one that is added renames none."""
    whole = f"{prefix}_{name}" if prefix else name
    allowed = re.sub(r"[^A-Za-z0-9_-]", "_", whole)
    if allowed == whole and 0 < len(whole) <= MAX_NAME_CHARS:
        return whole
    return f"{allowed[: MAX_NAME_CHARS - 7]}_{hashlib.sha256(whole.encode()).hexdigest()[:6]}"


def spec_of(prefix: str, tool: Tool) -> ToolSpec:
    """A server's tool, as the model is told of it."""
    schema = {**tool.input_schema, "type": "object"}
    properties = dict(schema.get("properties") or {})
    # Providers refuse these at the top, and with them the whole request. The server still checks the arguments.
    for keyword in ("allOf", "anyOf", "oneOf"):
        for branch in schema.pop(keyword, ()):
            if isinstance(branch, dict):
                properties = branch.get("properties", {}) | properties
    return ToolSpec(name_for(prefix, tool.name), tool.description or "", schema | {"properties": properties})


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """The arguments to send to the server. Raises `ToolError` unless they are a JSON object."""
    from pydantic_core import from_json

    try:
        arguments = from_json(call.arguments_json.strip() or "{}", allow_inf_nan=False)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise ToolError("Invalid arguments. They must be a JSON object.")
    return arguments


def parts_of(result: CallToolResult) -> list[str | Media]:
    """The texts, images and documents of a result."""
    parts = [_part(block) for block in result.content]
    # Most servers repeat structured content as text, and it should be paid for once.
    if result.structured_content is not None and not _is_repeated(result.structured_content, parts):
        parts.append(to_json(result.structured_content))
    return parts


def _is_repeated(structured: object, parts: list[str | Media]) -> bool:
    values = [_parsed(part) for part in parts if isinstance(part, str)]
    # Python servers wrap a value that is no object in {"result": ...}, and give a list's items a block each.
    forms = [*values, *parts, values, parts]
    return structured in values or any(structured == {"result": form} for form in forms)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _part(block: ContentBlock) -> str | Media:
    from mcp import types

    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return _media(resource.blob, resource.mime_type or "unknown")
        case types.ImageContent() | types.AudioContent():
            return _media(block.data, block.mime_type)
    return block.model_dump_json(include={"uri", "name", "description", "mime_type"}, exclude_none=True)


def _media(encoded: str, media_type: str) -> str | Media:
    try:
        return Media(b64decode(encoded), media_type)
    except ValueError:
        return f"[Left out: {media_type:.100} content that cannot be read.]"
