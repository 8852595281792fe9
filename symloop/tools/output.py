"""A tool's return value, cleaned and capped once, on its way into the history."""

from __future__ import annotations

from symloop.messages import Media, Text, ToolResult, clean, to_json


def to_result(call_id: str, value: object, max_chars: int, *, is_error: bool = False) -> ToolResult:
    """What the model gets for a value that a tool returned, with its text cut to `max_chars`."""
    has_media = isinstance(value, list | tuple) and any(isinstance(item, Media) for item in value)
    items = list(value) if has_media and isinstance(value, list | tuple) else [value]
    media = [item for item in items if isinstance(item, Media)]
    text = "\n".join(_as_text(item) for item in items if not isinstance(item, Media))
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


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    from pydantic_core import to_jsonable_python

    plain = to_jsonable_python(value, fallback=str, bytes_mode="base64")
    return plain if isinstance(plain, str) else to_json(plain)
