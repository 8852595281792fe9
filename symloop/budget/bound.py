"""The most that a request can count and cost."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from symloop.budget.pdf import pdf_bound
from symloop.errors import ConfigError
from symloop.messages import Media
from symloop.models import Model, Rules
from symloop.money import NOTHING, Amount, Dollars, parse_usd, to_pico

# For guesses only. A hold never relies on it.
USUAL_BYTES_PER_TOKEN = 4
# What a provider may wrap around a block, beyond the JSON that we count as if it were text.
BLOCK_OVERHEAD_TOKENS = 8
# What stands in for the context window of a model that has no known one.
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
        """The allowance in the ledger's units."""
        return Amount(to_pico(parse_usd(self.usd)), self.tokens)


def block_sizes(encoded_bytes: int, media: Sequence[Media], rules: Rules) -> tuple[int, int]:
    """A guess at a block's tokens, and a bound on them: no tokenizer makes more than one token of a byte."""
    guess = bound = 0
    for item in media:
        encoded_bytes -= 4 * math.ceil(len(item.data) / 3)
        guess += 1500 if item.is_image else 1500 + len(item.data) // 50
        bound += _media_bound(item, rules)
    return guess + encoded_bytes // USUAL_BYTES_PER_TOKEN, bound + encoded_bytes + BLOCK_OVERHEAD_TOKENS


def _media_bound(item: Media, rules: Rules) -> int:
    if item.is_image:
        return rules.image_tokens
    window = rules.context_window or DOCUMENT_TOKENS
    if item.media_type == "application/pdf":
        return pdf_bound(item.data, picture_tokens=rules.image_tokens, at_most=window)
    return window  # Another kind of document may be compressed, and can expand to any size.


def counted_bound(counted_tokens: int) -> int:
    """A bound on a prompt that the provider has counted."""
    return math.ceil(counted_tokens * COUNT_MARGIN) + COUNT_MARGIN_TOKENS


class Tariff(NamedTuple):
    """The most that each token of a request can cost, in picodollars: None for a model with no known price."""

    input: int | None
    output: int | None
    extra: Amount = NOTHING
    """What the request can add, whatever its size and its output limit."""

    def of(self, input_tokens: int, output_tokens: int) -> Amount:
        """The most that a call of this size can cost."""
        tokens = input_tokens + output_tokens + self.extra.tokens
        if self.input is None or self.output is None or self.extra.pico is None:
            return Amount(None, tokens)
        return Amount(input_tokens * self.input + output_tokens * self.output + self.extra.pico, tokens)

    @property
    def per_output_token(self) -> Amount:
        """What each token of the output limit adds to a hold."""
        return Amount(self.output, 1)


def worst_tariff(model: Model, prompt_tokens: int, ttls: Collection[str], surcharges: Iterable[str]) -> Tariff:
    """The prompt is priced as a miss, at the dearest write that it can cause."""
    unlimited = model.rules.extra_output_tokens
    if model.prices is None:
        return Tariff(None, None, Amount(None, unlimited))
    rates = model.prices.rates(prompt_tokens, surcharges)
    implicit = rates.write_at() if model.rules.implicit_writes or not model.rules.slots else 0
    dearest = max(rates.input, rates.read, implicit, *map(rates.write_at, ttls))
    return Tariff(dearest, rates.output, Amount(unlimited * rates.output, unlimited))
