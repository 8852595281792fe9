"""Why a request read less from the cache than the one before it had left there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from typing import Any

from symloop.money import to_usd


class Cause(StrEnum):
    """What made a request miss. docs/caching.md says what helps against each."""

    TOOLS_CHANGED = "tools_changed"
    INSTRUCTIONS_CHANGED = "instructions_changed"
    SETTING_CHANGED = "setting_changed"
    MESSAGE_CHANGED = "message_changed"
    MODEL_CHANGED = "model_changed"
    COMPACTED = "compacted"
    CLEARED = "cleared"
    TTL_RAISED = "ttl_raised"
    EXPIRED = "expired"
    BEYOND_LOOKBACK = "beyond_lookback"
    UNDER_MINIMUM = "under_minimum"
    PROVIDER = "provider"


@dataclass(frozen=True, slots=True)
class Miss:
    """A request that read less than it could have."""

    cause: Cause
    detail: str
    """Which part, or after how long. It holds no prompt text."""
    tokens: int
    """How many more tokens a hit would have read."""
    pico: int | None
    """What they cost over a read; None when the model has no known price."""

    @property
    def cost(self) -> Decimal | None:
        """`pico` in dollars."""
        return to_usd(self.pico)

    def __str__(self) -> str:
        price = "" if self.cost is None else f", ${self.cost:.4f}"
        return f"{self.cause}: {self.detail} ({self.tokens:,} tokens{price})"

    def to_json(self) -> dict[str, Any]:
        """The form in which a session stores it."""
        return {"cause": self.cause.value, "detail": self.detail, "tokens": self.tokens, "pico": self.pico}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Miss:
        """The inverse of `to_json`."""
        return cls(Cause(record["cause"]), record["detail"], record["tokens"], record["pico"])
