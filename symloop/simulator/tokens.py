"""How many tokens things count. Text goes by its bytes, since no provider's tokenizer is assumed."""

from __future__ import annotations

import base64
import math
import re
import struct
from dataclasses import dataclass

from symloop.models import Rules

_PIXELS_PER_TOKEN = 750
_UNMEASURED_IMAGE_TOKENS = 1600
_PAGE_TOKENS = 2300
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")


@dataclass(frozen=True, slots=True)
class Counter:
    """Counts the tokens of text, images and PDFs for one model."""

    bytes_per_token: float
    rules: Rules

    def text(self, text: str) -> int:
        size = len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
        return math.ceil(size / self.bytes_per_token)

    def image(self, data: str | None) -> int:
        """A PNG counts by its pixels; any other image, or one behind a URL, counts a flat figure."""
        size = png_size(data or "")
        tokens = math.ceil(size[0] * size[1] / _PIXELS_PER_TOKEN) if size else _UNMEASURED_IMAGE_TOKENS
        return min(tokens, self.rules.image_tokens)

    def pdf(self, data: str | None) -> int:
        """A file whose pages are out of sight counts as one page."""
        return _PAGE_TOKENS * max(1, len(_PDF_PAGE.findall(base64.b64decode(data or ""))))


def png_size(data: str) -> tuple[int, ...] | None:
    """The width and height of a PNG in base64; None for anything else."""
    is_png = data.startswith("iVBORw0KGg") and len(data) >= 32
    return struct.unpack(">II", base64.b64decode(data[:32])[16:]) if is_png else None
