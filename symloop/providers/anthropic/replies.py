"""Replies of the Messages API, whole or streamed."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

from symloop.messages import Block, Message, Opaque, Reply, Stop, Text, Thinking, ToolCall, clean, to_json
from symloop.providers.base import Progress
from symloop.providers.failures import error_in_reply
from symloop.usage import Usage

_STOPS = {
    "end_turn": Stop.END,
    "stop_sequence": Stop.END,
    "tool_use": Stop.TOOL_USE,
    "pause_turn": Stop.PAUSED,
    "compaction": Stop.PAUSED,
    "max_tokens": Stop.OUTPUT_LIMIT,
    "model_context_window_exceeded": Stop.CONTEXT_FULL,
    "refusal": Stop.REFUSED,
    "schema_enforcement_failed": Stop.INVALID,
}
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")


def read_message(response: dict[str, Any], platform: str) -> Reply:
    """The reply in a whole response of the Messages API."""
    if response.get("type") == "error":
        raise error_in_reply(response)
    usage = Usage.from_anthropic(response["usage"]) if response.get("usage") else None
    stop = _STOPS.get(response["stop_reason"], Stop.UNKNOWN)
    blocks = tuple(map(_block, response["content"]))
    is_waived = (
        stop is Stop.REFUSED
        and not blocks
        and not (usage and usage.output_tokens)
        and (response.get("stop_details") or {}).get("category") not in _BILLED_REFUSALS
    )
    return Reply(
        Message("assistant", blocks, platform, usage.output_tokens if usage else 0), stop, usage, not is_waived
    )


def _block(raw: dict[str, Any]) -> Block:
    match raw["type"]:
        case "text":
            return Text(clean(raw["text"]), to_json(raw) if len(raw) > 2 else None)
        case "tool_use":
            return ToolCall(raw["id"], raw["name"], clean(to_json(raw["input"])), to_json(raw))
        case "thinking" | "redacted_thinking":
            return Thinking(clean(raw.get("thinking", "")), to_json(raw))
        case _:
            return Opaque(to_json(raw))


class MessageAssembler:
    """Rebuilds a whole message from the events of its stream."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._message: dict[str, Any] = {}
        self._blocks: dict[int, dict[str, Any]] = {}
        self._fragments: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._is_complete = False

    def feed(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "content_block_delta":
                self._add_delta(event["index"], event["delta"])
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "message_start":
                self._message = event["message"]
                self._progress.began(_prompt_usage(self._message.get("usage") or {}))
            case "message_delta":
                # Counts are cumulative: the last value present wins.
                counts = {name: value for name, value in (event.get("usage") or {}).items() if value is not None}
                # Without the final counts, the output figure of the first event would pass for the bill.
                usage = (self._message.get("usage") or {}) | counts if counts else None
                self._message |= event["delta"] | {"usage": usage}
            case "message_stop":
                self._is_complete = self._message.get("stop_reason") is not None

    def _add_delta(self, index: int, delta: dict[str, Any]) -> None:
        match delta["type"]:
            case "text_delta":
                self._fragments[index, "text"].append(delta["text"])
                self._progress.text(delta["text"])
            case "thinking_delta":
                self._fragments[index, "thinking"].append(delta["thinking"])
                self._progress.thinking(delta["thinking"])
            case "citations_delta":
                block = self._blocks[index]
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
            case _:  # Signatures, tool input, compaction, and kinds yet to come: each string extends its field.
                for name, value in delta.items():
                    if name != "type" and isinstance(value, str):
                        self._fragments[index, name].append(value)

    def response(self) -> dict[str, Any] | None:
        if not self._is_complete:
            return None
        for (index, name), fragments in self._fragments.items():
            block, joined = self._blocks[index], "".join(fragments)
            if name != "partial_json":
                block[name] = (block.get(name) or "") + joined
            elif joined:
                block["input"] = self._tool_input(joined)
        return self._message | {"content": [*(self._message.get("content") or ()), *self._blocks.values()]}

    def _tool_input(self, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            # Cut off or malformed. Either way the call must not run with arguments that the model never wrote.
            if _STOPS.get(self._message["stop_reason"]) in (Stop.TOOL_USE, Stop.END):
                self._message["stop_reason"] = "schema_enforcement_failed"
            return {}


def _prompt_usage(usage: dict[str, Any]) -> Usage | None:
    # Some gateways open with zeros and report the input only at the end.
    return Usage.from_anthropic({**usage, "output_tokens": 0}) if usage.get("input_tokens") else None
