"""Claude's limits on the images in one request."""

from __future__ import annotations

from collections.abc import Iterator

from symloop.simulator.apis.base import require
from symloop.simulator.tokens import png_size
from symloop.simulator.wire import Json, Rejection

_MAX_SIDE_PIXELS = 8000
_MANY_IMAGES, _MAX_SIDE_PIXELS_AMONG_MANY = 20, 2000
_MAX_BASE64_BYTES = 5 * 2**20


def check_images(messages: list[Json], context_window: int | None) -> None:
    """Reject too many images, or one that is too large. Only a PNG's sides are measured."""
    images = [image for number, message in enumerate(messages) for image in _images(message, f"messages.{number}")]
    most = 100 if context_window and context_window <= 200_000 else 600
    require(len(images) <= most, f"too many images in the request: {len(images)} > {most}")
    for path, data in images:
        require(len(data) <= _MAX_BASE64_BYTES, f"{path}.image.source.base64: image exceeds 5 MB maximum")
    limit = _MAX_SIDE_PIXELS_AMONG_MANY if len(images) > _MANY_IMAGES else _MAX_SIDE_PIXELS
    if paths := [path for path, data in images if max(png_size(data) or (0,)) > limit]:
        raise Rejection(
            f"{paths[0]}.image.source.base64.data: At least one of the image dimensions exceed max allowed size: "
            f"{limit} pixels",
            code="image_dimensions_too_large",
            details={"max_side_length_pixels": limit, "paths": paths},
        )


def _images(holder: Json, path: str) -> Iterator[tuple[str, str]]:
    """The path and the base64 of each image in a message or a tool result."""
    for number, block in enumerate(content if isinstance(content := holder.get("content"), list) else ()):
        if block["type"] == "image":
            yield f"{path}.content.{number}", block["source"].get("data") or ""
        elif block["type"] == "tool_result":
            yield from _images(block, f"{path}.content.{number}")
