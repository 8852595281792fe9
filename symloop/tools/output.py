"""A tool's return value, cleaned and capped once, on its way into the history."""

from __future__ import annotations

from collections.abc import Sequence

from symloop.messages import Media, Text, ToolResult, clean, media_type_of, to_json
from symloop.tools.plain_data import attachment_label, to_plain_data


def to_result(call_id: str, value: object, max_chars: int, *, is_error: bool = False) -> ToolResult:
    """What the model gets for a value that a tool returned, with its text cut to `max_chars`."""
    media: list[Media] = []
    value = bytes(value) if isinstance(value, bytearray | memoryview) else value
    if isinstance(value, list | tuple) and any(isinstance(item, Media) for item in value):
        text = _text_around_media(value, media)
    elif isinstance(value, Media) or (isinstance(value, bytes) and media_type_of(value)):
        text, media = "", [value if isinstance(value, Media) else Media(value)]
    else:
        text = _as_text(value, media)
    return _capped_result(call_id, text, media, max_chars=max_chars, is_error=is_error)


def with_capped_text(result: ToolResult, text: str, max_chars: int) -> ToolResult:
    """The result as it would be had its tool returned `text` beside the same media."""
    media = [part for part in result.content if isinstance(part, Media)]
    return _capped_result(result.call_id, text, media, max_chars=max_chars, is_error=result.is_error)


def _capped_result(call_id: str, text: str, media: list[Media], *, max_chars: int, is_error: bool) -> ToolResult:
    text = clean(text)
    if not text or text.isspace():
        return ToolResult(call_id, tuple(media) or (Text("(no output)"),), is_error)
    if len(text) <= max_chars:
        return ToolResult(call_id, (Text(text), *media), is_error)
    # Keep both ends, because a log's conclusion is at the bottom.
    half = max_chars // 2
    cut = (
        f"{text[:half]}\n[... {len(text) - 2 * half:,} of {len(text):,} characters cut ...]\n{text[len(text) - half :]}"
    )
    return ToolResult(call_id, (Text(cut), *media), is_error, uncut=text)


def _text_around_media(items: Sequence[object], media: list[Media]) -> str:
    """The text of a list that mixes text and media. With several of them, labels show which text goes with which."""
    count = sum(isinstance(item, Media) for item in items)
    lines = []
    for item in items:
        if not isinstance(item, Media):
            lines.append(_as_text(item, media))
            continue
        media.append(item)
        if 1 < count < len(items):
            lines.append(attachment_label(len(media), item))
    return "\n".join(lines)


def _as_text(value: object, media: list[Media]) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes) and not media_type_of(value):
        return value.decode(errors="replace")
    plain = to_plain_data(value, media)
    return plain if isinstance(plain, str) else to_json(plain)
