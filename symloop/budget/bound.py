"""The most that a request can count and cost."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from symloop.errors import ConfigError
from symloop.messages import Media
from symloop.models import Model, Rules
from symloop.money import Amount, Dollars, parse_usd, to_pico

# What a provider may wrap around a block, beyond the JSON that we count as if it were text.
BLOCK_OVERHEAD_TOKENS = 8
# A PDF's compressed pages can expand to any size, so only the context window bounds it.
DOCUMENT_TOKENS = 2_000_000
# The provider's own count is an estimate.
COUNT_MARGIN = 1.05
COUNT_MARGIN_TOKENS = 64


@dataclass(frozen=True, slots=True)
class Allowance:
    """The most that tools run by the provider may add to one request. No bound follows from the request itself."""

    usd: Dollars
    tokens: int

    def __post_init__(self) -> None:
        parse_usd(self.usd)
        if type(self.tokens) is not int or self.tokens < 0:
            raise ConfigError(f"tokens={self.tokens!r} must be a whole number, zero or more.")

    @property
    def amount(self) -> Amount:
        return Amount(to_pico(parse_usd(self.usd)), self.tokens)


def block_sizes(encoded_bytes: int, media: Sequence[Media], rules: Rules) -> tuple[int, int]:
    """A guess at a block's tokens, and a bound on them: no tokenizer makes more than one token of a byte."""
    guess = bound = 0
    for item in media:
        encoded_bytes -= 4 * math.ceil(len(item.data) / 3)
        guess += 1500 if item.is_image else 1500 + len(item.data) // 50
        bound += rules.image_tokens if item.is_image else rules.context_window or DOCUMENT_TOKENS
    return guess + encoded_bytes // 4, bound + encoded_bytes + BLOCK_OVERHEAD_TOKENS


def counted_bound(counted_tokens: int) -> int:
    return math.ceil(counted_tokens * COUNT_MARGIN) + COUNT_MARGIN_TOKENS


def worst_case(
    model: Model, prompt_tokens: int, ttls: Collection[str], surcharges: Iterable[str]
) -> tuple[Amount, Amount]:
    """The prompt as a miss at the dearest write that it can cause, and the charge for each token of output.

    Output that the request cannot limit goes with the prompt.
    """
    extra = model.rules.extra_output_tokens
    if model.prices is None:
        return Amount(None, prompt_tokens + extra), Amount(None, 1)
    rates = model.prices.rates(prompt_tokens, surcharges)
    implicit = rates.write_at() if model.rules.implicit_writes or not model.rules.slots else 0
    dearest = max(rates.input, rates.read, implicit, *map(rates.write_at, ttls))
    return Amount(prompt_tokens * dearest + extra * rates.output, prompt_tokens + extra), Amount(rates.output, 1)
