"""What a job has seen so far: how long its runs and replies are, and how each tier has behaved."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

from cachetools import LRUCache

Outlook = Literal[-1, 0, 1]
"""Which end of an uncertain estimate to take: the one that is worst for waiting, the middle, or the best."""

ENOUGH_SAMPLES = 200
_STEPS_TOLD_APART = 100
_PRESUMED_OUTPUT_TOKENS = 200


@dataclass(slots=True)
class HitRate:
    """How much of what could have been read from the cache was read."""

    presumed: float
    samples: int = 0
    _hits: float = 0
    _has_missed: bool = False

    def add(self, fraction: float) -> None:
        """Count one request."""
        if fraction or self._has_missed:  # Somebody has to write the entry first.
            self.samples, self._hits = self.samples + 1, self._hits + fraction
        self._has_missed |= not fraction

    def estimate(self, outlook: Outlook = 0) -> float:
        """The rate, or one about two standard errors from it."""
        count = self.samples + 1
        mean = (self._hits + self.presumed) / count
        doubt = 0 if self.samples >= ENOUGH_SAMPLES else 2 * math.sqrt(mean * (1 - mean) / count) + 1 / count
        return min(1, max(0, mean + outlook * doubt))


@dataclass(slots=True)
class QueueExperience:
    """How one queued tier has behaved."""

    hit_rate: HitRate = field(default_factory=lambda: HitRate(presumed=0.9))
    took_s: float | None = None
    """From submitting a request to having its outcome, the last time."""


class Experience:
    """What one job has seen. Nothing in it grows with the job."""

    def __init__(self) -> None:
        self._live_hit_rates = HitRate(presumed=1), HitRate(presumed=1)
        self.queues: defaultdict[str, QueueExperience] = defaultdict(QueueExperience)
        """By the tier's name."""
        self.tokens_per_guess = 1.0
        """What the provider counts for each token that an outline guesses."""
        self.recent_starts: LRUCache[str, bool] = LRUCache(maxsize=256)
        """The digests of the prefixes of recent first requests."""
        self.caches_shared_start = True
        self.replies = self.longest_reply_tokens = self._output_tokens = 0
        self._reached, self._went_on = Counter[int](), Counter[int]()

    def live_hit_rate(self, *, is_own: bool) -> HitRate:
        """Of calls that do not queue: for a run's own history, or for the start that runs share."""
        return self._live_hit_rates[is_own]

    @property
    def output_tokens(self) -> float:
        """The mean size of a reply."""
        return (self._output_tokens + _PRESUMED_OUTPUT_TOKENS) / (self.replies + 1)

    def chance_of_next(self, step: int, *, has_tools: bool) -> float:
        """The chance that a run's request with this number, from 0, is followed by another."""
        step = min(step, _STEPS_TOLD_APART)
        return (self._went_on[step] + 0.5 * has_tools) / (self._reached[step] + 1)

    def add_reply(self, *, step: int, output_tokens: int, goes_on: bool) -> None:
        """Count one reply."""
        step = min(step, _STEPS_TOLD_APART)
        self._reached[step] += 1
        self._went_on[step] += goes_on
        self.replies += 1
        self._output_tokens += output_tokens
        self.longest_reply_tokens = max(self.longest_reply_tokens, output_tokens)
