"""Rules and prices, by model, platform and address."""

import pytest

from symloop import Prices, Usage
from symloop.budget.bound import worst_tariff
from symloop.models import find_model
from symloop.providers import OpenAIChat


@pytest.mark.parametrize(
    ("model_id", "base_url", "usd_per_million"),
    [
        ("gpt-6.2-sol", "https://api.openai.com/v1", 2),
        ("gpt-6.2-sol", "https://eu.api.openai.com/v1", 2.2),
        ("gpt-6.2-sol", "http://localhost:4000/v1", 2),
        ("deepseek-v4-flash", "https://api.deepseek.com", 0.3),  # The dearest hours' price.
        ("deepseek-v4-flash", "http://localhost:8000/v1", None),
        ("gpt-oss-120b", "http://localhost:8000/v1", None),
        ("gpt-5-search-api", "https://api.openai.com/v1", None),
    ],
)
def test_the_price_is_that_of_whoever_is_at_the_address(model_id, base_url, usd_per_million):
    prices = OpenAIChat(model_id, base_url=base_url).model.prices
    assert (prices and prices.base.input / 10**6) == usd_per_million


@pytest.mark.parametrize("model_id", ["openai/gpt-6.2-sol", "anthropic/claude-sonnet-5.6:nitro"])
def test_openrouter_prices_new_models_and_routing_suffixes(model_id):
    assert find_model(f"openrouter:{model_id}").prices.base.input == 2 * 10**6


def test_a_write_price_applies_to_a_cache_that_takes_no_markers():
    model = find_model("openai-chat:claude-sonnet-5-6", "https://api.anthropic.com/v1/")
    assert not model.rules.slots
    assert model.cost(Usage(1000, 0, 0, 1000)) == worst_tariff(model, 1000, (), ()).of(1000, 0).pico == 1000 * 2_500_000


@pytest.mark.parametrize(
    ("name", "ttls"),
    [
        ("openai:gpt-5.5", ()),
        ("openai:gpt-5.6-luna", ("30m", "12h")),
        ("openai-chat:gpt-6.3-astra", ("30m",)),
        ("openrouter:openai/gpt-6.2-sol", ("30m", "12h")),
        ("openrouter:anthropic/claude-sonnet-5.6", ("5m", "1h")),
        ("anthropic:gpt-6.2-sol", ("5m", "1h")),
    ],
)
def test_a_model_offers_only_the_markers_that_its_protocol_can_carry(name, ttls):
    assert find_model(name).rules.ttls == ttls


@pytest.mark.parametrize(
    ("name", "usd_per_million"),
    [
        ("anthropic:claude-mythos-5", 10),
        ("vertex:claude-mythos-5-1", 10),
        ("openrouter:anthropic/claude-fable-5.2", 8),
        ("openrouter:minimax/minimax-m2:free", 0),
    ],
)
def test_a_model_that_the_price_list_has_under_another_name_is_priced(name, usd_per_million):
    assert find_model(name).prices.base.input == usd_per_million * 10**6


@pytest.mark.parametrize(
    ("name", "given", "usd_per_million"),
    [
        ("anthropic:claude-opus-9", None, {"5m": 5, "1h": 8}),
        ("anthropic:claude-opus-9", {"1h": 7}, {"5m": 5, "1h": 7}),
        ("openai:gpt-9", None, {"30m": 5, "12h": 10}),
        ("openai-chat:qwen3", None, {}),
    ],
)
def test_a_write_that_the_user_did_not_price_has_the_usual_premium(name, given, usd_per_million):
    writes = find_model(name, None, Prices.per_million(input=4, output=20, cache_write=given)).prices.base.write
    assert [(ttl, rate / 10**6) for ttl, rate in writes.items()] == list(usd_per_million.items())
