"""What an account's rate limits seem to be, from response headers and from refusals. Nothing here waits."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

_UNITS = ("requests", "input-tokens", "output-tokens", "tokens")
_HEADER_NAMES = [
    (unit, *(pattern.format(unit=unit, field=field) for field in ("limit", "remaining", "reset")))
    for pattern in ("anthropic-ratelimit-{unit}-{field}", "x-ratelimit-{field}-{unit}")
    for unit in _UNITS
]
_SECONDS_PER = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "": 1}
# The providers state their limits per minute.
_USUAL_PERIOD_S = 60
# A rate that was learned from refusals rises with each request, so that a limit that has been raised is found.
_SPEED_UP = 1.01
_NO_LIMIT_PER_S = 1e9


class Load(NamedTuple):
    """What some requests take from the limits, as far as that is known when they are sent."""

    requests: int = 0
    tokens: int = 0

    def of(self, unit: str) -> int:
        """The amount in one of the units that providers limit."""
        return self.requests if unit == "requests" else 0 if unit == "output-tokens" else self.tokens


@dataclass(slots=True)
class _Bucket:
    """An allowance that refills steadily."""

    level: float
    at: float
    per_s: float
    capacity: float = math.inf

    def level_at(self, now: float) -> float:
        return min(self.capacity, self.level + max(0, now - self.at) * self.per_s)

    def wait_s(self, amount: int, now: float) -> float:
        return (min(max(1, amount), self.capacity) - self.level_at(now)) / self.per_s

    def take(self, amount: int, now: float) -> None:
        self.level, self.at = self.level_at(now) - amount, now


class RateLimits:
    """The limits of one model on one account, and how much of them this process has used."""

    def __init__(self) -> None:
        self.sent = Load()
        """All that has been sent so far."""
        self._stated: dict[str, _Bucket] = {}
        self._stated_by = 0
        self._learned: _Bucket | None = None
        self._paused_until = 0.0
        self._last_refusal: tuple[float, int] | None = None

    @property
    def stated_requests(self) -> int:
        """How many requests the provider last said that it would still take; 0 if it has not said."""
        return int(self._stated["requests"].level) if "requests" in self._stated else 0

    def wait_s(self, load: Load, now: float) -> float:
        """How long until a request of this size is likely to be accepted. Zero or less means now."""
        waits_s = [bucket.wait_s(load.of(unit), now) for unit, bucket in self._stated.items()]
        return max(self._paused_until - now, self._learned.wait_s(1, now) if self._learned else 0, *waits_s)

    def send(self, load: Load, now: float) -> None:
        """Count a request that is about to be sent."""
        self.sent = Load(self.sent.requests + load.requests, self.sent.tokens + load.tokens)
        for unit, bucket in self._stated.items():
            bucket.take(load.of(unit), now)
        if self._learned:
            self._learned.take(1, now)
            self._learned.per_s = min(self._learned.per_s * _SPEED_UP, _NO_LIMIT_PER_S)

    def give_back(self, load: Load, now: float) -> None:
        """A request that was counted has not been sent after all."""
        for unit, bucket in self._stated.items():
            bucket.take(-load.of(unit), now)
        if self._learned:
            self._learned.take(-1, now)

    def read_headers(self, headers: Mapping[str, str], *, sent_then: Load, sent_at: float, now: float) -> None:
        """Take in a response's headers. They cannot know of what was sent after its request, so that is taken off."""
        if sent_then.requests < self._stated_by:
            return
        self._stated_by = sent_then.requests
        for unit, limit_name, remaining_name, reset_name in _HEADER_NAMES:
            if limit_name not in headers:
                continue
            with suppress(KeyError, ValueError):  # Compatible servers send all sorts of things.
                limit, remaining = int(headers[limit_name]), int(headers[remaining_name])
                if limit > 0 and remaining >= 0:
                    full_in_s = _seconds_until(headers.get(reset_name, ""), now)
                    per_s = max(limit / _USUAL_PERIOD_S, (limit - remaining) / full_in_s if full_in_s > 0 else 0)
                    level = remaining - (self.sent.of(unit) - sent_then.of(unit))
                    self._stated[unit] = _Bucket(level, sent_at, per_s, limit)

    def pause(self, until: float) -> None:
        """Send nothing before this time."""
        self._paused_until = max(self._paused_until, until)

    def learn_from_refusal(self, *, accepted: int, now: float) -> None:
        """The allowance is empty now. If it was empty before, what was accepted in between shows how fast it refills.

        `accepted` counts all the requests that the provider has taken so far.
        """
        if self._last_refusal:
            then, accepted_then = self._last_refusal
            if accepted > accepted_then and now > then:
                self._learned = _Bucket(0, now, (accepted - accepted_then) / (now - then))
        self._last_refusal = now, accepted

    def forget_refusals(self) -> None:
        """Call this when no request waits. A time in which we sent little says nothing of what would be accepted."""
        self._learned = self._last_refusal = None


def _seconds_until(reset: str, now: float) -> float:
    """OpenAI writes a duration such as `6m0s`, and Anthropic a time."""
    if "T" in reset:
        return datetime.fromisoformat(reset).timestamp() - now
    return sum(float(number) * _SECONDS_PER[unit] for number, unit in re.findall(r"([\d.]+)(ms|s|m|h|)", reset))
