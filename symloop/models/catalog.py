"""Finding a model by name, with the user's corrections applied."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any

from symloop.errors import ConfigError
from symloop.models.known import on_bedrock_mantle, rules_for
from symloop.models.prices import Prices
from symloop.models.published import published, seller_at, slow_tiers
from symloop.models.rules import Rules
from symloop.money import to_pico
from symloop.usage import Usage

DEAREST_HOST = "host:dearest"
"""The surcharge at which a call through a router is held."""

_registered: dict[str, tuple[Prices | None, dict[str, Any]]] = {}


@dataclass(frozen=True)
class Model:
    """A model on one platform, with its rules and, where they are known, its prices."""

    platform: str
    id: str
    rules: Rules
    prices: Prices | None

    @cached_property
    def name(self) -> str:
        """The name as `model=` takes it, such as "anthropic:claude-sonnet-5-6"."""
        return f"{self.platform}:{self.id}"

    def cost(self, usage: Usage) -> int | None:
        """Picodollars for one request, or None when a price is unknown."""
        if usage.reported_cost is not None:
            return to_pico(usage.reported_cost)
        if self.prices is None:
            return None
        if not usage.parts:
            return self.prices.cost(usage)
        total = usage.web_searches * self.prices.web_search
        for model_id, part in usage.parts:
            prices = self.prices if model_id in (None, self.id) else find_model(f"{self.platform}:{model_id}").prices
            if prices is None:
                return None
            total += prices.cost(replace(part, surcharges=usage.surcharges))
        return total


@lru_cache(maxsize=256)
def find_model(name: str, base_url: str | None = None, prices: Prices | None = None, *, mantle: bool = False) -> Model:
    """The model called `platform:id`, as sold at `base_url`. An unknown one gets cautious rules and no prices.

    `mantle` says that Bedrock is reached through its Mantle endpoint.
    """
    platform, model_id = _split(name)
    own_prices, own_rules = _registered.get(name, (None, {}))
    rules = rules_for(platform, model_id, seller_at(base_url))
    rules = on_bedrock_mantle(rules) if mantle else rules
    listed_prices, context_window = published(platform, model_id, rules, base_url)
    rules = replace(rules, **{"context_window": rules.context_window or context_window, **own_rules})
    prices = prices or own_prices or listed_prices
    prices = prices and prices.map(lambda rates: rates.with_writes(rules.ttls))
    if prices and (discounts := slow_tiers(platform, model_id, seller_at(base_url))):
        prices = replace(prices, surcharges={**discounts, **prices.surcharges})
    if prices and rules.dearest_host != 1:
        prices = replace(prices, surcharges={**prices.surcharges, DEAREST_HOST: Fraction(str(rules.dearest_host))})
    return Model(platform, model_id, rules, prices)


def register_model(name: str, *, prices: Prices | None = None, **rules: Any) -> None:
    """Give or correct a model's prices, or any field of its `Rules`, before an agent first uses it."""
    _split(name)
    known = [rule.name for rule in fields(Rules)]
    if unknown := rules.keys() - known:
        raise ConfigError(f"{', '.join(sorted(unknown))}: no such rule. The rules are {', '.join(known)}.")
    _registered[name] = (checked_prices(prices), rules)
    find_model.cache_clear()


def checked_prices(prices: object) -> Prices | None:
    """A user's `prices=` argument. Raises `ConfigError` if it is of another type."""
    if not isinstance(prices, Prices | None):
        raise ConfigError(f"prices={prices!r} is not a Prices. Use Prices.per_million(input=..., output=...).")
    return prices


def _split(name: str) -> tuple[str, str]:
    platform, _, model_id = name.partition(":")
    if not platform or not model_id:
        raise ConfigError(f'model={name!r} must be "provider:id", such as "anthropic:claude-sonnet-5-6".')
    return platform, model_id
