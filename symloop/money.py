"""Money is whole picodollars, in which every published per-token price is exact."""

from __future__ import annotations

import re
from decimal import ROUND_CEILING, Context, Decimal
from typing import NamedTuple, overload

from symloop.errors import ConfigError

Dollars = Decimal | str | int | float

MAX_USD = 10**12
# Our own context, so that the application's precision and rounding never touch money.
_EXACT = Context(prec=60, rounding=ROUND_CEILING)
# "1,000" is a thousand in London and one in Berlin; "1,000.00" and "1,000,000" can be read only one way.
_WRITTEN = re.compile(
    r"(?:\$|US\$|USD)?\s*(\d+\.?\d*|\.\d+|\d{1,3}(?:,\d{3})+\.\d+|\d{1,3}(?:,\d{3}){2,})\s*(?:\$|USD)?",
    re.ASCII | re.IGNORECASE,
)


def parse_usd(value: Dollars, what: str = "usd") -> Decimal:
    """Read an amount as people write it: `0.5`, `"0.50"` or `"$5"`."""
    amount = None
    if isinstance(value, str):
        if written := _WRITTEN.fullmatch(value.strip()):
            amount = Decimal(written[1].replace(",", ""))
    elif isinstance(value, Decimal | int | float) and not isinstance(value, bool):
        amount = Decimal(str(value))
    if amount is None or not amount.is_finite() or not 0 <= amount <= MAX_USD:
        raise ConfigError(
            f"{what}={value!r} is not a clear amount of dollars. Write a number from 0 to {MAX_USD}, "
            'with a point for decimals and no separators, such as "0.50" or "$1000".'
        )
    return amount


def to_pico(usd: Decimal) -> int:
    """Whole picodollars, rounded up."""
    return int(usd.scaleb(12, _EXACT).to_integral_value(context=_EXACT))


@overload
def to_usd(pico: int) -> Decimal: ...
@overload
def to_usd(pico: None) -> None: ...
def to_usd(pico: int | None) -> Decimal | None:
    """Picodollars as exact dollars. An unknown amount stays None."""
    if pico is None:
        return None
    whole, fraction = divmod(abs(pico), 10**12)
    digits = f"{fraction:012d}".rstrip("0").ljust(2, "0")
    return Decimal(f"{'-' if pico < 0 else ''}{whole}.{digits}")


class Amount(NamedTuple):
    """A charge in both units that a budget can limit. `pico` is None when the model has no known price."""

    pico: int | None = 0
    tokens: int = 0

    @property
    def usd(self) -> Decimal | None:
        return to_usd(self.pico)

    def plus(self, other: Amount, times: int = 1) -> Amount:
        pico = None if self.pico is None or other.pico is None else self.pico + other.pico * times
        return Amount(pico, self.tokens + other.tokens * times)

    def less(self, other: Amount) -> Amount:
        """The difference, but not below zero in either unit."""
        pico, tokens = self.plus(other, -1)
        return Amount(pico and max(0, pico), max(0, tokens))


NOTHING = Amount()
