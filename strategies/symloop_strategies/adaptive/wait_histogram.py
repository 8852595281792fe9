"""How long waits have lasted, and what keeping an entry across them would have been worth.

Worth is counted in *savings*: one is what reading an entry saves over writing it again.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

# Finest where five-minute entries are decided on: the first edges are their expiries after 0 to 3 refreshes.
EDGES_S = (0, 300, 585, 870, 1155, 1725, 2295, 3600, 5400, 7200, 14400, 43200)
_SPANS = tuple(pairwise(EDGES_S))
_NONE = (0.0,) * len(_SPANS)
# Past this many long waits, or twenty times as many short ones, the counts are halved, so that old habits fade.
_MEMORY = 500


class WaitHistogram(NamedTuple):
    """Waits, counted by how long they lasted. A *long* one outlasted the first span."""

    unended: float = 0.0
    """Not heard of again. Nobody says when a conversation is over, so this is where its last wait stays."""
    ended: Sequence[float] = _NONE
    """By span of time."""
    reused: Sequence[float] = _NONE
    """The same waits, each counting for as much of its prefix as the next request repeated."""

    @classmethod
    def from_json(cls, saved: Any) -> WaitHistogram:
        """From its fields by name. Anything else gives an empty one."""
        try:
            read = cls(saved["unended"], saved["ended"], saved["reused"])
            if len(read.ended) == len(read.reused) == len(_SPANS) and min(read.unended, *read.ended, *read.reused) >= 0:
                return read
        except (KeyError, TypeError):
            pass
        return cls()

    @property
    def waits(self) -> float:
        """All of them."""
        return self.unended + sum(self.ended)

    def plus(self, other: WaitHistogram, times: float = 1.0) -> WaitHistogram:
        """These waits, and the other's `times` over."""
        return WaitHistogram(
            self.unended + other.unended * times,
            [ours + theirs * times for ours, theirs in zip(self.ended, other.ended, strict=True)],
            [ours + theirs * times for ours, theirs in zip(self.reused, other.reused, strict=True)],
        )

    def with_wait(self) -> WaitHistogram:
        """With one more wait, which has not ended yet."""
        is_full = self.waits - self.ended[0] > _MEMORY or self.ended[0] > 20 * _MEMORY
        faded = WaitHistogram().plus(self, 0.5) if is_full else self
        return WaitHistogram(faded.unended + 1, faded.ended, faded.reused)

    def with_end(self, gap_s: float, shared: float) -> WaitHistogram:
        """With one unended wait ended."""
        span = bisect_right(EDGES_S, gap_s) - 1
        if span == len(_SPANS):
            return self  # No entry lives that long, so it might as well never have ended.
        ended, reused = list(self.ended), list(self.reused)
        ended[span] += 1
        reused[span] += shared
        return WaitHistogram(max(0.0, self.unended - 1), ended, reused)

    def reads(self, within_s: float) -> float:
        """After how many of these waits an entry that lives so long is read."""
        return _count_within(self.reused, within_s)

    def outlasting(self, age_s: float) -> float:
        """How many of these waits lasted longer."""
        return self.waits - _count_within(self.ended, age_s)


def _count_within(counts: Sequence[float], age_s: float) -> float:
    """The waits in a span are taken to be spread evenly over it."""
    span = bisect_right(EDGES_S, age_s) - 1
    if span == len(_SPANS):
        return sum(counts)
    start, end = _SPANS[span]
    return sum(counts[:span]) + counts[span] * (age_s - start) / (end - start)
