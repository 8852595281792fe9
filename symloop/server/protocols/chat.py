"""OpenAI's Chat Completions API."""

from __future__ import annotations

import re
from collections.abc import Set
from functools import partial
from itertools import takewhile

from symloop.messages import Media, Message, Text, ToolCall, ToolSpec
from symloop.results import Outcome
from symloop.server.client_request import ClientReply, ClientRequest
from symloop.server.output_format import OPENAI_PLATFORMS, OutputFormat
from symloop.server.problems import Problem
from symloop.server.protocols import base
from symloop.server.protocols.base import Json, read_each, read_text, unsupported
from symloop.usage import Usage

_FINISH_REASONS = {
    Outcome.AWAITING_TOOLS: "tool_calls",
    Outcome.REFUSED: "content_filter",
    **dict.fromkeys(base.CUT_SHORT, "length"),
}
_ERROR_CODES = {401: "invalid_api_key", 402: "insufficient_quota", 404: "not_found", 413: "request_too_large"}
_DATA_URL = re.compile(r"data:([^;,]+);base64,")


class ChatBody(base.Body):
    """A request to /v1/chat/completions."""

    max_completion_tokens: base.OutputLimit = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    stream_options: Json | None = None
    response_format: Json | None = None


class ChatCompletions(base.Protocol[ChatBody]):
    """One request and its response, in the Chat Completions format."""

    body_type = ChatBody
    platforms = OPENAI_PLATFORMS
    ignored_fields = frozenset(
        {"temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty", "reasoning_effort"}
        | {"verbosity", "prediction", "service_tier", "store", "metadata", "user", "safety_identifier"}
        | {"cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    no_op_values = {
        "n": 1,
        "stop": [],
        "logprobs": False,
        "logit_bias": {},
        "modalities": ["text"],
    }

    def read_request(self, platforms: Set[str]) -> ClientRequest:
        body = self.body
        tools = list(read_each(body.tools, "tools", partial(self._tool, platforms=platforms)))
        messages = list(read_each(body.messages, "messages", _message))
        # Later system messages stay where they are, as the user's: moving them up would change the prefix.
        opening = len(list(takewhile(lambda message: message["role"] in ("system", "developer"), body.messages)))
        system = [block.text for message in messages[:opening] for block in message.blocks if isinstance(block, Text)]
        system += _tool_rules(tools, body.tool_choice or "auto", body.parallel_tool_calls is False)
        return self._request(
            system=system,
            tools=tools,
            messages=messages[opening:],
            limit=body.max_completion_tokens or body.max_tokens,
            output_format=_output_format(body.response_format),
        )

    def response_body(self, reply: ClientReply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else ""), "refusal": None}
        if reply.calls:
            message["tool_calls"] = [_tool_call(call) for call in reply.calls]
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply), "logprobs": None}
        whole = self._envelope("chat.completion", [choice])
        return whole | {"usage": _usage(reply.result.usage), "symloop": reply.details()}

    def first_event(self) -> bytes:
        return base.event(self._chunk({"role": "assistant", "content": ""}))

    def text_event(self, text: str) -> bytes:
        return base.event(self._chunk({"content": text}))

    def last_events(self, reply: ClientReply) -> bytes:
        calls = [{"index": index, **_tool_call(call)} for index, call in enumerate(reply.calls)]
        chunks = [self._chunk({"tool_calls": calls})] if calls else []
        chunks.append(self._chunk({}, _finish_reason(reply)) | {"symloop": reply.details()})
        if (self.body.stream_options or {}).get("include_usage"):
            chunks.append(self._envelope("chat.completion.chunk", []) | {"usage": _usage(reply.result.usage)})
        return b"".join(map(base.event, chunks)) + b"data: [DONE]\n\n"

    @staticmethod
    def error_body(problem: Problem) -> Json:
        kind = "invalid_request_error" if problem.status < 500 else "server_error"
        kind = "insufficient_quota" if problem.status == 402 else kind
        return {"error": {**problem.fields, "type": kind, "param": None, "code": _ERROR_CODES.get(problem.status)}}

    def error_event(self, problem: Problem) -> bytes:
        return base.event(self.error_body(problem))

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        return self._envelope("chat.completion.chunk", [{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        identity = {"id": f"chatcmpl-{self.id}", "object": kind, "created": self.created, "model": self.body.model}
        return identity | {"choices": choices}

    def _tool(self, tool: Json, where: str, *, platforms: Set[str]) -> ToolSpec:
        match tool:
            case {"type": "function", "function": {"name": str()} as function, **beside}:
                self.ignored |= {f"tools.{name}" for name in beside}
                return self._tool_spec(function, where, schema_field="parameters", platforms=platforms)
        raise unsupported(where, "a function: tools that the provider defines or runs are refused")


def _output_format(wanted: Json | None) -> OutputFormat | None:
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return OutputFormat(field="response_format", schema=None)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **fields}} if schema:
            kept = {name: fields[name] for name in ("name", "description", "strict") if fields.get(name) is not None}
            return OutputFormat(field="response_format", schema=schema, openai_fields=kept)
    raise unsupported("response_format", "the type text, json_object, or json_schema with a schema")


def _tool_rules(tools: list[ToolSpec], choice: str | Json, one_at_a_time: bool) -> list[str]:
    match choice:
        case "auto" | "none" | "required":
            return base.tool_rules(tools, choice, None, one_at_a_time)
        case {"type": "function", "function": {"name": str(name)}}:
            return base.tool_rules(tools, "required", name, one_at_a_time)
    raise unsupported("tool_choice", "auto, none, required or a function's name")


def _message(message: Json, where: str) -> Message:
    content = message.get("content"), f"{where}.content"
    match message:
        case {"role": "system" | "developer"}:
            return Message("user", tuple(read_each(*content, read_text)))
        case {"role": "user"}:
            return Message("user", tuple(read_each(*content, _content)))
        case {"role": "tool", "tool_call_id": str(call_id)}:
            return Message("user", (base.tool_result(call_id, read_each(*content, _content)),))
        case {"role": "assistant"}:
            calls = read_each(message.get("tool_calls"), f"{where}.tool_calls", _call)
            return Message("assistant", (*read_each(*content, read_text), *calls))
    raise unsupported(where, "a system, developer, user, assistant or tool message")


def _call(call: Json, where: str) -> ToolCall:
    match call:
        case {"id": str(call_id), "function": {"name": str(name), "arguments": str(arguments)}}:
            return ToolCall(call_id, name, arguments)
    raise unsupported(where, "an id, and a function with a name and arguments")


def _content(part: Json, where: str) -> Text | Media:
    match part:
        case {"type": "text", "text": str(text)}:
            return Text(text)
        case {"image_url": {"url": str(url)}} | {"file": {"file_data": str(url)}} if found := _DATA_URL.match(url):
            return base.read_media(url[found.end() :], found[1], where)
    raise unsupported(where, "text, or an image or a PDF as a data: URL")


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}


def _finish_reason(reply: ClientReply) -> str:
    return _FINISH_REASONS.get(reply.result.outcome, "stop")


def _usage(usage: Usage) -> Json:
    cached = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {name: count for name, count in cached.items() if count is not None},
    }
