"""Chat Completions has no way to count a prompt, but the Responses API counts one for the same model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def as_responses_request(chat: dict[str, Any]) -> dict[str, Any]:
    """A Responses request with the same content, as far as it counts."""
    request = {"model": chat["model"], "input": [item for message in chat["messages"] for item in _items(message)]}
    if "tools" in chat:
        request["tools"] = [{"type": tool["type"], "strict": False, **tool[tool["type"]]} for tool in chat["tools"]]
    if schema := chat.get("response_format", {}).get("json_schema"):
        request["text"] = {"format": {"type": "json_schema", **schema}}
    return request


def _items(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    role, content = message["role"], message.get("content")
    if isinstance(content, list):
        content = [_part(part, role) for part in content]
    if role == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}
    elif content:
        yield {"role": role, "content": content}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _part(part: dict[str, Any], role: str) -> dict[str, Any]:
    match part["type"]:
        case "image_url":
            return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
        case "file":
            return {"type": "input_file", **part["file"]}
    return {"type": "output_text" if role == "assistant" else "input_text", "text": part["text"]}
