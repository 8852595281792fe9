"""Bytes that grow at the end, kept in slabs, so that sending a long history copies none of it."""

from __future__ import annotations

from bisect import bisect_right

# Each append copies the last slab, and each slab takes a write to the socket. So the last is small, and the rest large.
LAST_SLAB_BYTES = 32 * 1024
SLAB_BYTES = 1024 * 1024


class Rope:
    def __init__(self) -> None:
        self._slabs = [b""]
        self._starts = [0]

    def __len__(self) -> int:
        return self._starts[-1] + len(self._slabs[-1])

    def append(self, data: bytes) -> None:
        if len(self._slabs[-1]) >= LAST_SLAB_BYTES:
            self.seal()
        self._slabs[-1] += data

    def seal(self) -> None:
        """Start a new last slab. Copies share the ones before it."""
        if len(self._slabs) > 1 and len(self._slabs[-2]) < SLAB_BYTES:
            self._starts.pop()
            self._slabs[-2:] = [self._slabs[-2] + self._slabs[-1]]
        self._starts.append(len(self))
        self._slabs.append(b"")

    def truncate(self, size: int) -> None:
        kept = bisect_right(self._starts, size)
        del self._slabs[kept:], self._starts[kept:]
        self._slabs[-1] = self._slabs[-1][: size - self._starts[-1]]

    def copy(self) -> Rope:
        other = Rope()
        other._slabs, other._starts = self._slabs.copy(), self._starts.copy()
        return other

    def views(self, start: int, stop: int) -> list[bytes | memoryview]:
        """The bytes between two offsets. Later changes to the rope do not reach them."""
        views: list[bytes | memoryview] = []
        slab = bisect_right(self._starts, start) - 1
        while start < stop and slab < len(self._slabs):
            offset = self._starts[slab]
            views.append(memoryview(self._slabs[slab])[start - offset : stop - offset])
            start, slab = offset + len(self._slabs[slab]), slab + 1
        return views
