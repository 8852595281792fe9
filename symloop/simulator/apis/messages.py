"""Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import Iterator

from symloop.simulator.apis.base import Api, Exchange, check_limit, refuse_extra, require, words
from symloop.simulator.apis.claude_prompt import ClaudeReader
from symloop.simulator.billing import web_searches
from symloop.simulator.output import Output, pieces
from symloop.simulator.prompt import Prompt
from symloop.simulator.wire import Json, Rejection, compact

VERSION = "2026-10-21"

FIELDS = words(
    "billing_policy cache_control compaction container context_management diagnostics fallback_credit_token "
    "fallbacks inference_geo max_tokens mcp_servers messages metadata model output_config resumption "
    "server_timeout_minutes service_tier speed stop_sequences stream system thinking thread tool_choice tools "
    "user_profile_id workspace_id"
)
_RETIRED_FIELDS = words("temperature top_p top_k output_format")
_NOT_FOR_COUNTING = words("max_tokens stream metadata stop_sequences service_tier inference_geo diagnostics container")
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class Messages(Api):
    """The Messages API as Anthropic itself serves it."""

    platform = "anthropic"
    call_prefix = "toolu_"
    fields = FIELDS

    def __init__(self, settings_keep_system: bool) -> None:
        self._settings_keep_system = settings_keep_system
        self._paused_texts: set[int] = set()

    def version(self, prompt: Prompt) -> str | None:
        """The API version that the request asks for."""
        return prompt.request.headers.get("anthropic-version")

    def read(self, prompt: Prompt) -> None:
        body, version = prompt.request.body, self.version(prompt)
        require(version, "anthropic-version: Field required")
        require("thread" not in body, "thread: Server-held threads are not simulated. Send the whole history.")
        known = self.fields if version == VERSION else self.fields | _RETIRED_FIELDS
        refuse_extra(body, known - _NOT_FOR_COUNTING if prompt.counting else known)
        if not prompt.counting:
            check_limit(prompt, "max_tokens", body["max_tokens"], 0)
            prompt.prewarm = body["max_tokens"] == 0
        prompt.surcharges = [f"{name}:{body[name]}" for name in ("speed", "inference_geo") if body.get(name)]
        ClaudeReader(body, prompt).read(self._paused_texts, self._settings_keep_system)

    def is_free(self, output: Output) -> bool:
        return output.stop == "refusal" and not output.tokens and output.reply.refusal_category not in _BILLED_REFUSALS

    def document(self, exchange: Exchange) -> Json:
        output = exchange.output
        content = [*output.reply.blocks]
        if output.thinking is not None:
            signature = exchange.prompt.sign(output.thinking)
            content.append({"type": "thinking", "thinking": output.thinking, "signature": signature})
        if output.text:
            content.append({"type": "text", "text": output.text})
        for call in output.calls:
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": _parsed(call.arguments)})
        if output.stop in ("pause_turn", "compaction") and content:
            self._paused_texts.add(hash(content[-1].get("text")))
        refusal = {"type": "refusal", "category": output.reply.refusal_category, "explanation": None}
        return {
            "id": f"msg_{exchange.id}",
            "type": "message",
            "role": "assistant",
            "model": exchange.prompt.model.id,
            "content": content,
            "stop_reason": output.stop,
            "stop_sequence": None,
            "stop_details": refusal if output.stop == "refusal" else None,
            **exchange.usage(_usage(exchange)),
        }

    def events(self, exchange: Exchange) -> tuple[list[Json | str], list[Json | str]]:
        message, usage = self.document(exchange), _usage(exchange)
        ending = {name: message[name] for name in ("stop_reason", "stop_sequence", "stop_details")}
        first_usage = exchange.usage({**usage, "output_tokens": min(1, exchange.output.tokens)})
        opening = {**message, **dict.fromkeys(ending), "content": [], **first_usage}
        events: list[Json | str] = [{"type": "message_start", "message": opening}, {"type": "ping"}]
        written = {call.id: call.arguments for call in exchange.output.calls}
        for index, block in enumerate(message["content"]):
            events += _block_events(index, block, written.get(block.get("id")))
        last_usage = exchange.usage(
            {name: count for name, count in usage.items() if name.endswith(("_tokens", "_use"))}
        )
        return events, [{"type": "message_delta", "delta": ending, **last_usage}, {"type": "message_stop"}]

    def error(self, rejection: Rejection) -> Json:
        error: Json = {"type": _ERROR_TYPES.get(rejection.status, "api_error"), "message": str(rejection)}
        if rejection.code:
            error["details"] = {"error_code": rejection.code}
        return {"type": "error", "error": error, "request_id": "req_simulated"}

    def late_error(self, error_type: str) -> Json:
        return {"type": "error", "error": {"type": error_type, "message": f"Simulated {error_type}"}}

    def garbled_frame(self, text: str) -> bytes:
        return b"event: message_delta\n" + self.frame(text)


def _parsed(arguments: str) -> object:
    """As much of the arguments as can be read, when they were cut or are broken."""
    from pydantic_core import from_json

    try:
        return from_json(arguments, allow_partial=True)
    except ValueError:
        return {}


def _usage(exchange: Exchange) -> Json:
    receipt, body = exchange.receipt, exchange.prompt.request.body
    usage = {
        "input_tokens": receipt.uncached,
        "cache_creation_input_tokens": sum(receipt.written.values()),
        "cache_read_input_tokens": receipt.read,
        "cache_creation": {f"ephemeral_{ttl}_input_tokens": receipt.written.get(ttl, 0) for ttl in ("5m", "1h")},
        "output_tokens": exchange.output.tokens,
        "service_tier": "standard",
        "inference_geo": body.get("inference_geo") or "global",
    }
    if body.get("speed"):
        usage["speed"] = body["speed"]
    if searches := web_searches(exchange.output):
        usage["server_tool_use"] = {"web_search_requests": searches, "web_fetch_requests": 0}
    return usage


def _block_events(index: int, block: Json, arguments: str | None) -> Iterator[Json]:
    deltas: list[Json] = []
    match block.get("type"):
        case "text":
            deltas = [{"type": "text_delta", "text": piece} for piece in pieces(block["text"])]
            block = {**block, "text": ""}
        case "thinking":
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(block["thinking"])]
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
            block = {**block, "thinking": "", "signature": ""}
        case "tool_use" | "server_tool_use":
            written = compact(block["input"]) if arguments is None else arguments
            # A call with no arguments arrives as one empty piece.
            parts = ["", *pieces("" if written == "{}" else written)]
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in parts]
            block = {**block, "input": {}}
    yield {"type": "content_block_start", "index": index, "content_block": block}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}
