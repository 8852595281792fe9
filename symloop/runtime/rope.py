"""Bytes that grow at the end, kept in slabs, so that sending a long history copies none of it."""

from __future__ import annotations

from bisect import bisect_right

from symloop.providers.base import Chunk

SLAB_BYTES = 128 * 1024


class Rope:
    def __init__(self) -> None:
        self._slabs: list[bytes] = []
        self._starts = [0]
        """Of each slab, and then of the open end."""
        self._open = bytearray()

    def __len__(self) -> int:
        return self._starts[-1] + len(self._open)

    def append(self, data: bytes) -> None:
        self._open += data
        if len(self._open) >= SLAB_BYTES:
            self.seal()

    def seal(self) -> None:
        """Make a slab of the open end, which copies can then share."""
        if self._open:
            self._slabs.append(bytes(self._open))
            self._starts.append(len(self))
            self._open = bytearray()

    def truncate(self, size: int) -> None:
        while size < self._starts[-1]:
            self._starts.pop()
            self._open = bytearray(self._slabs.pop())
        del self._open[size - self._starts[-1] :]

    def copy(self) -> Rope:
        other = Rope()
        other._slabs, other._starts, other._open = self._slabs.copy(), self._starts.copy(), self._open.copy()
        return other

    def chunks(self, start: int, stop: int) -> list[Chunk]:
        """The bytes between two offsets. Later changes to the rope do not reach them."""
        chunks: list[Chunk] = []
        sealed = self._starts[-1]
        while start < stop and start < sealed:
            slab = bisect_right(self._starts, start) - 1
            offset = self._starts[slab]
            chunks.append(memoryview(self._slabs[slab])[start - offset : stop - offset])
            start = self._starts[slab + 1]
        if start < stop:
            chunks.append(self._open[start - sealed : stop - sealed])
        return chunks
