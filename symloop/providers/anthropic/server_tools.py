"""The tools that Anthropic runs itself, as they appear in a conversation."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Sequence
from typing import Any

from symloop.messages import Message, Opaque, ToolResult, to_json

SEARCH_TOOL = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
"""Lets the model find deferred tools by a query in plain words."""

# These add only tokens, which the usage counts.
_FREE_RESULTS = ("web_fetch", "tool_search", "mcp", "advisor")


def pending_calls(sent: Sequence[Message], platform: str) -> list[dict[str, Any]]:
    """The server calls at the end of a conversation that have no result yet.

    A call stays open when the turn was paused or cut off, or when the model called one of our tools beside it.
    """
    calls, answered = list[dict[str, Any]](), set[str]()
    for message in reversed(sent):
        if message.role == "user" and all(isinstance(block, ToolResult) for block in message.blocks):
            continue
        if message.role == "user" or message.origin != platform:  # Any that were open were closed before this.
            break
        blocks = [json.loads(block.native) for block in message.blocks if isinstance(block, Opaque)]
        answered.update(block["tool_use_id"] for block in blocks if "tool_use_id" in block)
        calls[:0] = [block for block in blocks if block.get("type") in ("server_tool_use", "mcp_tool_use")]
    return [call for call in calls if call["id"] not in answered]


def unavailable_result(call: dict[str, Any]) -> dict[str, Any]:
    """A result that closes a server call. While one is open, the API takes nothing but the results of our tools."""
    if call["type"] == "mcp_tool_use":
        return {"type": "mcp_tool_result", "tool_use_id": call["id"], "is_error": True, "content": "Not run."}
    tool = "tool_search" if call["name"].startswith("tool_search") else call["name"]
    error = {"type": f"{tool}_tool_result_error", "error_code": "unavailable"}
    return {"type": f"{tool}_tool_result", "tool_use_id": call["id"], "content": error}


def without_missing_tools(native: str, declared: Container[str]) -> str:
    """A block, without the tools that a search found and that have since been taken away. Those would be a 400."""
    block = json.loads(native)
    match block:
        case {"type": "tool_search_tool_result", "content": {"tool_references": list(found)}}:
            block["content"]["tool_references"] = [tool for tool in found if tool.get("tool_name") in declared]
            return to_json(block)
    return native


def tools_that_ran(content: Iterable[dict[str, Any]]) -> list[str]:
    """The name of the tool behind each server result in a reply."""
    return [block["type"].removesuffix("_tool_result") for block in content if block["type"].endswith("_tool_result")]


def unreported_tools(ran: Iterable[str], usage: dict[str, Any]) -> tuple[str, ...]:
    """Those whose charge the usage does not give. Running code is billed by the hour, and never reported."""
    counted = ("web_search",) if "web_search_requests" in (usage.get("server_tool_use") or ()) else ()
    return tuple(dict.fromkeys(tool for tool in ran if tool not in (*_FREE_RESULTS, *counted)))
