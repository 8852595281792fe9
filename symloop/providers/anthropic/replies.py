"""Replies of the Messages API, whole or streamed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import Any

from symloop.messages import Block, Message, Opaque, Reply, Stop, Text, Thinking, clean, to_json
from symloop.providers.anthropic import server_tools
from symloop.providers.base import Progress
from symloop.providers.calls import parse_json, tool_call, with_new_ids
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


def read_message(response: dict[str, Any], platform: str, call_ids: Container[str] = ()) -> Reply:
    """The reply in a whole response of the Messages API. `call_ids` are those that the conversation has used."""
    if response.get("type") == "error":
        raise error_in_reply(response)
    usage = Usage.from_anthropic(response["usage"]) if response.get("usage") else None
    if usage and (ran := server_tools.tools_that_ran(response["content"])):
        unreported = server_tools.unreported_tools(ran, response["usage"])
        usage = replace(usage, unreported_tools=unreported, provider_tool_calls=len(ran))
    stop = _STOPS.get(response["stop_reason"], Stop.UNKNOWN)
    # Claude never repeats an id within a reply, so a reply that does is broken, and the loop asks again.
    blocks = with_new_ids(map(_block, response["content"]), call_ids, within_reply=False)
    output_tokens, container = usage.output_tokens if usage else 0, (response.get("container") or {}).get("id")
    message = Message("assistant", blocks, platform, output_tokens=output_tokens, container=container)
    details = (stop is Stop.REFUSED and response.get("stop_details")) or {}
    return Reply(
        message,
        stop,
        usage,
        billed=stop is not Stop.REFUSED or bool(blocks or output_tokens) or details.get("category") in _BILLED_REFUSALS,
        refusal_category=details.get("category"),
        refusal_explanation=details.get("explanation"),
        response_id=response.get("id"),
        response_model=response.get("model"),
    )


def _block(raw: dict[str, Any]) -> Block:
    match raw["type"]:
        case "text":
            return Text(clean(raw["text"] or ""), to_json(raw) if len(raw) > 2 else None)
        case "tool_use":
            return tool_call(raw.get("id"), raw.get("name"), raw.get("input"), to_json(raw))
        case "thinking" | "redacted_thinking":
            return Thinking(clean(raw.get("thinking") or ""), to_json(raw))
        case _:
            return Opaque(to_json(raw))


class MessageAssembler:
    """Rebuilds a whole message from the events of its stream."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._message: dict[str, Any] = {}
        self._blocks: dict[int, dict[str, Any]] = {}
        self._fragments: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._call_numbers: dict[int, int] = {}
        self._is_complete = False

    def feed(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "content_block_delta":
                self._add_delta(event["index"], event["delta"])
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
                if event["content_block"]["type"] == "tool_use":
                    self._call_numbers[event["index"]] = len(self._call_numbers)
            case "message_start":
                self._message = event["message"]
                self._progress.began(_prompt_usage(self._message.get("usage") or {}))
            case "message_delta":
                # Counts are cumulative: the last value present wins.
                counts = {name: value for name, value in (event.get("usage") or {}).items() if value is not None}
                # Without the final counts, the output figure of the first event would pass for the bill.
                usage = (self._message.get("usage") or {}) | counts if counts else None
                self._message |= {name: value for name, value in event["delta"].items() if value is not None}
                self._message["usage"] = usage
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
            case "input_json_delta" if index in self._call_numbers and delta["partial_json"]:
                self._fragments[index, "partial_json"].append(delta["partial_json"])
                name = self._blocks[index].get("name") or ""
                self._progress.tool_arguments(self._call_numbers[index], name, delta["partial_json"])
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
            return parse_json(text)
        except ValueError:
            # Cut off or malformed. Either way the call must not run with arguments that the model never wrote.
            if _STOPS.get(self._message["stop_reason"]) in (Stop.TOOL_USE, Stop.END):
                self._message["stop_reason"] = "schema_enforcement_failed"
            return {}


def _prompt_usage(usage: dict[str, Any]) -> Usage | None:
    # Some gateways open with zeros and report the input only at the end.
    return Usage.from_anthropic({**usage, "output_tokens": 0}) if usage.get("input_tokens") else None
