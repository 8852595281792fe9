"""What the three formats share: checked access to fields, and images and documents in base64."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from symloop.messages import Media, Message, Text, ToolResult

Json = dict[str, Any]
T = TypeVar("T")

_JSON_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


class InvalidMessage(Exception):
    """What is wrong with one message. Whoever catches it knows which message that is."""


def required(holder: Mapping[str, Any], name: str, kind: type[T]) -> T:
    """A field that must be there, with this type."""
    if not isinstance(value := holder.get(name), kind):
        owner = f" of its {holder['type']!r:.40} part" if "type" in holder else ""
        raise InvalidMessage(f"{name!r}{owner} must be {_JSON_NAMES[kind]}")
    return value


def objects_in(holder: Mapping[str, Any], name: str) -> list[Json]:
    """A field that is a list of objects, or is absent."""
    items = holder.get(name) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InvalidMessage(f"{name!r} must be a list of objects")
    return items


def read_content(holder: Mapping[str, Any], name: str, read_part: Callable[[Json], Iterable[T]]) -> list[T | Text]:
    """A field that is a string or a list of parts. Blank text is left out, since providers refuse it."""
    content = holder.get(name)
    if not isinstance(content, str | list):
        raise InvalidMessage(f"{name!r} must be a string or a list of parts")
    parts: list[T | Text] = (
        [Text(content)]
        if isinstance(content, str)
        else [part for given in objects_in(holder, name) for part in read_part(given)]
    )
    return [part for part in parts if not isinstance(part, Text) or part.text.strip()]


def unknown_part(part: Json) -> InvalidMessage:
    """The error for a part that has no counterpart in symloop, or belongs to another format."""
    return InvalidMessage(f"a part of type {part.get('type')!r:.40} cannot be imported here")


def system_note(parts: Sequence[object]) -> list[Message]:
    """A system message stays in its place, as a note. Only the agent's own instructions have the system's role."""
    text = "\n\n".join(part.text for part in parts if isinstance(part, Text))
    return [Message.note(f"System message:\n{text}")] if text else []


def tool_result(call_id: str, parts: Sequence[Text | Media], *, is_error: bool = False) -> ToolResult:
    """A result that is never empty, as providers require."""
    return ToolResult(call_id, tuple(parts) or (Text("(no output)"),), is_error)


def result_from_openai(call_id: str, parts: Sequence[Text | Media]) -> ToolResult:
    """The reverse of `parts_for_openai`, so that a result is sent in the same bytes after an export and an import."""
    match parts:
        case [Text("Error:"), _, *_]:
            return tool_result(call_id, parts[1:], is_error=True)
        case [Text(text)] if text.startswith("Error: ") and text.removeprefix("Error: ").strip():
            return tool_result(call_id, [Text(text.removeprefix("Error: "))], is_error=True)
    return tool_result(call_id, parts)


def parts_for_openai(parts: Sequence[Text | Media], *, is_error: bool) -> Sequence[Text | Media]:
    """A result's parts. OpenAI's formats have no flag for an error, so the text says it."""
    if not is_error:
        return parts
    return [Text(f"Error: {text}")] if (text := plain_text(parts)) else [Text("Error:"), *parts]


def media_from_base64(encoded: str, media_type: str) -> Media:
    """An image or a PDF that a message holds."""
    try:
        return Media(b64decode("".join(encoded.split()), validate=True), media_type)
    except ValueError as error:
        raise InvalidMessage(f"one of its files cannot be read ({str(error).rstrip('.')})") from error


def media_from_url(url: object) -> Media:
    """The file in a `data:` URL. Any other address is refused, and never fetched."""
    header, separator, encoded = url.partition(";base64,") if isinstance(url, str) else ("", "", "")
    if not (separator and header.startswith("data:")):
        raise file_is_elsewhere()
    return media_from_base64(encoded, header.removeprefix("data:").partition(";")[0])


def file_is_elsewhere() -> InvalidMessage:
    """The error for a file that a message only points at."""
    return InvalidMessage("it names a file by URL or id, whose cost cannot be known. Put the file in it as base64")


def data_url(media: Media) -> str:
    """The file as OpenAI's formats hold it."""
    return f"data:{media.media_type};base64,{b64encode(media.data).decode()}"


def plain_text(parts: Sequence[object]) -> str | None:
    """The text, if the parts are one text and so can be written as a string."""
    return parts[0].text if len(parts) == 1 and isinstance(parts[0], Text) else None
