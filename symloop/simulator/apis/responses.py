"""OpenAI's Responses API."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from symloop.simulator.apis.base import Exchange
from symloop.simulator.apis.gpt import GptApi, usage_of
from symloop.simulator.apis.responses_prompt import ResponsesReader, encrypt
from symloop.simulator.apis.responses_store import StoredResponses
from symloop.simulator.apis.responses_tools import call_item, hosted_items
from symloop.simulator.billing import web_searches
from symloop.simulator.output import pieces
from symloop.simulator.prompt import Prompt
from symloop.simulator.script import Reply
from symloop.simulator.wire import Json

_COMPLETE = ("end_turn", "tool_use", "stop_sequence", "completed")
_REASONS = {
    "max_tokens": "max_output_tokens",
    "model_context_window_exceeded": "max_output_tokens",
    "refusal": "content_filter",
}


class Responses(GptApi):
    """The Responses API as OpenAI serves it."""

    platform = "openai"

    def __init__(self) -> None:
        self._stored = StoredResponses()

    def read(self, prompt: Prompt) -> None:
        reader = ResponsesReader(prompt)
        prompt.whole_input = self._stored.whole_input(prompt.request.body)
        reader.read(prompt.whole_input)

    def size(self, prompt: Prompt) -> Json:
        return {"object": "response.input_tokens", **super().size(prompt)}

    def document(self, exchange: Exchange) -> Json:
        body, stop = exchange.prompt.request.body, exchange.output.stop
        complete = stop in _COMPLETE or exchange.prompt.prewarm
        usage = usage_of(exchange, "input_tokens", "output_tokens")
        usage["input_tokens_details"].setdefault("cache_write_tokens", 0)
        if ttls := exchange.prompt.model.rules.ttls:
            by_ttl = {f"ttl_{ttl}_tokens": exchange.receipt.written.get(ttl, 0) for ttl in ttls}
            usage["input_tokens_details"]["cache_write_tokens_details"] = by_ttl
        items = _items(exchange, complete)
        if body.get("store") is not False:
            self._stored.keep(f"resp_{exchange.id}", exchange.prompt.whole_input, items)
        return {
            "id": f"resp_{exchange.id}",
            "object": "response",
            "created_at": int(exchange.prompt.request.started_at),
            "status": "completed" if complete else "incomplete",
            "error": None,
            "incomplete_details": None if complete else {"reason": _REASONS.get(stop, stop)},
            "model": exchange.prompt.model.id,
            "output": items,
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            "service_tier": "default" if body.get("service_tier") in (None, "auto") else body["service_tier"],
            "store": body.get("store", True),
            "tool_choice": body.get("tool_choice", "auto"),
            "tools": body.get("tools", []),
            "usage": exchange.usage(usage).get("usage"),
            **_tool_usage(exchange),
        }

    def provider_blocks(self, reply: Reply, prompt: Prompt, found: Sequence[str]) -> Iterable[Json]:
        return hosted_items(reply, prompt, found)

    def events(self, exchange: Exchange) -> tuple[list[Json | str], list[Json | str]]:
        response = self.document(exchange)
        opening: Json = {**response, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[Json] = [
            {"type": f"response.{stage}", "response": opening} for stage in ("created", "in_progress")
        ]
        for index, item in enumerate(response["output"]):
            events += [{**event, "output_index": index} for event in _item_events(item)]
        events.append({"type": f"response.{response['status']}", "response": response})
        numbered: list[Json | str] = [{**event, "sequence_number": number} for number, event in enumerate(events)]
        return numbered[:-1], numbered[-1:]

    def late_error(self, error_type: str) -> Json:
        error = super().late_error(error_type)["error"]
        return {**error, "type": "error", "error": error, "sequence_number": 0}


def _tool_usage(exchange: Exchange) -> Json:
    if not exchange.output.reply.reports_tool_usage:
        return {}
    drawn = 1000 * exchange.output.reply.hosted.count("image")
    details = {"input_tokens_details": {"image_tokens": 0, "text_tokens": 0}}
    image = {"input_tokens": 0, **details, "output_tokens": drawn, "total_tokens": drawn}
    return {"tool_usage": {"image_gen": image, "web_search": {"num_requests": web_searches(exchange.output)}}}


def _items(exchange: Exchange, complete: bool) -> list[Json]:
    output, items = exchange.output, [*exchange.output.reply.blocks]
    if output.thinking is not None:
        item_id = f"rs_{output.id}"
        summary = [{"type": "summary_text", "text": output.thinking}] if output.thinking else []
        encrypted = encrypt(item_id, output.thinking)
        items.append({"id": item_id, "type": "reasoning", "summary": summary, "encrypted_content": encrypted})
    said: list[Json] = []
    if output.text:
        content = [{"type": "output_text", "text": output.text, "annotations": [], "logprobs": []}]
        phase = "commentary" if output.calls else "final_answer"
        said.append(
            {"id": f"msg_{output.id}", "type": "message", "role": "assistant", "content": content, "phase": phase}
        )
    for number, call in enumerate(output.calls):
        item = call_item(call, exchange.prompt.request.body.get("tools") or ())
        said.append({"id": f"fc_{output.id}-{number}", **item})
    for item in said:
        item["status"] = "completed" if complete or item is not said[-1] else "incomplete"
    return items + said


def _item_events(item: Json) -> Iterator[Json]:
    empty: Json = {}
    inner: list[Json] = []
    match item.get("type"):
        case "function_call":
            empty = {"arguments": "", "status": "in_progress"}
            inner = _text_events("function_call_arguments", "arguments", item["arguments"])
        case "message":
            empty = {"content": [], "status": "in_progress"}
            inner = _part_events(item["content"], "content_part", "output_text", "content_index")
        case "reasoning":
            # Only the finished item has encrypted content that can be sent back.
            empty = {"summary": [], "encrypted_content": encrypt("", "")}
            inner = _part_events(item["summary"], "reasoning_summary_part", "reasoning_summary_text", "summary_index")
    yield {"type": "response.output_item.added", "item": {**item, **empty}}
    yield from ({**event, "item_id": item.get("id")} for event in inner)
    yield {"type": "response.output_item.done", "item": item}


def _part_events(parts: list[Json], part_name: str, text_name: str, index_name: str) -> list[Json]:
    events = []
    for index, part in enumerate(parts):
        name, key = ("refusal", "refusal") if part["type"] == "refusal" else (text_name, "text")
        added = {"type": f"response.{part_name}.added", "part": {**part, key: ""}}
        done = {"type": f"response.{part_name}.done", "part": part}
        events += [{**event, index_name: index} for event in (added, *_text_events(name, key, part[key]), done)]
    return events


def _text_events(name: str, key: str, text: str) -> list[Json]:
    extra: Json = {"logprobs": []} if name == "output_text" else {}
    deltas = [{"type": f"response.{name}.delta", "delta": piece, **extra} for piece in pieces(text)]
    return [*deltas, {"type": f"response.{name}.done", key: text, **extra}]
