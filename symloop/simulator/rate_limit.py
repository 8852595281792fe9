"""An account's rate limit, with the 429s and the headers by which providers tell of it."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from datetime import UTC, datetime

from symloop.errors import ConfigError
from symloop.simulator.prompt import Prompt
from symloop.simulator.wire import Rejection


@dataclass(frozen=True, kw_only=True)
class RateLimit:
    """How much each model takes in `per_s` seconds. Batches are not limited."""

    requests: int | None = None
    input_tokens: int | None = None
    per_s: float = 60
    refills_steadily: bool = True
    """Otherwise all of the allowance comes back at once, at the end of each period."""
    sends_headers: bool = True
    """Otherwise only a 429's `retry-after` tells of the limit."""

    def __post_init__(self) -> None:
        for name in ("requests", "input_tokens", "per_s"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ConfigError(f"{name}={value!r} must be above zero.")


class Allowances:
    """What is left of each model's limit."""

    def __init__(self, limit: RateLimit | None) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._by_model: dict[str, _Allowance] = {}

    def take(self, prompt: Prompt, headers: dict[str, str]) -> None:
        """Count a request, or raise its 429. Either way, add to the `headers` of its response."""
        if self._limit:
            request, now = prompt.request, prompt.request.started_at
            with self._lock:
                allowance = self._by_model.setdefault(prompt.model.id, _Allowance(self._limit, now))
                try:
                    allowance.take(prompt.tokens, now)
                finally:
                    headers |= allowance.headers(request.protocol, now)


class _Allowance:
    def __init__(self, limit: RateLimit, now: float) -> None:
        self._limit, self._at = limit, now
        sizes = {"requests": limit.requests, "input-tokens": limit.input_tokens}
        self._sizes = {unit: size for unit, size in sizes.items() if size}
        self._left: dict[str, float] = dict(self._sizes)

    def take(self, input_tokens: int, now: float) -> None:
        """Count a request, or raise its 429."""
        self._refill(now)
        needed = {unit: 1 if unit == "requests" else min(input_tokens, size) for unit, size in self._sizes.items()}
        if short := [unit for unit in needed if self._left[unit] < needed[unit] - 1e-9]:
            wait_s = max(self._seconds_until(unit, needed[unit], now) for unit in short)
            message = f"This request would exceed the rate limit of {self._sizes[short[0]]} {short[0]}."
            raise Rejection(message, 429, retry_after_s=math.ceil(wait_s))
        for unit, amount in needed.items():
            self._left[unit] -= amount

    def headers(self, platform: str, now: float) -> dict[str, str]:
        """The state of the limit, in the words of this platform."""
        headers: dict[str, str] = {}
        for unit, size in self._sizes.items() if self._limit.sends_headers else ():
            full_in_s = self._seconds_until(unit, size, now)
            if platform == "anthropic":
                name = f"anthropic-ratelimit-{unit}-{{}}"
                reset = datetime.fromtimestamp(math.ceil(now + full_in_s), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            else:
                name, reset = f"x-ratelimit-{{}}-{unit.removeprefix('input-')}", f"{full_in_s:.3f}s"
            values = {"limit": size, "remaining": int(self._left[unit]), "reset": reset}
            headers |= {name.format(field): str(value) for field, value in values.items()}
        return headers

    def _refill(self, now: float) -> None:
        periods = max(0, now - self._at) / self._limit.per_s
        periods = periods if self._limit.refills_steadily else math.floor(periods)
        self._at += periods * self._limit.per_s
        self._left = {unit: min(size, self._left[unit] + periods * size) for unit, size in self._sizes.items()}

    def _seconds_until(self, unit: str, amount: float, now: float) -> float:
        if not self._limit.refills_steadily:
            return self._at + self._limit.per_s - now
        return (amount - self._left[unit]) / self._sizes[unit] * self._limit.per_s
