"""Request bodies of the Responses API."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from symloop.messages import Block, Media, Message, Opaque, Text, Thinking, ToolCall, ToolResult, ToolSpec, json_bytes
from symloop.providers.openai.requests import LEAST_OUTPUT_TOKENS, OpenAIWire, arguments, data_url, function, pdf_file
from symloop.providers.wire import Piece, RequestHead, RequestTail, nested, unpriced


class ResponsesWire(OpenAIWire):
    """The Responses API. Every request carries the whole history, so nothing needs to be stored at OpenAI."""

    list_name = b"input"
    text_type = "input_text"
    min_output_tokens = LEAST_OUTPUT_TOKENS

    def read_options(self, options: dict[str, Any], head: RequestHead) -> None:
        if "effort" in options:
            options["reasoning"] = {**nested(options, "reasoning"), "effort": options.pop("effort")}
        if (mode := nested(options, "reasoning").get("mode", "standard")) != "standard":
            raise unpriced(f"reasoning.mode:{mode}", self.model)
        options.setdefault("store", False)
        if self.model.rules.slots:
            self.refresh_output_tokens = 0 if self.model.rules.prewarm else LEAST_OUTPUT_TOKENS

    def instructions_role(self) -> str:
        return "developer" if self.is_openai else "system"

    def tool(self, spec: ToolSpec) -> object:
        # Left to itself, this API makes every optional parameter a required one.
        return spec.native or {"type": "function", **function(spec), "strict": False}

    def media(self, media: Media) -> dict[str, Any]:
        if media.is_image:
            return {"type": "input_image", "image_url": data_url(media), "detail": "auto"}
        return {"type": "input_file", **pdf_file(media)}

    def results(self, results: Sequence[ToolResult]) -> list[Piece]:
        return [
            self.result(
                {"type": "function_call_output", "call_id": self.call_id(result.call_id)},
                "output",
                result.content,
                is_error=result.is_error,
                can_mark=self.can_mark(results),
            )
            for result in results
        ]

    def assistant(self, message: Message, *, is_replayed: bool) -> list[Piece]:
        # An item that keeps its id needs the reasoning that led to it, so they go back together or not at all.
        is_replayed = is_replayed and all(map(self._can_return, message.blocks))
        is_ours = message.origin == self.model.platform
        return [piece for block in message.blocks if (piece := self._item(block, is_ours, is_replayed))]

    def _can_return(self, block: Block) -> bool:
        """Reasoning that is only an id cannot be looked up, unless the provider has stored it."""
        if not isinstance(block, Thinking) or self.options["store"]:
            return True
        item = json.loads(block.native)
        return bool(item.get("encrypted_content") or item.get("content"))

    def _item(self, block: Block, is_ours: bool, is_replayed: bool) -> Piece | None:
        match block:
            case ToolCall():
                item = json.loads(block.native) if is_replayed and block.native else {"type": "function_call"}
                item |= {"call_id": self.call_id(block.id), "name": block.name, "arguments": arguments(block)}
                return Piece("tool_use", b",", json_bytes(item))
            case Text() if is_replayed and block.native:
                return Piece("text", b",", block.native.encode(errors="replace"))
            case Text() if block.text.strip():
                phase = json.loads(block.native).get("phase") if is_ours and block.native else None
                content = [{"type": "output_text", "text": block.text, "annotations": []}]
                item = {"type": "message", "role": "assistant", "content": content}
                return Piece("text", b",", json_bytes(item | {"phase": phase} if phase else item))
            case Thinking() if is_replayed:
                return Piece("thinking", b",", block.native.encode(errors="replace"))
            case Opaque() if is_replayed:
                return Piece("other", b",", block.native.encode(errors="replace"))
        return None

    def closing_fields(self, tail: RequestTail) -> dict[str, Any]:
        fields = self.cache_fields(tail)
        if not tail.output_tokens:
            fields.setdefault("prompt_cache_options", {})["prewarm"] = True
        fields["max_output_tokens"] = max(tail.output_tokens, LEAST_OUTPUT_TOKENS)
        return fields | {"stream": True} if tail.streamed else fields
