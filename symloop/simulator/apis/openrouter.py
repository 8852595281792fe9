"""OpenRouter: Chat Completions in front of other providers, with its own charge and sticky routing."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable

from cachetools import LRUCache

from symloop.simulator.apis.base import Exchange, as_parts, require, without
from symloop.simulator.apis.chat import Chat
from symloop.simulator.apis.chat_prompt import read_chat, read_limit
from symloop.simulator.apis.claude_prompt import ClaudeReader
from symloop.simulator.apis.gpt import BREAKPOINT, inline_data
from symloop.simulator.output import pieces
from symloop.simulator.prompt import Prompt
from symloop.simulator.wire import Json, Rejection

_STICKY_S = 600
_CLAUDE_FORMAT = "anthropic-claude-v1"
_LATE_STATUSES = {"overloaded_error": 529, "rate_limit_error": 429, "invalid_request_error": 400}


class OpenRouter(Chat):
    """OpenRouter's Chat Completions. A request for Claude is translated, and held to Claude's rules."""

    platform = "openrouter"

    def __init__(self, settings_keep_system: bool, hosts: int) -> None:
        self._settings_keep_system = settings_keep_system
        self._hosts = itertools.cycle(range(hosts))
        self._sticky: LRUCache[tuple[str, str], tuple[int, float]] = LRUCache(100_000)

    def read(self, prompt: Prompt) -> None:
        body = prompt.request.body
        require(len(_session(prompt) or "") <= 256, "session_id: at most 256 characters")
        if not _caches_like_claude(prompt):
            read_limit(body, prompt)
            read_chat(_for_others(body, prompt), prompt)
            return
        read_limit(body, prompt, least=0 if prompt.model.rules.prewarm else 1)
        require(
            prompt.model.rules.automatic or "cache_control" not in body, "cache_control: not supported by this host"
        )
        prompt.prewarm = prompt.output_limit == 0
        prompt.depend_on((body.get("reasoning"), body.get("reasoning_effort")))
        ClaudeReader(_for_claude(body), prompt).read(frozenset(), self._settings_keep_system)

    def host(self, prompt: Prompt) -> int:
        """A session stays with its host until it has been idle for a while. Any other request takes the next host."""
        request, session = prompt.request, _session(prompt)
        if (request.body.get("provider") or {}).get("order"):
            return 0
        if session is None:
            return next(self._hosts)
        host, until = self._sticky.get((request.model, session), (0, -1.0))
        if request.started_at >= until:
            host = next(self._hosts)
        self._sticky[request.model, session] = host, request.started_at + _STICKY_S
        return host

    def reasoning(self, exchange: Exchange) -> Json:
        text = exchange.output.thinking
        if text is None:
            return {}
        return {"reasoning": text, **_details(exchange, text=text, signature=exchange.prompt.sign(text))}

    def reasoning_deltas(self, exchange: Exchange) -> list[Json]:
        text = exchange.output.thinking
        if text is None:
            return []
        deltas = [{"reasoning": piece, **_details(exchange, text=piece)} for piece in pieces(text)]
        return [*deltas, _details(exchange, signature=exchange.prompt.sign(text))]

    def ending(self, exchange: Exchange) -> Json:
        return {**super().ending(exchange), "native_finish_reason": exchange.output.stop}

    def streams_usage(self, exchange: Exchange) -> bool:
        return True

    def usage(self, exchange: Exchange) -> Json:
        return {**super().usage(exchange), "cost": exchange.charge.pico / 10**12, "is_byok": False}

    def error(self, rejection: Rejection) -> Json:
        metadata = {"metadata": {"error_code": rejection.code}} if rejection.code else {}
        return {"error": {"code": rejection.status, "message": str(rejection), **metadata}}

    def late_error(self, error_type: str) -> Json:
        error = self.error(Rejection(f"Simulated {error_type}", _LATE_STATUSES.get(error_type, 502)))
        return {**error, "choices": [{"index": 0, "delta": {"content": ""}, "finish_reason": "error"}]}


def _is_claude(prompt: Prompt) -> bool:
    return "claude" in prompt.model.id


def _caches_like_claude(prompt: Prompt) -> bool:
    """Alibaba's models take Claude's markers too."""
    return _is_claude(prompt) or (prompt.model.id.startswith("qwen/") and bool(prompt.model.rules.slots))


def _session(prompt: Prompt) -> str | None:
    body = prompt.request.body
    return body.get("session_id") or prompt.request.headers.get("x-session-id") or body.get("prompt_cache_key")


def _details(exchange: Exchange, **fields: str) -> Json:
    form = _CLAUDE_FORMAT if _is_claude(exchange.prompt) else "unknown"
    return {"reasoning_details": [{"type": "reasoning.text", **fields, "format": form, "index": 0}]}


def _for_others(body: Json, prompt: Prompt) -> Json:
    """`cache_control` becomes a breakpoint where the model has them, and loses its TTL."""

    def translated(part: Json) -> Json:
        marked = prompt.model.rules.slots and "cache_control" in part
        return without(part, "cache_control") | ({BREAKPOINT: {"mode": "explicit"}} if marked else {})

    messages = [{**message, "content": _content(message, translated)} for message in body["messages"]]
    return {**body, "messages": messages, "tools": [without(tool, "cache_control") for tool in body.get("tools") or ()]}


def _for_claude(body: Json) -> Json:
    system, messages = [], []
    for message in body["messages"]:
        role, blocks = message["role"], _content(message, _claude_block)
        if role == "tool":
            marked = next((block for block in blocks if "cache_control" in block), {})
            content = [without(block, "cache_control") for block in blocks if block.get("text") != ""]
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
            role, blocks = "user", [result | _marker(marked)]
        elif role == "assistant":
            said = [block for block in blocks if block != {"type": "text", "text": ""}]
            blocks = [*_thinking(message), *said, *map(_tool_use, message.get("tool_calls") or ())]
        if role in ("system", "developer"):
            system += blocks
        else:
            messages.append({"role": role, "content": blocks})
    choice = body.get("tool_choice") or "auto"
    kind = {"required": "any"}.get(choice, choice) if isinstance(choice, str) else "tool"
    return {
        "tools": [_claude_tool(tool) for tool in body.get("tools") or ()],
        "system": system,
        "messages": messages,
        "tool_choice": {"type": kind, "disable_parallel_tool_use": body.get("parallel_tool_calls") is False},
        "output_config": {"format": body.get("response_format")},
        **_marker(body),
    }


def _content(message: Json, translate: Callable[[Json], Json]) -> list[Json]:
    return [translate(part) for part in as_parts(message.get("content"))]


def _marker(fields: Json) -> Json:
    control = fields.get("cache_control") or (BREAKPOINT in fields and {"type": "ephemeral"})
    return {"cache_control": control} if control else {}


def _claude_block(part: Json) -> Json:
    match part["type"]:
        case "image_url":
            kind, url = "image", part["image_url"]["url"]
        case "file":
            kind, url = "document", part["file"]["file_data"]
        case _:
            return without(part, BREAKPOINT) | _marker(part)
    return {"type": kind, "source": {"type": "url", "url": url, "data": inline_data(url)}, **_marker(part)}


def _claude_tool(tool: Json) -> Json:
    function = tool["function"]
    schema = function.get("parameters") or {"type": "object"}
    return {**without(function, "parameters"), "input_schema": schema, **_marker(tool)}


def _thinking(message: Json) -> list[Json]:
    return [
        {"type": "thinking", "thinking": detail.get("text", ""), "signature": detail.get("signature")}
        for detail in message.get("reasoning_details") or ()
        if (detail["type"], detail.get("format", _CLAUDE_FORMAT)) == ("reasoning.text", _CLAUDE_FORMAT)
    ]


def _tool_use(call: Json) -> Json:
    function = call["function"]
    try:
        arguments = json.loads(function["arguments"])
    except ValueError:
        arguments = {}
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}
