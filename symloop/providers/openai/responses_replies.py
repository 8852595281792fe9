"""Replies of the Responses API, whole or streamed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from symloop.messages import Block, Opaque, Reply, Stop, Text, Thinking, ToolCall, clean, to_json
from symloop.providers.base import Progress, WireRequest
from symloop.providers.calls import tool_call
from symloop.providers.failures import error_in_reply
from symloop.providers.openai import builtin_tools
from symloop.providers.openai.replies import reply_of
from symloop.usage import Usage

_INCOMPLETE = {
    "max_output_tokens": Stop.OUTPUT_LIMIT,
    "reasoning_deadline_exceeded": Stop.OUTPUT_LIMIT,
    "content_filter": Stop.REFUSED,
}


def read_response(response: dict[str, Any], platform: str, request: WireRequest) -> Reply:
    """The reply in a whole response of the Responses API."""
    if response.get("error") or response.get("status") == "failed":
        raise error_in_reply(response.get("error") or "The response failed.", request.body)
    items = response["output"]
    blocks = list(map(_block, items))
    if response.get("status") == "completed":
        stop = Stop.TOOL_USE if any(isinstance(block, ToolCall) for block in blocks) else Stop.END
    else:
        stop = _INCOMPLETE.get((response.get("incomplete_details") or {}).get("reason", ""), Stop.UNKNOWN)
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    refusal = next((part.get("refusal") or "Refused." for part in parts if part["type"] == "refusal"), None)
    usage = _usage(response)
    return reply_of(response, blocks, stop=stop, usage=usage, refusal=refusal, platform=platform, request=request)


def _usage(response: dict[str, Any]) -> Usage | None:
    if not response.get("usage"):
        return None
    usage = Usage.from_responses(response["usage"], response.get("tool_usage"))
    if not (ran := builtin_tools.tools_that_ran(response["output"])):
        return usage
    unreported = usage.unreported_tools + builtin_tools.unreported_tools(ran, response.get("tool_usage"))
    return replace(usage, unreported_tools=tuple(dict.fromkeys(unreported)), provider_tool_calls=len(ran))


def _block(item: dict[str, Any]) -> Block:
    native = to_json(item)
    match item["type"]:
        case "message":
            return Text(_text(item["content"], ""), native)
        case "function_call":
            return tool_call(item.get("call_id"), item.get("name"), item.get("arguments"), native)
        case "reasoning":
            return Thinking(_text(item.get("summary") or item.get("content") or [], "\n\n"), native)
        case _:
            return builtin_tools.client_call(item) if builtin_tools.is_client_call(item) else Opaque(native)


def _text(parts: list[dict[str, Any]], between: str) -> str:
    return clean(between.join([part.get("text") or part.get("refusal") or "" for part in parts]))


class ResponseAssembler:
    """Items arrive whole once they are done, so deltas are only passed on."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._items: list[dict[str, Any]] = []
        self._calls: dict[object, tuple[int, str]] = {}
        """The number and the name of each function call, by its place in the output."""
        self._response: dict[str, Any] | None = None

    def feed(self, event: dict[str, Any]) -> None:
        match event.get("type"):
            case "response.output_text.delta":
                self._progress.text(event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._progress.thinking(event["delta"])
            case "response.output_item.added":  # `response.created` comes before the prompt has been read.
                self._progress.began()
                if (item := event.get("item") or {}).get("type") == "function_call":
                    self._calls[event.get("output_index")] = len(self._calls), item.get("name") or ""
            case "response.function_call_arguments.delta" if event.get("output_index") in self._calls:
                self._progress.tool_arguments(*self._calls[event.get("output_index")], event["delta"])
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed" as kind:
                self._response = {"status": kind.removeprefix("response."), **event["response"]}
            case "error":
                raise error_in_reply(event)

    def response(self) -> dict[str, Any] | None:
        # The last event can leave the items out, and one that was cut off may never have been done.
        return self._response and self._response | {
            "output": max(self._items, self._response.get("output") or [], key=len)
        }
