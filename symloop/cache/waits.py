"""The time between requests: what a strategy learns from it, and what it is asked while it passes."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from symloop.models import Model, Rates

WaitKind = Literal["tool", "user"]

REFRESH_MARGIN_S = 15
"""How long before an entry expires it is refreshed."""
IDLE_LIMIT_S = 4 * 3600
"""No refresh is sent later than this after the last real request."""


class Pause(NamedTuple):
    """A wait that outlasted the shortest TTL, or after which the history changed."""

    kind: WaitKind
    gap_s: float
    shared: float
    """The fraction of the earlier request that the later one repeated."""


class Pace(NamedTuple):
    """How a conversation has gone so far."""

    steps: int = 0
    turns: int = 0
    """Waits for the user that have ended."""
    pauses: tuple[Pause, ...] = ()
    """The latest ones, oldest first."""


class Wait(NamedTuple):
    """An entry is about to expire. Amounts are picodollars."""

    kind: WaitKind
    idle_s: float
    """Since the start of the last real request."""
    refreshes: int
    """Sent so far in this wait."""
    extends_s: float
    """How much later a refresh makes the entry expire."""
    price: int
    """Of one refresh."""
    saving: int
    """What reading the entry saves over writing it again."""
    tokens: int
    pace: Pace
    learned: Any


class Opened(NamedTuple):
    """A conversation is making its first request. The digests are those of `Layout.prefixes`."""

    head: tuple[str, ...]
    """Of prefixes that end in the tools or instructions, shallowest first."""
    prompt: tuple[str, ...]
    """Of those that end in the messages."""
    at: float


class WaitBegan(NamedTuple):
    """A reply has arrived. If the conversation is over, nothing more is ever heard of it."""

    kind: WaitKind
    tokens: int
    pace: Pace


class WaitEnded(NamedTuple):
    """The next request has been made. `kind`, `tokens` and `pace` are as they were when the wait began."""

    kind: WaitKind
    tokens: int
    pace: Pace
    gap_s: float
    """From the start of one request to the start of the next."""
    shared: float
    """As in a `Pause`."""


Observation = Opened | WaitBegan | WaitEnded


def rates_for(model: Model, tokens: int) -> Rates:
    """The model's rates, or typical ones, since decisions need only their ratios."""
    if model.prices:
        return model.prices.rates(tokens)
    return Rates(input=100, output=500, read=10, write=dict(zip(model.rules.ttls, (125, 200), strict=False)))
