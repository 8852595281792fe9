"""The requests that Claude answers with a 400, in its own words."""

from __future__ import annotations

import re
from collections.abc import Set
from itertools import pairwise
from typing import Any, NamedTuple

from symloop.models import ttl_seconds
from symloop.simulator.apis.base import as_parts, refuse_extra, require, words
from symloop.simulator.apis.claude_traits import Traits
from symloop.simulator.apis.schemas import check_for_claude
from symloop.simulator.prompt import Prompt
from symloop.simulator.wire import Json, Rejection

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_MAX_STRICT_TOOLS = 20
_MESSAGE_FIELDS = words("role content clear_at output_config")
_TOOL_FIELDS = words(
    "name description input_schema type cache_control allowed_callers defer_loading eager_input_streaming "
    "input_examples strict"
)
_BLOCK_FIELDS = {
    "text": words("type text citations cache_control"),
    "image": words("type source transformations cache_control"),
    "tool_use": words("type id name input caller toolset_name cache_control"),
    "tool_result": words("type tool_use_id content is_error status toolset_name cache_control"),
    "thinking": words("type thinking signature"),
    "redacted_thinking": words("type data"),
}
_ONLY_FROM = {
    "tool_use": "assistant",
    "thinking": "assistant",
    "tool_result": "user",
    "document": "user",
    "tool_addition": "system",
    "tool_removal": "system",
}


class MergedMessage(NamedTuple):
    """Neighbouring messages with one role, which the provider merges."""

    path: str
    role: str
    blocks: list[Json]


def check_settings(body: Json, prompt: Prompt, traits: Traits) -> None:
    """Reject settings that this model does not take, or that conflict."""
    choice = (body.get("tool_choice") or {}).get("type")
    thinking = body.get("thinking") or {}
    forced, mode = choice in ("any", "tool"), thinking.get("type")
    if forced:
        unsupported = 'tool_choice: type "tool" and "any" are not supported for this model.'
        require(not traits.refuses_forced_tools, unsupported)
        require(mode != "enabled", "Thinking may not be enabled when tool_choice forces tool use.")
    if (mode == "enabled" and traits.refuses_thinking_budget) or (mode == "disabled" and traits.refuses_thinking_off):
        raise Rejection(f'"thinking.type.{mode}" is not supported for this model.')
    if prompt.prewarm:
        require(prompt.model.rules.prewarm, "max_tokens: Input should be greater than or equal to 1")
        conflicts = {
            "stream": prompt.stream,
            'thinking.type "enabled"': mode == "enabled",
            "output_config.format": (body.get("output_config") or {}).get("format"),
            "a forced tool_choice": forced,
        }
        for name, used in conflicts.items():
            require(not used, f"max_tokens: 0 cannot be used with {name}.")
    elif mode == "enabled" and prompt.output_limit:
        above = "`max_tokens` must be greater than `thinking.budget_tokens`."
        require(prompt.output_limit > thinking["budget_tokens"], above)


def check_tools(tools: list[Json]) -> None:
    """Reject tool definitions that are not valid."""
    for number, tool in enumerate(tools):
        if tool.get("type") in (None, "custom"):
            refuse_extra(tool, _TOOL_FIELDS, f"tools.{number}.custom.")
            require(_NAME.fullmatch(tool["name"]), f"tools.{number}.custom.name: String should match {_NAME.pattern}")
            path = f"tools.{number}.custom.input_schema"
            check_for_claude(tool["input_schema"], path, strict=bool(tool.get("strict")))
        if tool.get("defer_loading") and tool.get("cache_control"):
            raise Rejection(f"Tool '{tool['name']}' cannot have both defer_loading=true and cache_control set.")
    names = [tool["name"] for tool in tools if "name" in tool]
    require(len(set(names)) == len(names), "tools: Tool names must be unique.")
    is_all_deferred = tools and all(tool.get("defer_loading") for tool in tools)
    require(not is_all_deferred, "At least one tool must have defer_loading=false. All tools cannot be deferred.")
    strict = sum(bool(tool.get("strict")) for tool in tools)
    require(strict <= _MAX_STRICT_TOOLS, f"Too many strict tools ({strict}). The maximum is {_MAX_STRICT_TOOLS}.")


def check_blocks(blocks: list[Json], role: str, path: str) -> None:
    """Reject content blocks that are not valid in a message of this role."""
    for number, block in enumerate(blocks):
        if problem := _problem(block, role):
            raise Rejection(f"{path}.{number}{problem}")


def _problem(block: Json, role: str) -> str | None:
    kind = block["type"]
    known = _BLOCK_FIELDS.get(kind)
    if known and not block.keys() <= known:
        return f".{kind}.{min(block.keys() - known)}: Extra inputs are not permitted"
    if _ONLY_FROM.get(kind, role) != role:
        return f": `{kind}` blocks can only be in `{_ONLY_FROM[kind]}` messages"
    if kind == "text":
        if not block["text"] and block.get("cache_control"):
            return ".text: cache_control cannot be set for empty text blocks"
        if not block["text"].strip():
            return ": text content blocks must be non-empty, and contain non-whitespace text"
        if role == "user" and block.get("citations"):
            return ".text.citations: citations are not permitted on user text"
    elif kind == "tool_use":
        if not isinstance(block["input"], dict):
            return ".tool_use.input: Input should be a valid dictionary"
        for field in ("id", "name"):
            if not _NAME.fullmatch(block[field]):
                return f".tool_use.{field}: String should match {_NAME.pattern}"
    elif kind == "tool_result" and block.get("is_error") and not block.get("content"):
        return ".tool_result: content cannot be empty if `is_error` is true"
    elif kind == "tool_result" and not isinstance(block.get("content", ""), str):
        for part in block["content"]:
            if part.get("cache_control"):
                return (
                    ": cache_control may not be specified within `tool_result.content`. "
                    "Instead, place it directly on `tool_result`"
                )
            if problem := _problem(part, "tool" if part["type"] == "text" else role):
                return f".content{problem}"
    return None


