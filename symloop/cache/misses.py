"""Why a request read less from the cache than the one before it had left there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from typing import Any

from symloop.cache.outline import Outline
from symloop.cache.trail import Trail
from symloop.money import to_usd


class Cause(StrEnum):
    TOOLS_CHANGED = "tools_changed"
    INSTRUCTIONS_CHANGED = "instructions_changed"
    SETTING_CHANGED = "setting_changed"
    MESSAGE_CHANGED = "message_changed"
    MODEL_CHANGED = "model_changed"
    COMPACTED = "compacted"
    TTL_RAISED = "ttl_raised"
    EXPIRED = "expired"
    BEYOND_LOOKBACK = "beyond_lookback"
    UNDER_MINIMUM = "under_minimum"
    PROVIDER = "provider"


@dataclass(frozen=True, slots=True)
class Miss:
    cause: Cause
    detail: str
    """Which part, or after how long. It holds no prompt text."""
    tokens: int
    """That would have been read."""
    pico: int | None
    """What they cost over a read; None when the model has no known price."""

    @property
    def cost(self) -> Decimal | None:
        return to_usd(self.pico)

    def __str__(self) -> str:
        price = "" if self.cost is None else f", ${self.cost:.4f}"
        return f"{self.cause}: {self.detail} ({self.tokens:,} tokens{price})"

    def to_json(self) -> dict[str, Any]:
        return {"cause": self.cause.value, "detail": self.detail, "tokens": self.tokens, "pico": self.pico}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Miss:
        return cls(Cause(record["cause"]), record["detail"], record["tokens"], record["pico"])


def what_changed(trail: Trail, outline: Outline, shared: int, through: int) -> tuple[Cause, str] | None:
    """The first difference between the last request, up to block `through`, and this one."""
    if outline.model.name != trail.model:
        return Cause.MODEL_CHANGED, f"from {trail.model} to {outline.model.name}"
    if outline.head_digest != trail.head_digest:
        return _head_change(trail, outline)
    if outline.settings != trail.settings:
        names = {name for name, _ in outline.settings.items() ^ trail.settings.items()}
        return Cause.SETTING_CHANGED, f"{', '.join(sorted(names))} changed"
    if shared > through:
        return None
    number = shared - outline.head_count + 1
    if shared == len(outline):
        return Cause.MESSAGE_CHANGED, f"the messages were cut before block {number}"
    return Cause.MESSAGE_CHANGED, f"block {number} of the messages ({outline.blocks[shared].kind}) differs"


def _head_change(trail: Trail, outline: Outline) -> tuple[Cause, str]:
    for kind, cause in (("tool", Cause.TOOLS_CHANGED), ("instructions", Cause.INSTRUCTIONS_CHANGED)):
        before, after = (
            {block.label or f"block {block.index + 1}": block.own_digest for block in head if block.kind == kind}
            for head in (trail.head, outline.blocks[: outline.head_count])
        )
        changes = [f"{label} was removed" for label in before if label not in after]
        changes += [
            f"{label} {'changed' if label in before else 'was added'}"
            for label, digest in after.items()
            if before.get(label) != digest
        ]
        if changes:
            return cause, ", ".join(changes[:3]) + (f", and {len(changes) - 3} more" if len(changes) > 3 else "")
        if list(before) != list(after):
            return cause, "their order changed"
    return Cause.INSTRUCTIONS_CHANGED, "the instructions changed"
