"""Request bodies of the Responses API."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from symloop.messages import Block, Media, Message, Opaque, Text, Thinking, ToolCall, ToolResult, ToolSpec, json_bytes
from symloop.providers.calls import arguments_text, parse_json, portable_name
from symloop.providers.head import HeadChange
from symloop.providers.openai import builtin_tools
from symloop.providers.openai.requests import LEAST_OUTPUT_TOKENS, OpenAIWire, data_url, function, pdf_file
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
        self._builtin_names = {spec.name for spec in head.tools if spec.native}
        if self.model.rules.slots:
            self.refresh_limits = (0, LEAST_OUTPUT_TOKENS) if self.model.rules.prewarm else (LEAST_OUTPUT_TOKENS,)

    def instructions_role(self) -> str:
        return "developer" if self.is_openai else "system"

    def tool(self, spec: ToolSpec) -> object:
        # Left to itself, this API makes every optional parameter a required one.
        fields = function(spec)
        definition = spec.native or {"type": "function", **fields, "strict": fields.get("strict", False)}
        return {**definition, "defer_loading": True} if spec.defer else definition

    def media(self, media: Media) -> dict[str, Any]:
        if media.is_image:
            return {"type": "input_image", "image_url": data_url(media), "detail": "auto"}
        return {"type": "input_file", **pdf_file(media)}

    def change(self, change: HeadChange) -> list[Piece]:
        removed = [{"type": "function", "name": name} for name in change.removed]
        tools = {"add": [self.tool(spec) for spec in self.fit_definitions(change.added)], "remove": removed}
        tools = {name: listed for name, listed in tools.items() if listed}
        update = [Piece("other", b",", json_bytes({"type": "configuration_update", "tools": tools}))] if tools else []
        return update + super().change(change)

    def results(self, results: Sequence[ToolResult], calls: Message | None) -> list[Piece]:
        builtin = {call.id: self._builtin_item(call, calls) for call in calls.calls} if calls else {}
        pieces, left_over = [], list[Text | Media]()
        for result in results:
            if call := builtin.get(result.call_id):
                item, media = builtin_tools.client_output(call, result)
                pieces.append(Piece("tool_result", b",", json_bytes(item), media=media))
                # These outputs hold either text or one screenshot.
                is_screen = call["type"] == "computer_call"
                left_over += [
                    part for part in result.content if part not in media and (is_screen or isinstance(part, Media))
                ]
            else:
                fields = {"type": "function_call_output", "call_id": self.call_id(result.call_id)}
                can_mark = self.can_mark(results)
                pieces.append(
                    self.result(fields, "output", result.content, is_error=result.is_error, can_mark=can_mark)
                )
        return pieces + self.message_pieces("tool_result", "user", left_over)

    def _builtin_item(self, call: ToolCall, message: Message) -> dict[str, Any] | None:
        """The call's own item, if it is of a declared built-in tool. Any other call goes back as a function's."""
        if not (call.name in self._builtin_names and call.native and message.origin == self.model.platform):
            return None
        item = parse_json(call.native) | {"call_id": self.call_id(call.id)}
        return item if builtin_tools.is_client_call(item) else None

    def assistant(self, message: Message, *, is_replayed: bool) -> list[Piece]:
        is_replayed = is_replayed and self._can_replay(message)
        return [piece for block in message.blocks if (piece := self._item(block, message, is_replayed))]

    def _can_replay(self, message: Message) -> bool:
        """An item that keeps its id needs the reasoning that led to it, so they go back together or not at all.

        Reasoning that is only an id cannot be looked up, unless the provider has stored it.
        """
        items = [json.loads(block.native) for block in message.blocks if isinstance(block, Thinking)]
        return all(
            item and (self.options["store"] or item.get("encrypted_content") or item.get("content")) for item in items
        )

    def _item(self, block: Block, message: Message, is_replayed: bool) -> Piece | None:
        is_ours = message.origin == self.model.platform
        match block:
            case ToolCall() if builtin := self._builtin_item(block, message):
                return Piece("tool_use", b",", json_bytes(builtin if is_replayed else builtin_tools.detached(builtin)))
            case ToolCall():
                item = parse_json(block.native) if is_replayed and block.native else {}
                item = item if item.get("type") == "function_call" else {"type": "function_call"}
                made = {"name": portable_name(block.name), "arguments": arguments_text(block)}
                return Piece("tool_use", b",", json_bytes(item | {"call_id": self.call_id(block.id)} | made))
            case Text() if is_replayed and block.native:
                return Piece("text", b",", block.native.encode(errors="replace"))
            case Text() if block.text.strip():
                # With its content as a string, a message needs no id or status.
                phase = json.loads(block.native).get("phase") if is_ours and block.native else None
                item = {"type": "message", "role": "assistant", "content": block.text}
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
