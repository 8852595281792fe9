"""What a trimming policy is and what it sees, and the built-in one.

To *clear* a tool's result, or a call's large arguments, is to replace it with a short stub. Every later request is
then smaller. But a cached prefix is read only as far as its first change, so all that follows the first cleared block
is written again, once, at many times the price of a read. A policy weighs the one against the other.

A *turn* is one reply's tool calls with their results. The newest turn is never offered for clearing, since the model
has not seen its results yet.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from symloop.errors import ConfigError
from symloop.models import BlockKind, Rates

STUB_TOKENS = 40
"""About what stays of a block once it is cleared."""


class Clearable(NamedTuple):
    """A tool's result or a call's arguments, large enough to be worth a stub."""

    index: int  # type: ignore[assignment]
    """Its block in the request."""
    kind: BlockKind
    """Either "tool_result" or "tool_use"."""
    age: int
    """How many turns came after its own. It is at least 1."""
    saves_tokens: int
    """How much smaller the request is without it."""
    spoils_tokens: int
    """The cached tokens that can no longer be read once it changes. It is 0 when the cache is cold."""


@dataclass(frozen=True, slots=True, kw_only=True)
class History:
    """The request that is about to be sent, as sizes, prices and times."""

    clearable: tuple[Clearable, ...]
    """Oldest first. It starts after the turn of the last block that was cleared."""
    cleared_turns: int
    """How many turns come before those."""
    tokens: int
    """The size of the whole request."""
    rates: Rates
    """Picodollars per token at this size."""
    ttl: str | None
    """Of the entry that a clearing would spoil, or None if there is none."""
    idle_s: float
    """Since the start of the last request."""


class TrimPolicy(Protocol):
    """Decides what to clear before each step. It is pure: one instance serves every conversation, and keeps nothing."""

    def clear(self, history: History) -> Iterable[Clearable]:
        """The items of `history.clearable` to clear now, which is usually none."""


@dataclass(frozen=True, slots=True)
class ClearWhenItPays:
    """Clears what is older than the last `keep_turns` turns, once reading it has cost as much as clearing it would.

    Nobody knows how long a run will go on. Waiting until the rent paid equals the price of buying is the classic answer
    to that: it never costs more than twice what knowing would have.
    """

    keep_turns: int = 10

    def __post_init__(self) -> None:
        if type(self.keep_turns) is not int or self.keep_turns < 1:
            raise ConfigError(f"keep_turns={self.keep_turns!r} must be a whole number, 1 or more.")

    def clear(self, history: History) -> list[Clearable]:
        """All the old blocks, or none."""
        old = [each for each in history.clearable if each.age >= self.keep_turns]
        if not old:
            return []
        rates = history.rates
        reads_paid = rates.read * sum([each.saves_tokens * (each.age - self.keep_turns) for each in old])
        rewritten_tokens = old[0].spoils_tokens - sum([each.saves_tokens for each in old])
        return old if reads_paid >= rewritten_tokens * (rates.write_at(history.ttl) - rates.read) else []


def as_trim_policy(value: Any) -> TrimPolicy | None:
    """Read a `trim=` argument: on or off, a policy, or a class of policies that takes no arguments."""
    if value is None or isinstance(value, bool):
        return ClearWhenItPays() if value else None
    if not callable(getattr(value, "clear", None)) or isinstance(value, Iterable):
        raise ConfigError(f"trim={value!r} is not a trimming policy. Give True, or an object with clear(history).")
    policy: TrimPolicy = value() if isinstance(value, type) else value
    return policy
