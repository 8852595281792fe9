"""What we learn when a provider bills above our worst case, so that it does not happen twice."""

from __future__ import annotations

import math
from typing import NamedTuple

from symloop.budget.bound import Tariff
from symloop.money import Amount

MARGIN = 1.1
# Beyond this the cause is something added to every prompt, which `extra_input_tokens` covers.
MAX_TOKEN_FACTOR = 4.0


class Correction(NamedTuple):
    token_factor: float = 1.0
    extra_input_tokens: int = 0
    extra_output_tokens: int = 0
    price_factor: float = 1.0

    def merged(self, other: Correction) -> Correction:
        return Correction._make(map(max, self, other))

    def tokens(self, estimated: int) -> int:
        """A bound on tokens that no provider has reported yet, corrected."""
        # One overrun cannot tell a denser tokenizer from a fixed addition, so cover both.
        return max(math.ceil(estimated * self.token_factor), estimated + self.extra_input_tokens)

    def price(self, pico: int | None) -> int | None:
        return pico and math.ceil(pico * self.price_factor)

    def tariff(self, tariff: Tariff) -> Tariff:
        extra = tariff.extra.plus(tariff.per_output_token, self.extra_output_tokens)
        return Tariff(self.price(tariff.input), self.price(tariff.output), Amount(self.price(extra.pico), extra.tokens))

    @classmethod
    def after(
        cls, *, estimated: int, counted: int, excess_output: int, expected_pico: int, billed_pico: int
    ) -> Correction:
        """From one overrun. `expected_pico` is the worst case for the tokens that the provider really counted."""
        excess_input = counted - estimated
        return cls(
            min(MAX_TOKEN_FACTOR, MARGIN * counted / max(estimated, 1)) if excess_input > 0 else 1.0,
            max(0, math.ceil(MARGIN * excess_input)),
            max(0, 2 * excess_output),
            MARGIN * billed_pico / expected_pico if billed_pico > expected_pico > 0 else 1.0,
        )


def correction_key(model: str) -> tuple[str, ...]:
    """Where a store keeps the model's correction."""
    return ("correction", model)
