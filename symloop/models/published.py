"""Published prices, from the offline data of genai-prices, with its gaps filled."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

from symloop.models.prices import Prices, Rates, pico_per_token
from symloop.models.rules import Rules
from symloop.money import to_pico

_SELLERS = {"openai-chat": "openai", "bedrock": "aws", "vertex": "google"}
_SURCHARGES = {"anthropic": {"speed:fast": Fraction(2), "inference_geo:us": Fraction(11, 10)}}
# Endpoints that keep data in one region. Bedrock says so in the model's id, which the data prices.
_REGIONAL = r"https://([\w-]+\.api\.openai\.com|[\w-]+-aiplatform\.googleapis\.com|aiplatform\.\w+\.rep\.)"
_REGIONAL_FACTOR = Fraction(11, 10)
# These models also charge for searches, pictures or sound, so token prices would not bound their bill.
_CHARGES_FOR_MORE = r"-search|deep-research|sonar|compound|-image|-audio"


def seller_at(base_url: str | None) -> str:
    """Whose price list applies at this address; empty where nobody's is known."""
    from genai_prices.data_snapshot import get_snapshot  # Slow to import.

    address = re.sub(r"//[\w-]+\.api\.openai\.", "//api.openai.", base_url or "")
    return next((seller.id for seller in get_snapshot().providers if re.match(seller.api_pattern, address)), "")


def published(platform: str, model_id: str, rules: Rules, base_url: str | None) -> tuple[Prices | None, int | None]:
    """The model's prices and context window, where they are known."""
    if platform == "openrouter" and model_id.endswith(":free"):
        return Prices(Rates(0, 0, 0)), getattr(_listing(platform, model_id, ""), "context_window", None)
    info = _listing(platform, model_id, seller_at(base_url))
    is_regional = bool(re.match(_REGIONAL, base_url or ""))
    if info is None and platform == "bedrock" and model_id.startswith("anthropic."):
        # Mantle's ids have no version, and not all are listed. Its endpoints are regional.
        info, is_regional = _listing("anthropic", model_id.removeprefix("anthropic."), ""), True
    if info is None:
        return None, None
    now = datetime.now(UTC)
    # A model's prices are read once, so where they change with the hour we take the dearest.
    moments = [now + timedelta(minutes=minutes) for minutes in range(0, 24 * 60, 30)]
    moment = max(moments, key=lambda moment: _rate(info.get_prices(moment).output_mtok))
    listed = info.get_prices(moment)
    if listed.input_mtok is None or listed.output_mtok is None or re.search(_CHARGES_FOR_MORE, model_id):
        return None, info.context_window
    steps = sorted({tier.start for tier in getattr(listed.input_mtok, "tiers", ())})
    prices = Prices(
        _rates(listed, 0, rules),
        tuple((above, _rates(listed, above + 1, rules)) for above in steps),
        to_pico(listed.web_searches_kcount or Decimal(0)) // 1000,
        _SURCHARGES.get(platform, {}) | _variants(info, moment),
    )
    if is_regional:
        prices = prices.map(lambda rates: rates.times(_REGIONAL_FACTOR))
    return prices, info.context_window


def slow_tiers(platform: str, model_id: str, seller: str) -> dict[str, Fraction]:
    """The discounts for waiting that the model's maker gives, whatever its standard prices are."""
    is_claude = platform == "anthropic" and "claude" in model_id and seller in ("", "anthropic")
    is_gpt = platform.startswith("openai") and re.match(r"(gpt-|o)\d", model_id) and seller in ("", "openai")
    tiers = {"processing:batch": Fraction(1, 2)} if is_claude or is_gpt else {}
    if is_gpt and platform == "openai" and model_id.startswith("gpt-6.2-sol"):
        tiers |= {"completion_window:2h": Fraction(7, 10), "completion_window:8h": Fraction(6, 10)}
    return tiers


def _listing(platform: str, model_id: str, seller: str) -> Any:
    from genai_prices.data_snapshot import get_snapshot

    if not seller and model_id.startswith("gpt-oss"):
        return None  # Open weights cost what their host asks.
    model_id = model_id.replace("claude-mythos-", "claude-fable-")  # One model at one price, and only Fable is listed.
    places = [(seller or _SELLERS.get(platform, platform), model_id)]
    if platform == "openrouter":
        # These suffixes only choose among hosts. A model too new for OpenRouter's list costs what its maker asks.
        routed = re.sub(r":(nitro|floor|exacto)$", "", model_id)
        maker, _, own_id = routed.partition("/")
        own_id = own_id.replace(".", "-") if maker == "anthropic" else own_id
        places = [(platform, routed), *([(maker, own_id)] if maker in ("openai", "anthropic") else [])]
    for seller_id, name in places:
        try:
            return get_snapshot().find_provider_model(name, None, seller_id, None)[1]
        except LookupError:
            continue
    return None


def _variants(info: Any, moment: datetime) -> dict[str, Fraction]:
    """What each service tier or speed multiplies the rates by."""
    standard = _rate(info.get_prices(moment).output_mtok)
    return {
        f"{name}:{value}": Fraction(_rate(info.get_prices(moment, variant.when).output_mtok), standard)
        for variant in info.price_variants or ()
        for name, value in variant.when.items()
        if name in ("service_tier", "speed", "processing") and standard
    }


def _rates(listed: Any, prompt_tokens: int, rules: Rules) -> Rates:
    def rate(price: Any, otherwise: int = 0) -> int:
        return otherwise if price is None else _rate(price, prompt_tokens)

    plain = rate(listed.input_mtok)
    writes = {"5m": listed.cache_write_mtok, "30m": listed.cache_write_mtok, "1h": listed.cache_write_1h_mtok}
    # A provider that manages its own cache can still charge for writing to it.
    ttls = rules.ttls or [ttl for ttl in ("5m", "1h") if rate(writes[ttl]) > plain]
    write = {ttl: rate(writes[ttl]) for ttl in ttls if writes.get(ttl) is not None}
    return Rates(plain, rate(listed.output_mtok), rate(listed.cache_read_mtok, plain), write)


def _rate(price: Any, prompt_tokens: int = 0) -> int:
    if hasattr(price, "tiers"):
        price = [price.base, *(tier.price for tier in price.tiers if prompt_tokens > tier.start)][-1]
    return pico_per_token(price or Decimal(0))
