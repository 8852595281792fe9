"""The `messages` of OpenAI's Chat Completions API, which most other servers speak too."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from symloop.messages import Block, Media, Message, Text, Thinking, ToolCall, ToolResult, to_json
from symloop.session.formats.parts import (
    InvalidMessage,
    Json,
    data_url,
    media_from_url,
    objects_in,
    parts_for_openai,
    plain_text,
    read_content,
    required,
    result_from_openai,
    system_note,
    unknown_part,
)

_PLATFORMS = ("openai-chat", "openrouter")
_REASONING_FIELDS = ("reasoning_details", "reasoning_content", "reasoning")


def read(given: Json) -> list[Message | ToolResult]:
    """The message or result in one of this format's messages."""
    match given.get("role"):
        case "user":
            parts = read_content(given, "content", _read_part)
            return [Message("user", tuple(parts))] if parts else []
        case "assistant":
            return [Message("assistant", tuple(_read_assistant(given)), "openai-chat")]
        case "tool":
            return [
                result_from_openai(required(given, "tool_call_id", str), read_content(given, "content", _read_part))
            ]
        case "system" | "developer":
            return [*system_note(read_content(given, "content", _read_part))]
    roles = "'user', 'assistant', 'tool', 'system' or 'developer'"
    raise InvalidMessage(f"its role is {given.get('role')!r:.40}, and must be {roles}")


def _read_part(part: Json) -> Iterator[Text | Media]:
    match part.get("type"):
        case "text" | "refusal" as name:
            yield Text(required(part, name, str))
        case "image_url":
            image = part.get("image_url")
            yield media_from_url(image.get("url") if isinstance(image, dict) else image)
        case "file":
            yield media_from_url(required(part, "file", dict).get("file_data"))
        case _:
            raise unknown_part(part)


def _read_assistant(given: Json) -> Iterator[Block]:
    if given.get("function_call"):
        raise InvalidMessage("it has the outdated 'function_call'. Write that as 'tool_calls'")
    if name := next((name for name in _REASONING_FIELDS if given.get(name)), None):
        readable = given.get("reasoning_content") or given.get("reasoning") or ""
        yield Thinking(str(readable), to_json({name: given[name]}))
    for name in ("content", "refusal"):
        parts = [] if given.get(name) is None else read_content(given, name, _read_part)
        if any(isinstance(part, Media) for part in parts):
            raise InvalidMessage("an assistant's message cannot hold a file")
        yield from parts
    for call in objects_in(given, "tool_calls"):
        if call.get("type") == "custom":
            made = required(call, "custom", dict)
            arguments = to_json({"input": made.get("input")})
        else:
            made = required(call, "function", dict)
            arguments = made["arguments"] if isinstance(made.get("arguments"), str) else to_json(made.get("arguments"))
        signature = to_json({"extra_content": call["extra_content"]}) if call.get("extra_content") else None
        yield ToolCall(required(call, "id", str), required(made, "name", str), arguments, signature)


def write(message: Message) -> list[Json]:
    """One of our messages in this format. Thinking that only another provider can read is left out."""
    if message.role == "assistant":
        return _write_assistant(message)
    written: list[Json] = []
    said: list[Text | Media] = []
    for result in message.results:
        texts = [part for part in result.content if isinstance(part, Text)]
        # A tool message holds only text, so its files follow in a message of the user's.
        if files := [part for part in result.content if isinstance(part, Media)]:
            texts.append(Text("The files of this result follow in the next user message."))
            said += [Text(f"The files of the result of {result.call_id}:"), *files]
        content = _write_content(parts_for_openai(texts, is_error=result.is_error))
        written.append({"role": "tool", "tool_call_id": result.call_id, "content": content})
    said += [block for block in message.blocks if isinstance(block, Text | Media)]
    return [*written, {"role": message.role, "content": _write_content(said)}] if said else written


def _write_content(parts: Sequence[Text | Media]) -> str | list[Json]:
    return plain_text(parts) or [_write_part(part) for part in parts]


def _write_part(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.is_image:
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    return {"type": "file", "file": {"filename": "document.pdf", "file_data": data_url(part)}}


def _write_assistant(message: Message) -> list[Json]:
    is_native = message.origin in _PLATFORMS
    written: Json = {"role": "assistant", "content": message.text or None}
    for block in message.blocks:
        if isinstance(block, Thinking) and is_native:
            written |= json.loads(block.native)
        elif isinstance(block, ToolCall):
            function = {"name": block.name, "arguments": block.arguments_json if block.arguments else "{}"}
            signature = json.loads(block.native) if is_native and block.native else {}
            call = {"id": block.id, "type": "function", "function": function, **signature}
            written.setdefault("tool_calls", []).append(call)
    return [written] if message.text or "tool_calls" in written else []
