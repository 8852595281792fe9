"""Published prices, from the offline data of genai-prices, with its gaps filled."""

from __future__ import annotations

from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any

from symloop.models.prices import Prices, Rates, pico_per_token
from symloop.models.rules import Rules
from symloop.money import to_pico

_SELLERS = {"openai-chat": "openai", "bedrock": "aws", "vertex": "google"}
_SURCHARGES = {"anthropic": {"speed:fast": Fraction(2), "inference_geo:us": Fraction(11, 10)}}
# Writes that the data can lack, as multiples of the input rate.
_WRITE_FACTORS = {"5m": Fraction(5, 4), "1h": Fraction(2), "30m": Fraction(5, 4), "12h": Fraction(5, 2)}


def published(platform: str, model_id: str, rules: Rules) -> tuple[Prices | None, int | None]:
    """The model's prices and context window, where they are known."""
    from genai_prices.data_snapshot import get_snapshot  # Slow to import.

    try:
        _, info = get_snapshot().find_provider_model(model_id, None, _SELLERS.get(platform, platform), None)
    except LookupError:
        return None, None
    listed: Any = info.get_prices(datetime.now(UTC))
    if listed.input_mtok is None or listed.output_mtok is None:
        return None, info.context_window
    steps = sorted({tier.start for tier in getattr(listed.input_mtok, "tiers", ())})
    prices = Prices(
        _rates(listed, 0, rules),
        tuple((above, _rates(listed, above + 1, rules)) for above in steps),
        to_pico(listed.web_searches_kcount or Decimal(0)) // 1000,
        _SURCHARGES.get(platform, {}),
    )
    return prices, info.context_window


def _rates(listed: Any, prompt_tokens: int, rules: Rules) -> Rates:
    def rate(price: Any, otherwise: int = 0) -> int:
        if price is None:
            return otherwise
        if not isinstance(price, Decimal):
            price = [price.base, *(tier.price for tier in price.tiers if prompt_tokens > tier.start)][-1]
        return pico_per_token(price)

    plain = rate(listed.input_mtok)
    writes = {"5m": listed.cache_write_mtok, "30m": listed.cache_write_mtok, "1h": listed.cache_write_1h_mtok}
    write = {ttl: rate(writes.get(ttl), int(plain * _WRITE_FACTORS[ttl])) for ttl in rules.ttls}
    return Rates(plain, rate(listed.output_mtok), rate(listed.cache_read_mtok, plain), write)
