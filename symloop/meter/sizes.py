"""What a tool or a content part can count in a prompt, and what it brings with it that its bytes do not show."""

from __future__ import annotations

from base64 import b64decode
from typing import Any, NamedTuple

from symloop.budget.bound import DOCUMENT_TOKENS, block_sizes
from symloop.messages import Media
from symloop.models import Rules

# The provider explains its built-in tools to the model, in a text that is not in the request.
BUILT_IN_TOOL_TOKENS = 8000
_USUAL_FILE_TOKENS = 1500

_OWN_TOOLS = ("function", "custom", "namespace")
_BUILT_IN_TOOLS_THAT_CLIENTS_RUN = (
    *("bash_", "text_editor_", "computer", "browser_", "memory_", "wait_"),
    *("local_shell", "apply_patch"),
)
_HOLDERS_OF_PARTS = frozenset(("content", "output", "source", "file", "tools", "tool", "definition", "add", "replace"))
_IMAGES = ("image", "input_image", "image_url", "computer_screenshot")
_DOCUMENTS = ("document", "input_file", "file", "input_video", "video_url")


class Size(NamedTuple):
    """A block's tokens."""

    guess: int
    bound: int
    has_document: bool = False


def size_of(parts: list[dict[str, Any]], encoded_bytes: int, rules: Rules) -> Size:
    """The size of a block, with the images and documents among these parts of it."""
    media: list[Media] = []
    unseen_files = unseen_tokens = 0
    has_document = False
    for part in parts:
        is_image = part.get("type") in _IMAGES
        if is_image or (part.get("type") in _DOCUMENTS and _source(part).get("type") not in ("text", "content")):
            has_document |= not is_image
            try:
                media.append(Media(b64decode(_inline_data(part), validate=True)))
            except ValueError:  # It comes by URL or by id, or is of a type that we cannot measure.
                unseen_files += 1
                unseen_tokens += rules.image_tokens if is_image else window_of(rules)
    guess, bound = block_sizes(encoded_bytes, media, rules)
    return Size(guess + unseen_files * _USUAL_FILE_TOKENS, bound + unseen_tokens, has_document)


def window_of(rules: Rules) -> int:
    """The bound on something of which nothing is known but that it fits the prompt."""
    return rules.context_window or DOCUMENT_TOKENS


def nested_parts(value: object) -> list[dict[str, Any]]:
    """A content part and the parts inside it. A tool's arguments and schema are its own data, and are not entered."""
    parts, waiting = [], [value]
    for each in waiting:
        if isinstance(each, dict):
            parts.append(each)
            if not _HOLDERS_OF_PARTS.isdisjoint(each):
                waiting += [inner for name, inner in each.items() if name in _HOLDERS_OF_PARTS]
        elif isinstance(each, list):
            waiting += each
    return parts


def is_built_in(tool: dict[str, Any]) -> bool:
    """Whether the provider defines this tool."""
    return (tool.get("type") or "custom") not in _OWN_TOOLS


def is_hosted(tool: dict[str, Any]) -> bool:
    """Whether the provider runs this tool. One of a type that we do not know is taken to be such."""
    match tool:
        case {"type": "tool_search", "execution": "client"} | {"type": "shell", "environment": {"type": "local"}}:
            return False
        case {"type": "shell"}:
            return bool(tool.get("environment"))
    return is_built_in(tool) and not str(tool["type"]).startswith(_BUILT_IN_TOOLS_THAT_CLIENTS_RUN)


def _source(part: dict[str, Any]) -> dict[str, Any]:
    holders = (part.get(name) for name in ("source", "image_url", "file"))
    return next((holder for holder in holders if isinstance(holder, dict)), part)


def _inline_data(part: dict[str, Any]) -> str:
    source = _source(part)
    url = source.get("url") or source.get("image_url") or source.get("file_data") or ""
    return str(source.get("data") or str(url).partition(";base64,")[2])