def merged_messages(messages: list[Json]) -> list[MergedMessage]:
    """Check each message, and merge neighbours that have one role."""
    require(messages, "messages: at least one message is required")
    turns: list[MergedMessage] = []
    for number, message in enumerate(messages):
        path, role, blocks = f"messages.{number}", message["role"], as_parts(message["content"])
        refuse_extra(message, _MESSAGE_FIELDS, f"{path}.")
        if role not in ("user", "assistant", "system"):
            raise Rejection(f'{path}: Unexpected role "{role}"')
        if not blocks and role != "system" and (role == "user" or number < len(messages) - 1):
            raise Rejection(f"{path}: all messages must have non-empty content except for a final assistant message")
        if message.get("clear_at") and any(block.get("cache_control") for block in blocks):
            raise Rejection(f"{path}: a message with clear_at cannot have cache_control")
        check_blocks(blocks, role, f"{path}.content")
        if turns and turns[-1].role == role:
            turns[-1].blocks.extend(blocks)
        else:
            turns.append(MergedMessage(path, role, list(blocks)))
    return turns


def check_order(turns: list[MergedMessage], traits: Traits, paused_texts: Set[int]) -> None:
    """Reject turns in a wrong order, and tool calls or results that lack their partner."""
    edge = MergedMessage("messages", "", [])
    used: set[str] = set()
    for before, turn in pairwise([edge, *turns, edge]):
        if turn.role == "system":
            require(not traits.refuses_system_messages, f'{turn.path}: role "system" is not supported on this model')
            after_result = before.blocks and before.blocks[-1]["type"].endswith("_tool_result")
            require(before.role == "user" or after_result, f"{turn.path}: a system message must follow a user turn")
        if before.role == "system" and turn.role == "user":
            raise Rejection(f"{before.path}: a system message must be last or precede an assistant turn")
        _check_results(before, turn, used)
    last = turns[-1]
    # A turn that the server paused is sent back as it is, and is no prefill.
    if traits.refuses_prefill and last.role == "assistant" and last.blocks and last.blocks[-1]["type"] == "text":
        require(
            hash(last.blocks[-1]["text"]) in paused_texts,
            "This model does not support assistant message prefill. The conversation must end with a user message.",
        )


def _check_results(before: MergedMessage, turn: MergedMessage, used: set[str]) -> None:
    waiting = []
    for block in before.blocks:
        if block["type"] == "tool_use":
            if block["id"] in used:
                raise Rejection(f"{before.path}: `tool_use` ids must be unique")
            used.add(block["id"])
            waiting.append(block["id"])
    leading = True
    for block in turn.blocks:
        if block["type"] != "tool_result":
            leading = False
        elif block["tool_use_id"] not in waiting:
            orphan = block["tool_use_id"]
            raise Rejection(f"{turn.path}: unexpected `tool_use_id` found in `tool_result` blocks: {orphan}")
        elif leading:
            waiting.remove(block["tool_use_id"])
    if waiting:
        ids = ", ".join(waiting)
        raise Rejection(
            f"{before.path}: `tool_use` ids were found without `tool_result` blocks immediately after: {ids}"
        )


def ttl_of(control: Any, prompt: Prompt) -> str:
    """The TTL of a marker, which must be valid."""
    ttls = prompt.model.rules.ttls or ("5m", "1h")
    refuse_extra(control, {"type", "ttl"}, "cache_control.")
    require(control["type"] == "ephemeral", "cache_control.type: Input should be 'ephemeral'")
    ttl: str = control.get("ttl", ttls[0])
    require(ttl in ttls, f"cache_control.ttl: Input should be one of {', '.join(ttls)}")
    return ttl


def check_markers(prompt: Prompt) -> None:
    """Reject too many markers, or a long TTL after a short one."""
    ttls, slots = [ttl for _, ttl in prompt.markers], prompt.model.rules.slots or 4
    if prompt.automatic:
        ttls.append(prompt.automatic)
        marked = dict(prompt.markers).get(prompt.boundaries[-1]) if prompt.boundaries else None
        require(marked in (None, prompt.automatic), "cache_control: the last block has a marker with a different ttl")
    require(len(ttls) <= slots, f"A maximum of {slots} blocks with cache_control may be provided. Found {len(ttls)}.")
    for earlier, later in pairwise(ttls):
        require(
            ttl_seconds(later) <= ttl_seconds(earlier),
            f"a ttl='{later}' cache_control block must not come after a ttl='{earlier}' cache_control block",
        )
