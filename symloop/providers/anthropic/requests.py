"""Request bodies of the Messages API."""

from __future__ import annotations

from base64 import b64encode
from typing import Any

from symloop.messages import Block, Media, Message, Opaque, Text, Thinking, ToolCall, ToolResult, ToolSpec, json_bytes
from symloop.models import Model
from symloop.providers.wire import (
    Piece,
    RequestHead,
    RequestTail,
    Wire,
    cache_control,
    checked_options,
    digests,
    members,
    nested,
    portable_id,
    ttl_of,
    unpriced,
)

_REFUSED = {
    *("model", "messages", "system", "tools", "max_tokens", "stream", "thread", "mcp_servers", "billing_policy"),
    *("compaction", "context_management", "fallbacks", "fallback_credit_token", "resumption", "server_timeout_minutes"),
}
_BREAK_THE_CACHE = ("thinking", "output_config", "tool_choice", "speed")
_FREE_OF_CHARGE = {"speed:standard", "inference_geo:global"}


class MessagesWire(Wire):
    """The Messages API: one piece for each tool, each layer of instructions and each content block."""

    def __init__(self, model: Model, request_head: RequestHead) -> None:
        super().__init__(model)
        self._read_options(checked_options(request_head.options, _REFUSED))
        lead = b'{"model":' + json_bytes(model.id)
        self.head = head = list[Piece]()
        for index, spec in enumerate(request_head.tools):
            # A deferred tool is outside the prefix, and may not be marked.
            markable = not (spec.native or {}).get("defer_loading")
            head.append(
                Piece(
                    "tool", b"," if index else lead + b',"tools":[', _tool(spec), mark_at=int(markable), label=spec.name
                )
            )
        lead = b"]" if head else lead
        for index, text in enumerate(request_head.instructions):
            data = json_bytes(_content(Text(text)))
            head.append(Piece("instructions", b"," if index else lead + b',"system":[', data, mark_at=1))
        self._open_messages = (b"]" if head else lead) + b',"messages":['

    def _read_options(self, options: dict[str, Any]) -> None:
        if "effort" in options:
            options["output_config"] = {**nested(options, "output_config"), "effort": options.pop("effort")}
        if betas := options.pop("betas", None):
            self.headers = {"anthropic-beta": betas if isinstance(betas, str) else ",".join(betas)}
        if "cache_control" in options:
            self.own_automatic = ttl_of(options.pop("cache_control"))
        if "old_bedrock_version" in self.model.rules.quirks:
            options.setdefault("anthropic_version", "bedrock-2023-05-31")
        self.options = options
        self._options = members(options)
        self.has_output_schema = "format" in nested(options, "output_config")
        self.settings = digests(options, _BREAK_THE_CACHE)
        self.surcharges = [f"{name}:{options[name]}" for name in ("speed", "inference_geo") if name in options]
        prices = self.model.prices
        if prices and (unknown := set(self.surcharges) - _FREE_OF_CHARGE - prices.surcharges.keys()):
            raise unpriced(min(unknown), self.model)

        match options:
            case {"thinking": {"type": "enabled", "budget_tokens": int(thinking_tokens)}}:
                # The limit must exceed the budget, and lowering the budget would lose the cache.
                self.min_output_tokens = thinking_tokens + 1
            case {"output_config": {"format": _}} | {"tool_choice": {"type": "any" | "tool"}}:
                self.refresh_output_tokens = 1  # Zero is refused with these.
            case _:
                self.refresh_output_tokens = 0 if self.model.rules.prewarm else 1

    def encode(self, message: Message, previous: Message | None, *, stale: bool) -> list[Piece]:
        if previous and previous.role == message.role:
            lead = b","
        else:
            lead = (b"]}," if previous else self._open_messages) + b'{"role":"%b","content":[' % message.role.encode()
        is_ours = message.origin == self.model.platform
        pieces: list[Piece] = []
        for block in message.blocks:
            if piece := _piece(block, b"," if pieces else lead, message.role, is_ours, stale):
                pieces.append(piece)
        return pieces

    def marker(self, ttl: str) -> bytes:
        return cache_control(ttl)

    def tail(self, tail: RequestTail) -> bytes:
        return b']}]%b%b,"max_tokens":%d%b}' % (
            self._options,
            cache_control(tail.automatic) if tail.automatic else b"",
            tail.output_tokens,
            b',"stream":true' if tail.streamed else b"",
        )


def _tool(spec: ToolSpec) -> bytes:
    described = {"description": spec.description} if spec.description else {}
    return json_bytes(spec.native or {"name": spec.name, **described, "input_schema": spec.schema})


def _piece(block: Block, lead: bytes, role: str, is_ours: bool, stale: bool) -> Piece | None:
    match block:
        case ToolResult():
            content = block.content[0].text if len(block.content) == 1 and isinstance(block.content[0], Text) else None
            result = {
                "type": "tool_result",
                "tool_use_id": portable_id(block.call_id),
                "content": content or [_content(part) for part in block.content],
            }
            media = [part for part in block.content if isinstance(part, Media)]
            data = json_bytes(result | {"is_error": True} if block.is_error else result)
            return Piece("tool_result", lead, data, mark_at=1, media=media)
        case ToolCall():
            call_id = portable_id(block.id)
            if is_ours and block.native and call_id == block.id:
                return Piece("tool_use", lead, block.native.encode(errors="replace"), mark_at=1)
            call = {"type": "tool_use", "id": call_id, "name": block.name, "input": block.arguments}
            return Piece("tool_use", lead, json_bytes(call), mark_at=1)
        case Text() if block.text if is_ours else block.text.strip():  # Blank text is refused, unless Claude wrote it.
            data = block.native.encode(errors="replace") if is_ours and block.native else json_bytes(_content(block))
            return Piece("user" if role == "user" else "text", lead, data, mark_at=0 if block.text.isspace() else 1)
        case Media():
            return Piece("user", lead, json_bytes(_content(block)), mark_at=1, media=(block,))
        case Thinking() if is_ours and not stale:
            return Piece("thinking", lead, block.native.encode(errors="replace"))
        case Opaque() if is_ours:
            return Piece("other", lead, block.native.encode(errors="replace"))
    return None


def _content(part: Text | Media) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    source = {"type": "base64", "media_type": part.media_type, "data": b64encode(part.data).decode()}
    return {"type": "image" if part.is_image else "document", "source": source}
