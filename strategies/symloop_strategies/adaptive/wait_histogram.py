"""How long waits last, and what an entry is worth across one.

Worth is counted in reads: one is what reading an entry saves over writing it again. So is a refresh's `price`.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from symloop.cache import IDLE_LIMIT_S

# Finest where five-minute entries are decided on: the first edges are their expiries after 0 to 3 refreshes.
_EDGES_S = (0, 300, 585, 870, 1155, 1725, 2295, 3600, 5400, 7200, 14400, 43200)
_SPANS = tuple(pairwise(_EDGES_S))
_NONE = (0.0,) * len(_SPANS)
# Long waits are heavy-tailed: having lasted so long, one is as likely as not to last twice that.
_HEAVY_TAIL = (0.0, *(_EDGES_S[1] / start - _EDGES_S[1] / end for start, end in _SPANS[1:]))
# A chi-square against that tail which chance and small differences explain.
_CLOSE_FIT = 60
# Past this many long waits the counts are halved, so that old habits fade.
_MEMORY = 500


class WaitHistogram(NamedTuple):
    """Waits, counted by how long they lasted."""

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

    @classmethod
    def guess(cls, *, unended: float) -> WaitHistogram:
        """One long wait that ends, for use before any has been seen."""
        return cls(unended, _HEAVY_TAIL, _HEAVY_TAIL)

    @property
    def waits(self) -> float:
        return self.unended + sum(self.ended)

    @property
    def long_waits(self) -> float:
        return self.waits - self.ended[0]

    def plus(self, other: WaitHistogram, times: float = 1.0) -> WaitHistogram:
        return WaitHistogram(
            self.unended + other.unended * times,
            [ours + theirs * times for ours, theirs in zip(self.ended, other.ended, strict=True)],
            [ours + theirs * times for ours, theirs in zip(self.reused, other.reused, strict=True)],
        )

    def with_wait(self) -> WaitHistogram:
        faded = WaitHistogram().plus(self, 0.5) if self.long_waits > _MEMORY or self.ended[0] > 20 * _MEMORY else self
        return WaitHistogram(faded.unended + 1, faded.ended, faded.reused)

    def with_end(self, gap_s: float, shared: float) -> WaitHistogram:
        span = bisect_right(_EDGES_S, gap_s) - 1
        if span == len(_SPANS):
            return self  # No entry lives that long, so it might as well never have ended.
        ended, reused = list(self.ended), list(self.reused)
        ended[span] += 1
        reused[span] += shared
        return WaitHistogram(max(0.0, self.unended - 1), ended, reused)

    def smoothed(self) -> WaitHistogram:
        """With the long waits that ended drawn towards the heavy tail, the more so the better it fits them."""
        count = sum(self.ended[1:])
        if not count:
            return self
        misfit = sum((n - count * p) ** 2 / (count * p) for n, p in zip(self.ended, _HEAVY_TAIL, strict=True) if p)
        trust = misfit / (misfit + _CLOSE_FIT)
        tail = WaitHistogram(0, [count * p for p in _HEAVY_TAIL], [sum(self.reused[1:]) * p for p in _HEAVY_TAIL])
        return WaitHistogram(self.unended).plus(self._replace(unended=0), trust).plus(tail, 1 - trust)

    def reads(self, within_s: float) -> float:
        """After how many of these waits an entry that lives so long is read."""
        reads = 0.0
        for (start, end), reused in zip(_SPANS, self.reused, strict=True):
            if start >= within_s:
                break
            reads += reused * min(1.0, (within_s - start) / (end - start))
        return reads

    def best_lifetime_s(self, expires_s: float, every_s: float, price: float) -> float:
        """To what age an entry is best kept by refreshing. It is `expires_s` when no more refreshes pay."""
        best_s, best = expires_s, 0.0
        for age_s, gain in self._gains(expires_s, every_s, price):
            refreshes = (age_s - expires_s) / every_s
            # Part of a refresh cannot be bought, and the planner stops at the idle limit or the cost of a rewrite.
            if gain > best and refreshes > 0.9 and refreshes * price <= 1 and age_s <= IDLE_LIMIT_S:
                best_s, best = age_s, gain
        return best_s

    def worth(self, expires_s: float, every_s: float, price: float, lifetime_s: float) -> float:
        """The reads less the refreshes over all these waits, if an entry is kept to that age."""
        return self.reads(expires_s) + dict(self._gains(expires_s, every_s, price)).get(lifetime_s, 0.0)

    def _gains(self, expires_s: float, every_s: float, price: float) -> Iterator[tuple[float, float]]:
        """Each later age, with the reads gained less the refreshes paid for by keeping an entry until then."""
        waiting, gain = self.waits, 0.0
        for (start, end), ended, reused in zip(_SPANS, self.ended, self.reused, strict=True):
            ahead = min(1.0, max(0.0, (end - expires_s) / (end - start)))
            waiting -= ended * (1 - ahead)
            if ahead:
                gain += ahead * (reused - price * waiting * (end - start) / every_s)
                waiting -= ended * ahead
                yield end, gain
