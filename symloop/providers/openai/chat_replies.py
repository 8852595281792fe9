"""Replies of Chat Completions, whole or streamed, as OpenAI and compatible servers write them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from symloop.messages import Block, Reply, Stop, Text, Thinking, clean, to_json
from symloop.providers.base import Progress, WireRequest
from symloop.providers.calls import tool_call
from symloop.providers.failures import error_in_reply
from symloop.providers.openai.replies import reply_of
from symloop.providers.think_tags import NOT_REPLAYED
from symloop.usage import Usage

_STOPS = {
    "stop": Stop.END,
    "eos": Stop.END,
    "tool_calls": Stop.TOOL_USE,
    "length": Stop.OUTPUT_LIMIT,
    "model_length": Stop.CONTEXT_FULL,
    "content_filter": Stop.REFUSED,
    "sensitive": Stop.REFUSED,
    "malformed_function_call": Stop.INVALID,
    "function_call_filter: MALFORMED_FUNCTION_CALL": Stop.INVALID,
}
# A router gives the model's own reason too, which can say more.
_NATIVE_STOPS = {"refusal": Stop.REFUSED, "model_context_window_exceeded": Stop.CONTEXT_FULL}
# Servers want their reasoning back under the name that they gave it. The first one present holds all of it.
_REASONING_FIELDS = ("reasoning_details", "reasoning_content", "reasoning")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_content", "reasoning_text")
_DETAIL_TEXTS = ("text", "summary")


def read_completion(response: dict[str, Any], platform: str, request: WireRequest) -> Reply:
    """The reply in a whole response of Chat Completions."""
    if response.get("error"):
        raise error_in_reply(response["error"], request.body)
    choice = response["choices"][0]
    if choice.get("error") or choice.get("finish_reason") == "error":
        raise error_in_reply(choice.get("error") or "The provider failed in mid-reply.", request.body)
    message = choice["message"]
    stop = _NATIVE_STOPS.get(choice.get("native_finish_reason")) or _STOPS.get(choice["finish_reason"], Stop.UNKNOWN)
    usage = Usage.from_chat_completions(response["usage"]) if response.get("usage") else None
    if usage and (ran := message.get("executed_tools")):  # Groq's own tools, which it charges for apart.
        usage = replace(usage, unreported_tools=("executed_tools",), provider_tool_calls=len(ran))
    blocks, refusal = _blocks(message), message.get("refusal")
    return reply_of(response, blocks, stop=stop, usage=usage, refusal=refusal, platform=platform, request=request)


def _blocks(message: dict[str, Any]) -> Iterator[Block]:
    if name := next((name for name in _REASONING_FIELDS if message.get(name)), None):
        readable = message.get("reasoning_content") or message.get("reasoning") or ""
        yield Thinking(clean(readable), to_json({name: message[name]}))
    thinking, text = _split_content(message.get("content"))
    if thinking:
        yield Thinking(clean(thinking), NOT_REPLAYED)
    if text := text or message.get("refusal") or "":
        yield Text(clean(text))
    for call in message.get("tool_calls") or ():
        echoed = to_json({"extra_content": call["extra_content"]}) if call.get("extra_content") else None
        yield tool_call(call.get("id"), call["function"].get("name"), call["function"].get("arguments"), echoed)


def _split_content(content: str | list[dict[str, Any]] | None) -> tuple[str, str]:
    """The reasoning and the text. Mistral and some gateways send both as the parts of one list."""
    if not isinstance(content, list):
        return "", content or ""
    thinking = "".join([_all_text(part) for part in content if part.get("type") in _REASONING_PARTS])
    return thinking, "".join([part.get("text") or "" for part in content if part.get("type") not in _REASONING_PARTS])


def _all_text(part: Any) -> str:
    if isinstance(part, dict):
        return _all_text([part.get(name) for name in ("text", "summary", *_REASONING_PARTS)])
    return "".join(map(_all_text, part)) if isinstance(part, list) else part or ""


class CompletionAssembler:
    """Rebuilds a whole completion from the chunks of its stream."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._has_begun = False
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._thinking_parts: list[dict[str, Any]] = []
        self._executed_tools: list[Any] = []
        self._details: list[dict[str, Any]] = []
        self._calls: list[dict[str, Any]] = []
        self._open_calls: dict[object, dict[str, Any]] = {}
        self._ending: dict[str, Any] = {}
        self._top_level: dict[str, Any] = {}

    def feed(self, chunk: dict[str, Any]) -> None:
        if chunk.get("usage"):  # Counts are cumulative: the last ones win.
            self._top_level["usage"] = chunk["usage"]
        for name in ("service_tier", "id", "model"):
            if chunk.get(name):
                self._top_level[name] = chunk[name]
        for choice in chunk.get("choices") or ():
            if not self._has_begun:
                self._has_begun = True
                self._progress.began()
            for name, value in (choice.get("delta") or {}).items():
                if value:
                    self._add(name, value)
            if choice.get("finish_reason"):
                self._ending = choice

    def _add(self, name: str, value: Any) -> None:
        match name:
            case "content":
                thinking, text = _split_content(value)
                if thinking:
                    self._thinking_parts.append({"type": "thinking", "text": thinking})
                    self._progress.thinking(thinking)
                if text:
                    self._texts[name].append(text)
                    self._progress.text(text)
            case "executed_tools":
                self._executed_tools += value
            case "reasoning" | "reasoning_content":
                self._texts[name].append(value)
                if len(self._texts["reasoning"]) != len(self._texts["reasoning_content"]):  # Some send both.
                    self._progress.thinking(value)
            case "refusal":
                self._texts[name].append(value)
            case "tool_calls":
                for delta in value:
                    self._add_to_call(delta)
            case "reasoning_details":
                self._details += value

    def _add_to_call(self, delta: dict[str, Any]) -> None:
        index, call_id, function = delta.get("index"), delta.get("id"), delta.get("function") or {}
        call, name = self._open_calls.get(index), function.get("name")
        # Some servers give every call the same index, or none. Then a name starts the next, unless its id is known.
        if call is None or (name and call["name"] and not _continues(call, call_id, name, function)):
            call = self._open_calls[index] = {"id": None, "name": "", "fragments": [], "number": len(self._calls)}
            self._calls.append(call)
        call["id"], call["name"] = call["id"] or call_id, call["name"] or name or ""
        if fragment := function.get("arguments"):
            call["fragments"].append(fragment if isinstance(fragment, str) else to_json(fragment))
            self._progress.tool_arguments(call["number"], call["name"], call["fragments"][-1])
        if delta.get("extra_content"):
            call["extra_content"] = delta["extra_content"]

    def response(self) -> dict[str, Any] | None:
        if not self._ending:
            return None
        message: dict[str, Any] = {name: "".join(fragments) for name, fragments in self._texts.items()}
        message["content"] = [*self._thinking_parts, {"type": "text", "text": message.get("content")}]
        message["executed_tools"] = self._executed_tools
        message["reasoning_details"] = _joined(self._details)
        message["tool_calls"] = [
            {**call, "function": {"name": call["name"], "arguments": "".join(call["fragments"])}}
            for call in self._calls
        ]
        return {**self._top_level, "choices": [{**self._ending, "message": message}]}


def _continues(call: dict[str, Any], call_id: str | None, name: str, function: dict[str, Any]) -> bool:
    """Whether a delta that has a name only repeats it, in the middle of the open call."""
    if name != call["name"] or (call_id and call_id != call["id"]):
        return False
    starts_anew = str(function.get("arguments") or "").startswith("{")
    return not (starts_anew and tool_call("", name, "".join(call["fragments"]), None).arguments)


def _joined(deltas: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenRouter streams a block of reasoning in fragments, and its signature, which closes it, last."""
    details: list[dict[str, Any]] = []
    for delta in deltas:
        last = details[-1] if details else {}
        is_same = (last.get("type"), last.get("index")) == (delta.get("type"), delta.get("index"))
        if last and is_same and not last.get("signature") and "data" not in last:
            texts = {name: (last.get(name) or "") + delta[name] for name in _DETAIL_TEXTS if delta.get(name)}
            last |= {name: value for name, value in delta.items() if value} | texts
        else:
            details.append(dict(delta))
    return details
