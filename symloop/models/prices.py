"""What tokens cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction

from symloop.money import Dollars, parse_usd, to_pico
from symloop.usage import Usage

# What providers charge for a write, as a multiple of the input rate.
_WRITE_FACTORS = {"5m": Fraction(5, 4), "1h": Fraction(2), "30m": Fraction(5, 4), "12h": Fraction(5, 2)}
_SURCHARGE_BY_TIER = {"batch": "processing:batch", "2h": "completion_window:2h", "8h": "completion_window:8h"}


def pico_per_token(usd_per_million: Decimal) -> int:
    """A published price as picodollars per token, rounded up."""
    return -(-to_pico(usd_per_million) // 10**6)


@dataclass(frozen=True, slots=True)
class Rates:
    """Picodollars per token."""

    input: int
    output: int
    read: int
    write: Mapping[str, int] = field(default_factory=dict, hash=False)
    """By TTL, shortest first. It replaces the input rate, and is empty where a write costs no more."""

    def write_at(self, ttl: str | None = None) -> int:
        """The rate of a write; with no TTL, of the provider's default one."""
        if ttl is None:
            return next(iter(self.write.values()), self.input)
        return self.write[ttl] if ttl in self.write else max((self.input, *self.write.values()))

    def with_writes(self, ttls: Iterable[str]) -> Rates:
        """With the usual premium for each of these TTLs that has no rate: an unstated write is not a free one."""
        usual = {ttl: math.ceil(self.input * _WRITE_FACTORS[ttl]) for ttl in ttls if ttl in _WRITE_FACTORS}
        return replace(self, write=usual | dict(self.write))

    def times(self, factor: Fraction) -> Rates:
        """These rates multiplied by a factor, each rounded up."""
        write = {ttl: math.ceil(rate * factor) for ttl, rate in self.write.items()}
        return Rates(
            math.ceil(self.input * factor), math.ceil(self.output * factor), math.ceil(self.read * factor), write
        )


@dataclass(frozen=True, slots=True)
class Prices:
    """All that one model charges. Make one with `Prices.per_million`."""

    base: Rates
    tiers: tuple[tuple[int, Rates], ...] = ()
    """Ascending. A prompt above the size reprices the whole request, output included."""
    web_search: int = 0
    """Picodollars per search."""
    surcharges: Mapping[str, Fraction] = field(default_factory=dict, hash=False)
    """Factors on every rate, by the names in `Usage.surcharges`. They stack."""

    @classmethod
    def per_million(
        cls,
        *,
        input: Dollars,
        output: Dollars,
        cache_read: Dollars | None = None,
        cache_write: Mapping[str, Dollars] | None = None,
        web_search: Dollars = 0,
        tiers: Mapping[str, Dollars] | None = None,
    ) -> Prices:
        """Prices as providers publish them, in USD per million tokens.

        `cache_write` is by TTL, shortest first. `web_search` is the price of one search that the provider runs.
        `tiers` gives the price of each other tier as a multiple of these: `{"batch": "0.5", "priority": 2}`.
        """

        def rate(usd: Dollars, name: str) -> int:
            return pico_per_token(parse_usd(usd, name))

        write = {ttl: rate(usd, "cache_write") for ttl, usd in (cache_write or {}).items()}
        read = input if cache_read is None else cache_read
        rates = Rates(rate(input, "input"), rate(output, "output"), rate(read, "cache_read"), write)
        surcharges = {
            _SURCHARGE_BY_TIER.get(name, f"service_tier:{name}"): Fraction(parse_usd(factor, f"tiers[{name!r}]"))
            for name, factor in (tiers or {}).items()
        }
        return cls(rates, web_search=to_pico(parse_usd(web_search, "web_search")), surcharges=surcharges)

    def rates(self, prompt_tokens: int, surcharges: Iterable[str] = ()) -> Rates:
        """The rates for a prompt of this size, with these surcharges applied."""
        rates = self.base
        for above, tier in self.tiers:
            if prompt_tokens > above:
                rates = tier
        for name in surcharges:
            if name in self.surcharges:
                rates = rates.times(self.surcharges[name])
        return rates

    def map(self, change: Callable[[Rates], Rates]) -> Prices:
        """These prices, with the rates of every tier changed."""
        return replace(self, base=change(self.base), tiers=tuple((above, change(rates)) for above, rates in self.tiers))

    def cost(self, usage: Usage) -> int:
        """Picodollars for one model call. Writes whose TTL is not stated cost the default one's rate."""
        rates = self.rates(usage.input_tokens, usage.surcharges)
        unstated = (usage.cache_write_tokens or 0) - sum(usage.cache_write_by_ttl.values())
        return (
            usage.uncached_tokens * rates.input
            + (usage.cache_read_tokens or 0) * rates.read
            + unstated * rates.write_at()
            + sum(tokens * rates.write_at(ttl) for ttl, tokens in usage.cache_write_by_ttl.items())
            + usage.output_tokens * rates.output
            + usage.web_searches * self.web_search
        )
