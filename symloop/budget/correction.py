"""What we learn when a provider bills above our worst case, so that it does not happen twice.

A correction enlarges a model's later holds. It fades with each reply that would have fitted without it, so one false
report does not enlarge everyone's holds for good, while a lasting cause keeps it in place.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from symloop.budget.bound import Tariff
from symloop.money import Amount

MARGIN = 1.1
# Beyond this the cause is something added to every prompt, which `extra_input_tokens` covers.
MAX_TOKEN_FACTOR = 4.0
# Each ordinary reply leaves this much of a correction: half is gone after three, and 99% after twenty-one.
KEPT_PER_REPLY = 0.8
_NEGLIGIBLE_FACTOR = 1.01


class Correction(NamedTuple):
    """How much to enlarge a model's holds. The defaults enlarge nothing."""

    token_factor: float = 1.0
    extra_input_tokens: int = 0
    extra_output_tokens: int = 0
    price_factor: float = 1.0

    def to_json(self) -> dict[str, Any] | None:
        """The document that a store keeps. It is None, which deletes it, when nothing is enlarged."""
        return None if self == Correction() else self._asdict()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> Correction:
        """Read what `to_json` gave."""
        return cls(**{name: value for name, value in (stored or {}).items() if name in cls._fields})

    def merged(self, other: Correction) -> Correction:
        """A correction that covers both."""
        return Correction._make(map(max, self, other))

    def faded(self) -> Correction:
        """What is left after one reply that would have fitted in its hold with no correction."""
        return Correction(
            token_factor=_faded_factor(self.token_factor),
            extra_input_tokens=int(self.extra_input_tokens * KEPT_PER_REPLY),
            extra_output_tokens=int(self.extra_output_tokens * KEPT_PER_REPLY),
            price_factor=_faded_factor(self.price_factor),
        )

    def tokens(self, estimated: int) -> int:
        """A bound on tokens that no provider has reported yet, corrected."""
        # One overrun cannot tell a denser tokenizer from a fixed addition, so cover both.
        return max(math.ceil(estimated * self.token_factor), estimated + self.extra_input_tokens)

    def price(self, pico: int | None) -> int | None:
        """A price, corrected."""
        return pico and math.ceil(pico * self.price_factor)

    def tariff(self, tariff: Tariff) -> Tariff:
        """A request's worst-case prices, corrected."""
        extra = tariff.extra.plus(tariff.per_output_token, self.extra_output_tokens)
        return Tariff(self.price(tariff.input), self.price(tariff.output), Amount(self.price(extra.pico), extra.tokens))

    @classmethod
    def after(
        cls, *, estimated: int, counted: int, excess_output: int, expected_pico: int, billed_pico: int
    ) -> Correction:
        """From one overrun. `expected_pico` is the worst case for the tokens that the provider really counted."""
        excess_input = counted - estimated
        return cls(
            token_factor=min(MAX_TOKEN_FACTOR, MARGIN * counted / max(estimated, 1)) if excess_input > 0 else 1.0,
            extra_input_tokens=max(0, math.ceil(MARGIN * excess_input)),
            extra_output_tokens=max(0, 2 * excess_output),
            price_factor=MARGIN * billed_pico / expected_pico if billed_pico > expected_pico > 0 else 1.0,
        )


def correction_key(model: str) -> tuple[str, ...]:
    """Where a store keeps the model's correction."""
    return ("correction", model)


def _faded_factor(factor: float) -> float:
    faded = 1 + (factor - 1) * KEPT_PER_REPLY
    return faded if faded > _NEGLIGIBLE_FACTOR else 1.0
