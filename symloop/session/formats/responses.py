"""The `input` items of OpenAI's Responses API."""

from __future__ import annotations

import json
from collections.abc import Iterator

from symloop.messages import Block, Media, Message, Opaque, Text, Thinking, ToolCall, ToolResult, to_json
from symloop.session.formats.parts import (
    InvalidMessage,
    Json,
    data_url,
    media_from_url,
    objects_in,
    parts_for_openai,
    plain_text,
    read_content,
    required,
    result_from_openai,
    system_note,
    unknown_part,
)

# Calls that the client ran, though not of functions. They go on as function calls, which every model can read.
_CLIENT_CALLS = ("custom_tool_call", "apply_patch_call", "shell_call", "local_shell_call", "computer_call")
_CLIENT_OUTPUTS = tuple(f"{kind}_output" for kind in ("function_call", *_CLIENT_CALLS))
# These set the tools or the effort, which are the agent's to choose.
_SETTINGS = ("additional_tools", "configuration_update")


def read(item: Json) -> list[Message | ToolResult]:
    """The message or result in one item. The items of one reply are joined later."""
    match item.get("type", "message"):
        case "message":
            return [*_read_message(item)]
        case kind if kind in _CLIENT_OUTPUTS:
            return [result_from_openai(required(item, "call_id", str), _read_output(item))]
        case kind if kind in _SETTINGS:
            return []
        case "item_reference" | "compaction":
            raise InvalidMessage("it stands for items that only OpenAI can read. Give those items themselves")
    return [Message("assistant", (_read_model_item(item),), "openai")]


def _read_message(item: Json) -> list[Message]:
    role = item.get("role")
    if role == "tool" or "tool_calls" in item:
        raise InvalidMessage('it belongs to the format "openai-chat"')
    if role not in ("user", "assistant", "system", "developer"):
        raise InvalidMessage(f"its role is {role!r:.40}, and must be 'user', 'assistant', 'system' or 'developer'")
    parts = read_content(item, "content", _read_part)
    if role == "user":
        return [Message("user", tuple(parts))] if parts else []
    if not all(isinstance(part, Text) for part in parts):
        raise InvalidMessage(f"a message in the role {role!r} cannot hold a file")
    if role != "assistant":
        return system_note(parts)
    text = "".join(part.text for part in parts if isinstance(part, Text))
    is_as_received = "id" in item or "phase" in item
    return [Message("assistant", (Text(text, to_json(item) if is_as_received else None),) if text else (), "openai")]


def _read_part(part: Json) -> Iterator[Text | Media]:
    match part.get("type"):
        case "input_text" | "output_text":
            yield Text(required(part, "text", str))
        case "refusal":
            yield Text(required(part, "refusal", str))
        case "input_image" | "computer_screenshot":
            yield media_from_url(part.get("image_url"))
        case "input_file":
            yield media_from_url(part.get("file_data"))
        case _:
            raise unknown_part(part)


def _read_output(item: Json) -> list[Text | Media]:
    match item["type"]:
        case "computer_call_output":
            return list(_read_part(required(item, "output", dict)))
        case "shell_call_output" | "apply_patch_call_output":
            return [Text(to_json({name: item[name] for name in ("status", "output") if name in item}))]
    return read_content(item, "output", _read_part)


def _read_model_item(item: Json) -> Block:
    match item["type"]:
        case "function_call":
            call_id, name = required(item, "call_id", str), required(item, "name", str)
            return ToolCall(call_id, name, required(item, "arguments", str), to_json(item))
        case "reasoning":
            parts = objects_in(item, "summary") or objects_in(item, "content")
            return Thinking("\n\n".join(required(part, "text", str) for part in parts), to_json(item))
        case str(kind) if kind in _CLIENT_CALLS:
            arguments = {name: item[name] for name in ("input", "operation", "action", "actions") if name in item}
            name = str(item.get("name") or kind.removesuffix("_call"))
            return ToolCall(required(item, "call_id", str), name, to_json(arguments))
        case str(kind) if kind.endswith("_call") or kind in ("tool_search_output", "mcp_list_tools"):
            return Opaque(to_json(item))
    raise InvalidMessage(f"an item of type {item['type']!r:.40} cannot be imported")


def write(message: Message) -> list[Json]:
    """One of our messages as items. Thinking and other blocks that only another provider can read are left out."""
    if message.role == "assistant":
        is_native = message.origin == "openai"
        return [item for block in message.blocks if (item := _write_model_item(block, is_native))]
    items: list[Json] = []
    for result in message.results:
        parts = parts_for_openai(result.content, is_error=result.is_error)
        output = plain_text(parts) or [_write_part(part) for part in parts]
        items.append({"type": "function_call_output", "call_id": result.call_id, "output": output})
    if said := [block for block in message.blocks if isinstance(block, Text | Media)]:
        items.append({"role": message.role, "content": plain_text(said) or [_write_part(part) for part in said]})
    return items


def _write_part(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.is_image:
        return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
    return {"type": "input_file", "filename": "document.pdf", "file_data": data_url(part)}


def _write_model_item(block: Block, is_native: bool) -> Json | None:
    native = None if isinstance(block, Media | ToolResult) else block.native
    item: Json = json.loads(native) if is_native and native else {}
    if isinstance(block, ToolCall):
        arguments = block.arguments_json if block.arguments else "{}"
        call = {"type": "function_call", "call_id": block.id, "name": block.name, "arguments": arguments}
        return item | call if item.get("type") == "function_call" else call
    if isinstance(block, Text) and not item and block.text.strip():
        return {"role": "assistant", "content": block.text}
    return item or None
