"""The most tokens that a PDF can count. Providers show the model each page twice: as a picture and as its text."""

from __future__ import annotations

import hashlib
import threading
from contextlib import closing

from cachetools import LRUCache

# A scanned page has no text of its own, but a provider may read some from the picture.
SCANNED_PAGE_TOKENS = 3000
# For a file that cannot be opened, which a provider may still repair. Describing a page takes more than this.
SMALLEST_PAGE_BYTES = 32

_pdfium_lock = threading.Lock()  # PDFium must not be used by two threads at once.
_bounds: LRUCache[tuple[bytes, int, int], int] = LRUCache(maxsize=1024)


def pdf_bound(data: bytes, *, picture_tokens: int, at_most: int) -> int:
    """A bound on a PDF's tokens, given the most that one picture counts. Reading stops once it reaches `at_most`."""
    key = (hashlib.sha256(data).digest(), picture_tokens, at_most)
    with _pdfium_lock:
        if key not in _bounds:
            _bounds[key] = min(at_most, _measure(data, picture_tokens=picture_tokens, at_most=at_most))
        return _bounds[key]


def _measure(data: bytes, *, picture_tokens: int, at_most: int) -> int:
    import pypdfium2  # type: ignore[import-untyped]

    page_tokens = picture_tokens + SCANNED_PAGE_TOKENS
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            tokens = len(document) * page_tokens
            for page in document:
                if tokens >= at_most:
                    break
                with closing(page):
                    text_bytes = len(page.get_textpage().get_text_range().encode(errors="replace"))
                tokens += max(0, text_bytes - SCANNED_PAGE_TOKENS)  # No tokenizer makes more than one token of a byte.
            return tokens
    except pypdfium2.PdfiumError:
        return max(1, len(data) // SMALLEST_PAGE_BYTES) * page_tokens
