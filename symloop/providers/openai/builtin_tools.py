"""OpenAI's built-in tools on the Responses API: those that it runs itself, and those that the client must run."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from symloop.messages import Media, ToolCall, ToolResult, to_json
from symloop.providers.calls import tool_call
from symloop.providers.openai.requests import data_url

# The calls that the client must answer, each with the fields that serve as its arguments.
_CLIENT_CALLS = {
    "apply_patch_call": ("operation",),
    "local_shell_call": ("action",),
    "shell_call": ("action",),
    "computer_call": ("action", "actions", "pending_safety_checks"),
    "custom_tool_call": ("input",),
}
# These add only tokens, which the usage counts.
_FREE_TOOLS = ("mcp", "tool_search")
# A computer's result must be a screenshot even when the tool failed. This is one white pixel.
_BLANK_SCREEN = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)


def is_client_call(item: dict[str, Any]) -> bool:
    """Whether this output item is a call of a built-in tool that the client must run."""
    is_in_container = (item.get("environment") or {}).get("type", "local") != "local"
    return item["type"] in _CLIENT_CALLS and not is_in_container


def client_call(item: dict[str, Any]) -> ToolCall:
    """Such an item as a call of the tool that its definition names."""
    name = item.get("name") or item["type"].removesuffix("_call")
    if name == "computer" and not item.get("actions"):  # Only the preview makes one action at a time.
        name = "computer_use_preview"
    arguments = {field: item[field] for field in _CLIENT_CALLS[item["type"]] if item.get(field) not in (None, [])}
    return tool_call(item.get("call_id"), name, arguments, to_json(item))


def detached(call: dict[str, Any]) -> dict[str, Any]:
    """The call without its own id, which would need the reasoning that led to it. Two kinds must have some id."""
    item = {name: value for name, value in call.items() if name != "id"}
    prefix = {"computer_call": "cu", "local_shell_call": "lsh"}.get(call["type"])
    return item | {"id": f"{prefix}_{hashlib.sha256(call['call_id'].encode()).hexdigest()[:32]}"} if prefix else item


def client_output(call: dict[str, Any], result: ToolResult) -> tuple[dict[str, Any], list[Media]]:
    """The item that answers such a call, and the files of the result that it carries."""
    item = {"type": f"{call['type']}_output", "call_id": call["call_id"]}
    text = "Error: " * result.is_error + result.text
    match call["type"]:
        case "apply_patch_call":
            return item | {"status": "failed" if result.is_error else "completed", "output": result.text}, []
        case "local_shell_call":
            return {"type": item["type"], "id": call["call_id"], "output": text}, []
        case "shell_call":
            stdout, stderr = ("", result.text) if result.is_error else (result.text, "")
            outcome = {"type": "exit", "exit_code": int(result.is_error)}
            return item | {"output": [{"stdout": stdout, "stderr": stderr, "outcome": outcome}]}, []
        case "computer_call":
            screens = [part for part in result.content if isinstance(part, Media) and part.is_image][-1:]
            url = data_url(screens[0]) if screens else _BLANK_SCREEN
            item["output"] = {"type": "computer_screenshot", "image_url": url}
            if call.get("pending_safety_checks") and not result.is_error:  # The function was given them, and went on.
                item["acknowledged_safety_checks"] = call["pending_safety_checks"]
            return item, screens
    return item | {"output": text}, []


def tools_that_ran(items: Sequence[dict[str, Any]]) -> list[str]:
    """The name of the tool behind each call that OpenAI ran itself."""
    calls = [item for item in items if item["type"].endswith("_call") and item["type"] != "function_call"]
    return [call["type"].removesuffix("_call") for call in calls if not is_client_call(call)]


def unreported_tools(ran: Sequence[str], tool_usage: dict[str, Any] | None) -> tuple[str, ...]:
    """Those whose charge the response does not give. Of the tools that cost money, only web search has a count."""
    counted = ("web_search",) if "num_requests" in ((tool_usage or {}).get("web_search") or ()) else ()
    return tuple(tool for tool in ran if tool not in (*_FREE_TOOLS, *counted))
