"""Which tier is cheapest for one call, and whether there is time for it. Nothing here waits or does I/O.

A discount is not the whole story. In a batch, reading the cache is best effort, and a miss means writing the prompt
again at many times the price of a read. An entry can also expire while its batch waits, which the next step pays for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from symloop.bulk.experience import Experience, Outlook, QueueExperience
from symloop.models import Model, Prices, Rates, ttl_seconds
from symloop.providers.tiers import QueuedTier, Tier

# Cancelling a batch can take ten minutes, and what it leaves must then be sent live.
_LEAST_MARGIN_S, _MARGIN_FRACTION = 600, 0.05
# A window of two hours suits a caller who began, a moment ago, to wait for two hours.
_SLACK = 0.95
_LONGEST_WAIT_S = 365 * 86_400
_UNSTATED_TTL_S = 300
# For a model with no prices. Only the ratios matter.
_TYPICAL = Prices.per_million(input=1, output=5, cache_read="0.1", tiers={"batch": "0.5"})


class Deadline:
    """How long a job may take, and so how long each tier may."""

    def __init__(self, started_at: float, max_wait_s: float) -> None:
        self.started_at, self.max_wait_s = started_at, min(max_wait_s, _LONGEST_WAIT_S)
        self.at = started_at + self.max_wait_s
        self.leave_queues_at = self.at - max(_LEAST_MARGIN_S, self.max_wait_s * _MARGIN_FRACTION)

    def give_up_at(self, tier: QueuedTier, others: Sequence[Tier], now: float) -> float:
        """When a request that is submitted now must be taken back, if it has no answer yet."""
        if self._has_time_for(tier.promised_s, now):
            return min(self.at, max(self.leave_queues_at, now + tier.least_wait_s))
        # A batch usually ends long before it must. Trying is free, while a tier with a promise can still take over.
        promises_s = [each.promised_s for each in others if isinstance(each, QueuedTier)]
        promises_s = [promise_s for promise_s in promises_s if self._has_time_for(promise_s, now)]
        return self.leave_queues_at - max(promises_s, default=0)

    def allows(self, tier: Tier, others: Sequence[Tier], experience: Experience, now: float) -> bool:
        """Whether the tier is likely to answer in time."""
        if not isinstance(tier, QueuedTier):
            return self._has_time_for(tier.least_wait_s, now)
        needed_s = max(tier.least_wait_s * _SLACK, experience.queues[tier.name].took_s or 0)
        return self.give_up_at(tier, others, now) - now >= needed_s

    def _has_time_for(self, seconds: float, now: float) -> bool:
        return self.at - now >= seconds * _SLACK


class OwnEntry(NamedTuple):
    """What a run's last request left in the cache."""

    tokens: int
    ttl: str | None
    sent_at: float
    answered_at: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Call:
    """One call, as far as its price goes. Sizes are in tokens."""

    model: Model
    tokens: int
    shared: int
    """The start of the prompt that other runs keep in the cache."""
    own: OwnEntry | None
    writes_all: bool
    """Whether the rest of the prompt will be written to the cache."""
    chance_of_next: float
    now: float

    def readable(self, *, took_s: float | None = None, ttl: str | None = None) -> int:
        """How much of the prompt is in the cache: now, or for a request with this TTL in a queue that takes so long."""
        if own := self.own:
            # The last request ran at some time while it was out. Two that are queued tend to be one queue apart.
            age_s = self.now - own.sent_at if took_s is None else self.now - own.answered_at + took_s
            if age_s < life_s(own.ttl) and life_s(ttl or own.ttl) <= life_s(own.ttl):
                return max(self.shared, min(own.tokens, self.tokens))
        return self.shared

    def ttl_in_queue(self, took_s: float | None) -> str | None:
        """The TTL that lets the next step read what this one writes, where the usual one would be too short."""
        ttls = self.model.rules.ttls
        if not (self.writes_all and ttls and took_s) or took_s < ttl_seconds(ttls[0]):
            return None
        return next((ttl for ttl in ttls if took_s < ttl_seconds(ttl)), None)


def life_s(ttl: str | None) -> float:
    """How long an entry lasts. A provider that manages its own cache promises little."""
    return ttl_seconds(ttl) if ttl else _UNSTATED_TTL_S


def price_factor(tier: Tier, model: Model) -> float | None:
    """What the tier multiplies the model's prices by, if that is known."""
    factor = (model.prices or _TYPICAL).surcharges.get(tier.surcharge)
    return None if factor is None else float(factor)


def typical_rates(model: Model, tokens: int) -> Rates:
    """The model's rates for a prompt of this size, or typical ones."""
    return (model.prices or _TYPICAL).rates(tokens)


def cheapest(call: Call, tiers: Sequence[Tier], experience: Experience, outlook: Outlook) -> Tier | None:
    """The tier with the lowest expected cost, or None for an ordinary call. A tie goes to the quicker one."""
    rates = typical_rates(call.model, call.tokens)
    readable = call.readable()
    read = readable * experience.live_hit_rate(is_own=readable > call.shared).estimate()
    live = _cost(call, rates, read=read, ttl=None, output_tokens=experience.output_tokens)

    def cost(tier: Tier | None) -> float:
        factor = (tier and price_factor(tier, call.model)) or 1
        if not isinstance(tier, QueuedTier):
            return factor * live
        in_queue, afterwards = _queued_costs(
            call, rates, experience.queues[tier.name], experience.output_tokens, outlook
        )
        return factor * in_queue + afterwards

    return min((None, *tiers), key=cost)


def _queued_costs(
    call: Call, rates: Rates, queue: QueueExperience, output_tokens: float, outlook: Outlook
) -> tuple[float, float]:
    """The call's cost before the discount, and what it adds to the next step's."""
    took_s = queue.took_s if queue.took_s is not None else math.inf if outlook < 0 else 0
    ttl = call.ttl_in_queue(took_s)
    read = call.readable(took_s=took_s, ttl=ttl) * queue.hit_rate.estimate(outlook)
    in_queue = _cost(call, rates, read=read, ttl=ttl, output_tokens=output_tokens)
    if not call.writes_all or took_s < life_s(ttl or next(iter(call.model.rules.ttls), None)):
        return in_queue, 0
    return in_queue, call.chance_of_next * (call.tokens - call.shared) * (rates.write_at() - rates.read)


def _cost(call: Call, rates: Rates, *, read: float, ttl: str | None, output_tokens: float) -> float:
    cached = call.tokens if call.writes_all else call.readable()
    prompt = read * rates.read + (cached - read) * rates.write_at(ttl) + (call.tokens - cached) * rates.input
    return prompt + output_tokens * rates.output
