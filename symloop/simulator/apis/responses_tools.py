"""OpenAI's built-in tools: the items of those that it runs itself, and of those that the client must run."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from symloop.simulator.output import MadeCall
from symloop.simulator.prompt import Prompt
from symloop.simulator.script import Reply
from symloop.simulator.wire import Json

CLIENT_CALL_BY_TOOL = {
    "apply_patch": "apply_patch_call",
    "local_shell": "local_shell_call",
    "shell": "shell_call",
    "computer": "computer_call",
    "computer_use_preview": "computer_call",
    "custom": "custom_tool_call",
}
_ITEM_BY_HOSTED: dict[str, Json] = {
    "web_search": {"type": "web_search_call", "action": {"type": "search", "query": "simulated"}},
    "code": {"type": "code_interpreter_call", "container_id": "cntr_simulated", "code": "pass", "outputs": None},
    "file_search": {"type": "file_search_call", "queries": ["simulated"]},
    "image": {"type": "image_generation_call", "result": ""},
}


def hosted_items(reply: Reply, prompt: Prompt, found: Sequence[str]) -> Iterator[Json]:
    """The items of the hosted tools that run before the scripted reply."""
    items = [_ITEM_BY_HOSTED[kind] for kind in reply.hosted]
    if found:
        tools = [tool for tool in prompt.request.body["tools"] if tool.get("name") in found]
        items.append({"type": "tool_search_call", "execution": "server", "arguments": {"paths": list(found)}})
        items.append({"type": "tool_search_output", "execution": "server", "tools": tools})
    for number, item in enumerate(items):
        yield {"id": f"tool_{prompt.new_id()}-{number}", "status": "completed", **item}


def call_item(call: MadeCall, tools: Sequence[Json]) -> Json:
    """A call as an output item. A built-in tool's arguments are the item's own fields."""
    kind = next((tool["type"] for tool in tools if tool.get("name", tool["type"]) == call.name), "function")
    if kind not in CLIENT_CALL_BY_TOOL:
        return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
    named = {"name": call.name} if kind == "custom" else {}
    try:
        fields = json.loads(call.arguments)
    except ValueError:  # The output limit cut it off.
        fields = {}
    return {"type": CLIENT_CALL_BY_TOOL[kind], "call_id": call.id, **named, **fields}
