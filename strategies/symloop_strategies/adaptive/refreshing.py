"""How many refreshes are worth sending during a wait.

The *usual* number comes from how waits go in general. Long ones are heavy-tailed: of those that end, half last twice
as long as they already have. And some never end. From that follows the chance that the next refresh leads to a read,
and it is sent while that chance is above its price.

An agent's own waits overrule the usual number only when they speak clearly. A few hundred long waits are a noisy
guide, and following every bump in their histogram costs more than ignoring them would.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from symloop.cache import IDLE_LIMIT_S, WaitKind
from symloop_strategies.adaptive.wait_histogram import EDGES_S, WaitHistogram

# For each long wait that ends, how many never do. A tool nearly always returns, and a person often does not.
_UNENDED: dict[WaitKind, float] = {"tool": 0.02, "user": 0.75}
# By how many standard errors another number of refreshes must have beaten the usual one.
_CLEARLY = 1


class Refreshing(NamedTuple):
    """The terms on which one entry can be kept alive."""

    expires_s: float
    """Its age when it expires, if no more refreshes are sent."""
    every_s: float
    """How much later each refresh makes it expire."""
    price: float
    """Of a refresh, in savings."""

    def lifetime_s(self, refreshes: int) -> float:
        """The entry's age when it expires after so many more."""
        return self.expires_s + refreshes * self.every_s

    def best_count(self, kind: WaitKind, seen: WaitHistogram) -> int:
        """How many more refreshes to plan for, given the waits of this kind that the agent has `seen`."""
        usual = self._usual_count(kind)
        usual_s, long_reads = self.lifetime_s(usual), sum(seen.reused[1:])
        usual_reads = seen.reads(usual_s)
        # One typical wait is added, so that the first conversation to end does not settle the matter.
        gains = list(self._gains(seen.plus(_TYPICAL[kind])))

        def cautious_gain(count: int) -> float:
            # The reads at stake are a count of rare events, whose standard error is its square root. A stretch of
            # time in which none happened to fall is judged by how many the heavy tail would have put there.
            age_s = self.lifetime_s(count)
            at_stake = max(abs(seen.reads(age_s) - usual_reads), long_reads * abs(_tail(age_s) - _tail(usual_s)))
            return gains[count] - _CLEARLY * math.sqrt(at_stake)

        return max(range(len(gains)), key=cautious_gain)

    def worth(self, waits: WaitHistogram, refreshes: int) -> float:
        """The reads less the refreshes over all these waits, if each gets at most so many."""
        sent = sum([waits.outlasting(self.lifetime_s(count)) for count in range(refreshes)])
        return waits.reads(self.lifetime_s(refreshes)) - self.price * sent

    def _counts(self) -> Iterator[int]:
        """1, 2, and so on. The planner stops at the price of a rewrite, or at the idle limit."""
        count = 1
        while count * self.price <= 1 and self.lifetime_s(count - 1) <= IDLE_LIMIT_S:
            yield count
            count += 1

    def _usual_count(self, kind: WaitKind) -> int:
        usual = 0
        for count in self._counts():
            before, after = _tail(self.lifetime_s(count - 1)), _tail(self.lifetime_s(count))
            if (before - after) / (before + _UNENDED[kind]) < self.price:
                break
            usual = count
        return usual

    def _gains(self, waits: WaitHistogram) -> Iterator[float]:
        """`worth` for no refreshes, for one, for two, and so on."""
        paid = 0.0
        yield waits.reads(self.expires_s)
        for count in self._counts():
            paid += self.price * waits.outlasting(self.lifetime_s(count - 1))
            yield waits.reads(self.lifetime_s(count)) - paid


def _tail(age_s: float) -> float:
    """Of the long waits that end, the share that last longer than this."""
    return EDGES_S[1] / max(age_s, EDGES_S[1])


_HEAVY_TAIL = [_tail(start) - _tail(end) for start, end in pairwise(EDGES_S)]
_TYPICAL = {kind: WaitHistogram(unended, _HEAVY_TAIL, _HEAVY_TAIL) for kind, unended in _UNENDED.items()}
