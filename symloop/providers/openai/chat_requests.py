"""Request bodies of Chat Completions."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from symloop.errors import ConfigError
from symloop.messages import Media, Message, Text, Thinking, ToolCall, ToolResult, ToolSpec, json_bytes
from symloop.providers.calls import arguments_text, portable_name
from symloop.providers.openai.requests import LEAST_OUTPUT_TOKENS, OpenAIWire, data_url, function, pdf_file
from symloop.providers.think_tags import NOT_REPLAYED
from symloop.providers.wire import Piece, RequestHead, RequestTail, members

# What Gemini takes in place of a signature, for a call that it did not make.
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


class ChatWire(OpenAIWire):
    """Chat Completions, as OpenAI and compatible servers take it."""

    list_name = b"messages"
    text_type = "text"

    def read_options(self, options: dict[str, Any], head: RequestHead) -> None:
        if "effort" in options:
            options["reasoning_effort"] = options.pop("effort")
        if head.tools and "no_tools" in self.model.rules.quirks:
            raise ConfigError(
                f"{self.model.name} takes no tools on Chat Completions, and an output_type is a tool too. "
                f'Use the Responses API: "openai:{self.model.id}".'
            )
        reasons = options.get("reasoning_effort", "none") != "none"
        if reasons and head.tools and "no_effort_with_tools" in self.model.rules.quirks:
            raise ConfigError(
                f'{self.model.name} takes no effort beside tools. Use the Responses API: "openai:{self.model.id}".'
            )
        if head.tools and "effort_none_with_tools" in self.model.rules.quirks:
            options["reasoning_effort"] = "none"
        if self.is_openai:
            options.setdefault("store", False)
        if self.model.rules.slots:
            self.refresh_limits = (LEAST_OUTPUT_TOKENS,)

    def takes_tool_field(self, name: str, value: Any) -> bool:
        return name not in ("allowed_callers", "async", "output_schema") and super().takes_tool_field(name, value)

    def tool(self, spec: ToolSpec) -> object:
        return spec.native or {"type": "function", "function": function(spec)}

    def media(self, media: Media) -> dict[str, Any]:
        if media.is_image:
            return {"type": "image_url", "image_url": {"url": data_url(media)}}
        return {"type": "file", "file": pdf_file(media)}

    def results(self, results: Sequence[ToolResult], calls: Message | None) -> list[Piece]:
        pieces, can_mark = [], self.can_mark(results)
        for result in results:
            texts = [part for part in result.content if isinstance(part, Text)]
            if len(texts) < len(result.content):
                texts.append(Text("The files of this result follow in the next user message."))
            fields = {"role": "tool", "tool_call_id": self.call_id(result.call_id)}
            pieces.append(self.result(fields, "content", texts, is_error=result.is_error, can_mark=can_mark))
        return pieces

    def left_over(self, results: Sequence[ToolResult]) -> list[Text | Media]:
        parts = list[Text | Media]()
        for result in results:  # A tool message holds only text.
            if media := [part for part in result.content if isinstance(part, Media)]:
                parts += [Text(f"The files of the result of {self.call_id(result.call_id)}:"), *media]
        return parts

    def assistant(self, message: Message, *, is_replayed: bool) -> list[Piece]:
        text, calls, rules = message.text, message.calls, self.model.rules
        if not (calls or text.strip()):
            return []
        pieces = []
        thinking = next((block for block in message.blocks if isinstance(block, Thinking)), None)
        if thinking and is_replayed and thinking.native != NOT_REPLAYED:
            pieces.append(Piece("thinking", b"", members(json.loads(thinking.native))))
        elif "echo_reasoning" in rules.quirks:
            pieces.append(Piece("thinking", b"", b',"reasoning_content":""'))
        if text.strip() and "text" in rules.markable:
            pieces.append(
                Piece("text", b"", b',"content":[%b]' % json_bytes(self.part(Text(text))), mark_at=len(b"}]"))
            )
        elif text.strip():
            pieces.append(Piece("text", b"", b',"content":' + json_bytes(text)))
        open_calls = b',"tool_calls":[' if text.strip() else b',"content":null,"tool_calls":['
        for index, call in enumerate(calls):
            pieces.append(Piece("tool_use", b"," if index else open_calls, self._call(call, is_replayed, index)))
        pieces[0] = pieces[0]._replace(lead=b',{"role":"assistant"' + pieces[0].lead)
        last, end = pieces[-1], b"]}" if calls else b"}"
        pieces[-1] = last._replace(data=last.data + end, mark_at=last.mark_at and last.mark_at + len(end))
        return pieces

    def _call(self, call: ToolCall, is_replayed: bool, index: int) -> bytes:
        echoed = json.loads(call.native) if is_replayed and call.native else {}
        if not echoed and index == 0 and "echo_signature" in self.model.rules.quirks:
            echoed = _UNSIGNED
        made = {"name": portable_name(call.name), "arguments": arguments_text(call)}
        return json_bytes({"id": self.call_id(call.id), "type": "function", "function": made, **echoed})

    def closing_fields(self, tail: RequestTail) -> dict[str, Any]:
        # A server that ignored the limit's name would write past the hold, and many know only the older one.
        limit = {"max_completion_tokens" if self.is_openai else "max_tokens": tail.output_tokens}
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if tail.streamed else {}
        return self.cache_fields(tail) | limit | streaming
