"""Handing a request's body to the HTTP client."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import groupby

from symloop.providers.base import Chunk

# Below this, copying bytes costs less than another write to the socket.
_WORTH_A_WRITE_BYTES = 64 * 1024

_is_ours = ContextVar("symloop_is_posting", default=False)
logging.getLogger("anthropic._base_client").addFilter(
    lambda record: not (_is_ours.get() and str(record.msg).startswith("Request options"))
)


class Upload:
    """A body that is never held whole while its reply is awaited. Not a generator, since a redirect reads it again."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks
        self.size = sum(map(len, chunks))

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        for is_large, chunks in groupby(self._chunks, lambda chunk: len(chunk) >= _WORTH_A_WRITE_BYTES):
            for chunk in chunks if is_large else [b"".join(chunks)]:
                yield chunk


@contextmanager
def unlogged() -> Iterator[None]:
    """At DEBUG the Anthropic SDK logs each body. This keeps ours out, and leaves the application's own calls alone."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)
