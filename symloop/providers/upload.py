"""Handing a request's body to the HTTP client."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import groupby

from symloop.providers.base import Chunk, Request

# Below this, copying bytes costs less than another write to the socket.
_WORTH_A_WRITE_BYTES = 64 * 1024
_WORTH_STREAMING_BYTES = 4 * _WORTH_A_WRITE_BYTES

_is_ours = ContextVar("symloop_is_posting", default=False)
logging.getLogger("anthropic._base_client").addFilter(
    lambda record: not (_is_ours.get() and str(record.msg).startswith("Request options"))
)


@contextmanager
def unlogged() -> Iterator[None]:
    """At DEBUG the Anthropic SDK logs each body. This keeps ours out, and leaves the application's own calls alone."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def upload(request: Request) -> tuple[bytes | _Writes, Mapping[str, str]]:
    """The content, and the headers that it needs."""
    size = sum(map(len, request.chunks))
    if size < _WORTH_STREAMING_BYTES:
        return request.body, {}
    return _Writes(request.chunks), {"Content-Length": str(size)}


class _Writes:
    """Not a generator, since a redirect reads it again."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        for is_large, chunks in groupby(self._chunks, lambda chunk: len(chunk) >= _WORTH_A_WRITE_BYTES):
            for chunk in chunks if is_large else [b"".join(chunks)]:
                yield chunk
