"""Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import Set
from functools import partial
from typing import Any, ClassVar

from symloop.messages import Block, Media, Message, Text, ToolCall, ToolSpec, to_json
from symloop.results import Outcome
from symloop.server.client_request import ClientReply, ClientRequest
from symloop.server.output_format import CLAUDE_PLATFORMS, OutputFormat
from symloop.server.problems import Problem
from symloop.server.protocols import base
from symloop.server.protocols.base import Content, Json, read_each, read_text, unsupported
from symloop.usage import Usage

_STOP_REASONS = {
    Outcome.AWAITING_TOOLS: "tool_use",
    Outcome.REFUSED: "refusal",
    **dict.fromkeys(base.CUT_SHORT, "max_tokens"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessagesBody(base.Body):
    """A request to /v1/messages."""

    system: Content = None
    tool_choice: Json | None = None
    output_config: Json | None = None
    output_format: Json | None = None
    thread: Json | None = None


class Messages(base.Protocol[MessagesBody]):
    """One request and its response, in the Messages format."""

    body_type = MessagesBody
    platforms = CLAUDE_PLATFORMS
    ignored_fields = frozenset(
        {"temperature", "top_p", "top_k", "thinking", "speed", "service_tier", "inference_geo", "metadata"}
        | {"cache_control", "context_management", "diagnostics"}
    )
    no_op_values: ClassVar[Json] = {"stop_sequences": [], "mcp_servers": []}
    _has_text = False

    def read_request(self, platforms: Set[str]) -> ClientRequest:
        body = self.body
        if body.thread:  # On this code, the SDK's tool runner sends whole histories instead.
            message = "thread: This server keeps no threads. Send the whole history, or use X-Session-Id."
            raise Problem(400, message, details={"error_code": "thread_unsupported_request"})
        config = body.output_config or {}
        self.ignored |= {f"output_config.{name}" for name in config if name != "format"}
        tools = list(read_each(body.tools, "tools", partial(self._tool, platforms=platforms)))
        system = [text.text for text in read_each(body.system, "system", read_text)]
        messages = list(read_each(body.messages, "messages", _message))
        return self._request(
            system=system + _tool_rules(tools, body.tool_choice),
            tools=tools,
            messages=messages,
            limit=body.max_tokens,
            output_format=_output_format(config.get("format") or body.output_format),
        )

    def response_body(self, reply: ClientReply) -> Json:
        content = [{"type": "text", "text": reply.text}] if reply.text else []
        content += [_tool_use(call, call.arguments) for call in reply.calls]
        return self._envelope(content, _stop_reason(reply), reply.result.usage) | {"symloop": reply.details()}

    def first_event(self) -> bytes:
        return _event("message_start", message=self._envelope([], None, Usage()))

    def text_event(self, text: str) -> bytes:
        start = b"" if self._has_text else _start(0, {"type": "text", "text": ""})
        self._has_text = True
        return start + _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def last_events(self, reply: ClientReply) -> bytes:
        events = [_event("content_block_stop", index=0)] if self._has_text else []
        for index, call in enumerate(reply.calls, self._has_text):
            arguments = {"type": "input_json_delta", "partial_json": to_json(call.arguments)}
            events += [
                _start(index, _tool_use(call, {})),
                _event("content_block_delta", index=index, delta=arguments),
                _event("content_block_stop", index=index),
            ]
        stop = {"stop_reason": _stop_reason(reply), "stop_sequence": None}
        events.append(_event("message_delta", delta=stop, usage=_usage(reply.result.usage), symloop=reply.details()))
        return b"".join([*events, _event("message_stop")])

    @staticmethod
    def error_body(problem: Problem) -> Json:
        kind = _ERROR_TYPES.get(problem.status, "invalid_request_error" if problem.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, **problem.fields}}

    def error_event(self, problem: Problem) -> bytes:
        return base.event(self.error_body(problem), "error")

    def _envelope(self, content: list[Json], stop_reason: str | None, usage: Usage) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.body.model,
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _tool(self, tool: Json, where: str, *, platforms: Set[str]) -> ToolSpec:
        match tool:
            case {"name": str(), "input_schema": _} if tool.get("type") in (None, "custom"):
                return self._tool_spec(tool, where, schema_field="input_schema", platforms=platforms)
        raise unsupported(where, "a name and an input_schema: tools that the provider defines or runs are refused")


def _output_format(wanted: object) -> OutputFormat | None:
    match wanted:
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)} if schema:
            return OutputFormat(field="output_config.format", schema=schema)
    raise unsupported("output_config.format", "the type json_schema, with a schema")


def _tool_rules(tools: list[ToolSpec], choice: Json | None) -> list[str]:
    one_at_a_time = bool(choice and choice.get("disable_parallel_tool_use"))
    match choice:
        case None:
            return []
        case {"type": "auto" | "none" | "any" as kind}:
            return base.tool_rules(tools, "required" if kind == "any" else kind, None, one_at_a_time)
        case {"type": "tool", "name": str(name)}:
            return base.tool_rules(tools, "required", name, one_at_a_time)
    raise unsupported("tool_choice", "auto, none, any or a tool's name")


def _message(message: Json, where: str) -> Message:
    match message:
        case {"role": "assistant", "content": content}:
            return Message("assistant", tuple(read_each(content, f"{where}.content", _assistant_block)))
        case {"role": "user" | "system", "content": content}:
            return Message("user", tuple(read_each(content, f"{where}.content", _user_block)))
    raise unsupported(where, "a role and content")


def _assistant_block(block: Json, where: str) -> Block | None:
    match block:
        case {"type": "thinking" | "redacted_thinking"}:
            return None  # Its signature is valid only for the prefix that it was made with, which is not ours.
        case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
            return ToolCall(call_id, name, to_json(arguments))
    return read_text(block, where)


def _user_block(block: Json, where: str) -> Block:
    match block:
        case {"type": "tool_result", "tool_use_id": str(call_id)}:
            content = read_each(block.get("content"), f"{where}.content", _content)
            return base.tool_result(call_id, content, is_error=bool(block.get("is_error")))
    return _content(block, where)


def _content(block: Json, where: str) -> Text | Media:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return Text(text)
        case {"type": "image" | "document", "source": {"type": "base64", "data": str(data), "media_type": str(kind)}}:
            return base.read_media(data, kind, where)
    raise unsupported(where, "text, or an image or a PDF in base64")


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _stop_reason(reply: ClientReply) -> str:
    return _STOP_REASONS.get(reply.result.outcome, "end_turn")


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.uncached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        "output_tokens": usage.output_tokens,
    }


def _start(index: int, block: Json) -> bytes:
    return _event("content_block_start", index=index, content_block=block)


def _event(kind: str, **fields: Any) -> bytes:
    return base.event({"type": kind, **fields}, kind)
