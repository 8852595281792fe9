"""What a job is likely to cost, worked out before it starts and without asking the provider."""

from __future__ import annotations

from decimal import Decimal
from typing import NamedTuple

from symloop.budget import USUAL_BYTES_PER_TOKEN
from symloop.bulk.choice import Deadline, price_factor
from symloop.bulk.experience import Experience
from symloop.money import to_usd
from symloop.providers.tiers import tiers_of
from symloop.runtime import CompiledAgent
from symloop.store import open_store

_SHORT_REPLY_TOKENS, _LONG_REPLY_TOKENS = 20, 1000
# Tokenizers differ by about this much from our guess.
_FEWER_TOKENS, _MORE_TOKENS = 0.75, 1.4


class Estimate(NamedTuple):
    """For the first step of each run. How many more there will be cannot be known."""

    input_tokens: int
    reply_tokens: tuple[int, int]
    """The shortest and the longest mean reply that `usd` allows for."""
    usd: tuple[Decimal, Decimal] | None
    """Low and high. None for a model with no known price."""
    tier: str | None
    """The cheapest that there is time for, whose price it uses."""
    has_tools: bool


async def estimate(agent: CompiledAgent, *, runs: int, prompt_bytes: int, max_wait_s: float | None) -> Estimate:
    """For so many runs, whose prompts have this size in all."""
    provider, toolbox = agent.providers[0], await agent.toolbox(agent.store or open_store("memory"))
    model, head = provider.model, toolbox.head(provider).totals[0].guess_tokens
    own_tokens = prompt_bytes // USUAL_BYTES_PER_TOKEN
    deadline, tiers = Deadline(0, max_wait_s or 0), tiers_of(provider)
    factors = {tier: factor for tier in tiers if (factor := price_factor(tier, model) or 1) < 1}
    allowed = [tier for tier in factors if deadline.allows(tier, list(factors), Experience(), now=0)]
    tier = min(allowed, key=factors.__getitem__, default=None)
    longest = min(_LONG_REPLY_TOKENS, agent.settings.max_output_tokens)
    shortest, usd = min(_SHORT_REPLY_TOKENS, longest), None
    if model.prices:
        rates = model.prices.rates(head + own_tokens // max(1, runs), [tier.surcharge] if tier else [])
        is_cached = agent.policy.enabled is not False and head >= (model.rules.min_tokens or 0)
        heads = rates.write_at() + (runs - 1) * rates.read if is_cached else runs * rates.input
        prompts = head * heads + own_tokens * rates.input
        usd = (
            to_usd(round(prompts * _FEWER_TOKENS) + runs * shortest * rates.output),
            to_usd(round(prompts * _MORE_TOKENS) + runs * longest * rates.output),
        )
    return Estimate(
        input_tokens=head * runs + own_tokens,
        reply_tokens=(shortest, longest),
        usd=usd,
        tier=tier.name if tier else None,
        has_tools=len(toolbox.tools) > bool(toolbox.answer),
    )
