"""The tools that Anthropic runs itself: their calls and results, the container that they run in, and their rules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from symloop.simulator.apis.claude_checks import MergedMessage
from symloop.simulator.prompt import Prompt
from symloop.simulator.script import Reply
from symloop.simulator.wire import Json, Rejection

_NAME_BY_HOSTED = {"web_search": "web_search", "code": "bash_code_execution"}
_CALLS = ("server_tool_use", "mcp_tool_use")
# From this version on, the web tools filter what they find with code.
_FIRST_WEB_TOOL_IN_CONTAINER = "20260209"


def open_calls(turns: Sequence[MergedMessage]) -> list[Json]:
    """The server calls that have no result yet. Rejects anything but tool results after such a call."""
    calls: dict[str, Json] = {}
    for turn in turns:
        if calls and turn.role != "assistant" and any(block["type"] != "tool_result" for block in turn.blocks):
            call = next(iter(calls.values()))
            raise Rejection(
                f"{turn.path}: `{call['name']}` tool use with id `{call['id']}` was found without a corresponding "
                f"`{call['name']}_tool_result` block"
            )
        for block in turn.blocks:
            if block["type"] in _CALLS:
                calls[block["id"]] = block
            elif block["type"].endswith("_tool_result"):
                calls.pop(block.get("tool_use_id", ""), None)
    return list(calls.values())


def runs_in_container(tools: Sequence[Json]) -> bool:
    """Whether any of these tools needs a container."""
    versions = [(tool.get("type") or "").rpartition("_") for tool in tools]
    return any(
        name == "code_execution" or (name.startswith("web_") and version >= _FIRST_WEB_TOOL_IN_CONTAINER)
        for name, _, version in versions
    )


def server_blocks(reply: Reply, prompt: Prompt, found: Sequence[str]) -> Iterator[Json]:
    """What comes before the scripted reply: results for the calls that were open, then new calls and their results."""
    scripted = {block.get("tool_use_id") for block in reply.blocks}
    for call in prompt.open_provider_calls:
        if call["id"] not in scripted:
            yield _result(call, ())
    searcher = next((name for name in prompt.request.tools if name.startswith("tool_search")), None)
    names = [_NAME_BY_HOSTED.get(kind, _NAME_BY_HOSTED["code"]) for kind in reply.hosted]
    for number, name in enumerate([*names, *([searcher] if searcher and found else [])]):
        call = {"type": "server_tool_use", "id": f"srvtoolu_{prompt.new_id()}{number}", "name": name}
        yield call | {"input": {"command": "ls"} if "code" in name else {"query": "simulated"}}
        yield _result(call, found)


def _result(call: Json, found: Sequence[str]) -> Json:
    name = "mcp" if call["type"] == "mcp_tool_use" else call["name"]
    content: object = []
    if name.startswith("tool_search"):
        references = [{"type": "tool_reference", "tool_name": tool} for tool in found]
        name, content = "tool_search", {"type": "tool_search_tool_search_result", "tool_references": references}
    elif name.endswith("code_execution"):
        content = {"type": f"{name}_result", "stdout": "", "stderr": "", "return_code": 0, "content": []}
    return {"type": f"{name}_tool_result", "tool_use_id": call["id"], "content": content}
