"""Replies of the Responses API, whole or streamed."""

from __future__ import annotations

from typing import Any

from symloop.messages import Block, Opaque, Reply, Stop, Text, Thinking, clean, to_json
from symloop.providers.base import Progress, WireRequest
from symloop.providers.failures import error_in_reply
from symloop.providers.openai.replies import reply_of, tool_call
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
    return reply_of(response, map(_block, items), _stop(response, items), Usage.from_responses, platform, request)


def _stop(response: dict[str, Any], items: list[dict[str, Any]]) -> Stop:
    if response.get("status") != "completed":
        return _INCOMPLETE.get((response.get("incomplete_details") or {}).get("reason", ""), Stop.UNKNOWN)
    if any(part["type"] == "refusal" for item in items if item["type"] == "message" for part in item["content"]):
        return Stop.REFUSED
    return Stop.TOOL_USE if any(item["type"] == "function_call" for item in items) else Stop.END


def _block(item: dict[str, Any]) -> Block:
    native = to_json(item)
    match item["type"]:
        case "message":
            return Text(_text(item["content"], ""), native)
        case "function_call":
            return tool_call(item.get("call_id"), item["name"], item.get("arguments"), native)
        case "reasoning":
            return Thinking(_text(item.get("summary") or item.get("content") or [], "\n\n"), native)
        case _:
            return Opaque(native)


def _text(parts: list[dict[str, Any]], between: str) -> str:
    return clean(between.join([part.get("text") or part.get("refusal") or "" for part in parts]))


class ResponseAssembler:
    """Items arrive whole once they are done, so deltas are only passed on."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._items: list[dict[str, Any]] = []
        self._response: dict[str, Any] | None = None

    def feed(self, event: dict[str, Any]) -> None:
        match event.get("type"):
            case "response.output_text.delta":
                self._progress.text(event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._progress.thinking(event["delta"])
            case "response.output_item.added":  # `response.created` comes before the prompt has been read.
                self._progress.began()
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
