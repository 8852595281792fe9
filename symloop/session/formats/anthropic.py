"""The `messages` of Anthropic's Messages API."""

from __future__ import annotations

import json
import re
from base64 import b64encode
from collections.abc import Iterator

from symloop.messages import Block, Media, Message, Opaque, Text, Thinking, ToolCall, ToolResult, portable_id, to_json
from symloop.session.formats.parts import (
    InvalidMessage,
    Json,
    file_is_elsewhere,
    media_from_base64,
    plain_text,
    read_content,
    required,
    system_note,
    tool_result,
    unknown_part,
)

_PLATFORMS = ("anthropic", "bedrock", "vertex")
_PROVIDERS_OWN_BLOCK = re.compile(r"\w+_tool_(use|result)|container_upload|fallback")


def read(given: Json) -> list[Message | ToolResult]:
    """The messages and results in one of this format's messages."""
    match given.get("role"):
        case "user":
            blocks = read_content(given, "content", _read_user_block)
            said = tuple(block for block in blocks if not isinstance(block, ToolResult))
            results = [block for block in blocks if isinstance(block, ToolResult)]
            return [*results, *([Message("user", said)] if said else [])]
        case "assistant" if "tool_calls" in given:
            raise InvalidMessage("it has 'tool_calls', which belongs to the format \"openai-chat\"")
        case "assistant":
            return [Message("assistant", tuple(read_content(given, "content", _read_assistant_block)), "anthropic")]
        case "system":  # Its other blocks change the tools, which are the agent's to declare.
            return [*system_note(read_content(given, "content", lambda b: _read_part(b) if "text" in b else ()))]
    raise InvalidMessage(f"its role is {given.get('role')!r:.40}, and must be 'user', 'assistant' or 'system'")


def _read_user_block(block: Json) -> Iterator[Text | Media | ToolResult]:
    if block.get("type") == "tool_result":
        parts = [] if block.get("content") is None else read_content(block, "content", _read_part)
        yield tool_result(required(block, "tool_use_id", str), parts, is_error=bool(block.get("is_error")))
    else:
        yield from _read_part(block)


def _read_part(part: Json) -> Iterator[Text | Media]:
    match part.get("type"):
        case "text":
            yield Text(required(part, "text", str))
        case "image" | "document":
            yield from (Text(part[name]) for name in ("title", "context") if isinstance(part.get(name), str))
            yield from _read_source(required(part, "source", dict))
        case "search_result" | "tool_reference":
            yield Text(to_json(_without_marker(part)))
        case _:
            raise unknown_part(part)


def _read_source(source: Json) -> list[Text | Media]:
    match source.get("type"):
        case "base64":
            return [media_from_base64(required(source, "data", str), required(source, "media_type", str))]
        case "text":
            return [Text(required(source, "data", str))]
        case "content":
            return read_content(source, "content", _read_part)
    raise file_is_elsewhere()


def _read_assistant_block(given: Json) -> Iterator[Block]:
    block = _without_marker(given)
    match block.get("type"):
        case "text":
            yield Text(required(block, "text", str), to_json(block) if block.get("citations") else None)
        case "tool_use":
            arguments = to_json(required(block, "input", dict))
            yield ToolCall(required(block, "id", str), required(block, "name", str), arguments, to_json(block))
        case "thinking":
            required(block, "signature", str)
            yield Thinking(required(block, "thinking", str), to_json(block))
        case "redacted_thinking":
            yield Thinking("", to_json(block))
        case "compaction":  # The provider's summary of what came before, which any model can read as text.
            yield Text(required(block, "content", str))
        case str(kind) if _PROVIDERS_OWN_BLOCK.fullmatch(kind):
            yield Opaque(to_json(block))
        case _:
            raise unknown_part(block)


def _without_marker(block: Json) -> Json:
    """Markers are placed afresh for each request. Old ones would soon be more than the provider allows."""
    return {name: value for name, value in block.items() if name != "cache_control"}


def write(message: Message) -> list[Json]:
    """One of our messages in this format. Blocks that only another provider can read are left out."""
    is_native = message.origin in _PLATFORMS
    content = [written for block in message.blocks if (written := _write_block(block, is_native))]
    return [{"role": message.role, "content": content}] if content else []


def _write_block(block: Block, is_native: bool) -> Json | None:
    match block:
        case ToolResult():
            content = plain_text(block.content) or [_write_block(part, False) for part in block.content]
            result = {"type": "tool_result", "tool_use_id": portable_id(block.call_id), "content": content}
            return {**result, "is_error": True} if block.is_error else result
        case Media():
            source = {"type": "base64", "media_type": block.media_type, "data": b64encode(block.data).decode()}
            return {"type": "image" if block.is_image else "document", "source": source}
        case ToolCall():
            call = {"type": "tool_use", "id": block.id, "name": block.name, "input": block.arguments}
            return {**(json.loads(block.native) if is_native and block.native else call), "id": portable_id(block.id)}
        case _ if is_native and block.native:
            return dict(json.loads(block.native))
        case Text() if block.text.strip():
            return {"type": "text", "text": block.text}
    return None
