"""Instructions and prompts as callers write them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from symloop.errors import ConfigError
from symloop.messages import Media, Text, ToolResult, clean
from symloop.providers.wire import ttl_of

PromptPart = str | Text | Media | ToolResult | Mapping[str, Any]
UserPrompt = PromptPart | Sequence[PromptPart]
"""What `run` takes: text, `Media`, the results of tools that the caller ran, or a list of these."""

# Several times what the largest context window holds.
MAX_TEXT_CHARS = 20_000_000


class Parts(NamedTuple):
    """A prompt or instructions, taken apart and checked."""

    blocks: list[Text | Media]
    marks: list[tuple[int, str]]
    """The caller's own cache markers: a block's index and a TTL. They go on requests, never into history."""
    results: list[ToolResult]
    """Of tools that the caller ran."""

    @classmethod
    def empty(cls) -> Parts:
        """No prompt at all."""
        return cls([], [], [])


def read_parts(value: UserPrompt, what: str) -> Parts:
    """Read a prompt or instructions. `what` says which, for the errors."""
    parts = Parts.empty()
    for item in value if isinstance(value, list | tuple) else [value]:
        match item:
            case Media():
                parts.blocks.append(item)
            case ToolResult():
                parts.results.append(item)
            case str(text) | Text(text):
                _add_text(parts, text, None, what)
            case {"type": "text", "text": str(text), **rest} if rest.keys() <= {"cache_control"}:
                _add_text(parts, text, rest.get("cache_control"), what)
            case _:
                raise ConfigError(
                    f"The {what} holds a {type(item).__name__} that is not understood. Use text, Media, or "
                    '{"type": "text", "text": ..., "cache_control": ...}.'
                )
    return parts


def _add_text(parts: Parts, text: str, cache_control: object, what: str) -> None:
    if len(text) > MAX_TEXT_CHARS:
        raise ConfigError(f"The {what} has a text of {len(text):,} characters. The limit is {MAX_TEXT_CHARS:,}.")
    if text and not text.isspace():  # Providers reject blank text.
        if cache_control is not None:
            parts.marks.append((len(parts.blocks), ttl_of(cache_control)))
        parts.blocks.append(Text(clean(text)))
