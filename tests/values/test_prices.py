import decimal
from decimal import Decimal

import pytest

from symloop import ConfigError, Prices, Usage, register_model
from symloop.models import find_model
from symloop.money import parse_usd, to_pico, to_usd

MILLION = 10**6


def usd(model, usage):
    return to_usd(find_model(model).cost(usage))


@pytest.mark.parametrize("written", [0.5, "0.50", "$0.5", " .5 ", "0.5 USD", Decimal("0.5")])
def test_amounts_as_people_write_them_are_exact(written):
    assert to_pico(parse_usd(written)) == 5 * 10**11


@pytest.mark.parametrize("written", [-1, "-1", float("nan"), float("inf"), "1,000", "0,50", "€5", "", True, None, "5k"])
def test_an_amount_that_is_negative_or_ambiguous_is_refused(written):
    with pytest.raises(ConfigError, match="not a clear amount"):
        parse_usd(written)


def test_the_applications_decimal_context_does_not_round_money():
    with decimal.localcontext(prec=2):
        assert to_usd(to_pico(parse_usd("1,234.567891"))) == Decimal("1234.567891")


@pytest.mark.parametrize(
    ("model", "usage", "expected"),
    [
        ("anthropic:claude-sonnet-5-6", Usage(MILLION, 0, MILLION), "0.10"),
        ("anthropic:claude-sonnet-5-6", Usage(MILLION, 0, 0, MILLION), "2.50"),
        ("anthropic:claude-sonnet-5-6", Usage(MILLION, 0, 0, MILLION, {"1h": MILLION // 2}), "3.25"),
        ("anthropic:claude-opus-5-6", Usage(MILLION, MILLION, surcharges=("speed:fast", "inference_geo:us")), "52.80"),
        ("anthropic:claude-haiku-5-5", Usage(100_000, MILLION), "0.51"),
        ("anthropic:claude-haiku-5-5", Usage(200_000, MILLION, 200_000), "2.51"),
        ("anthropic:claude-sonnet-5-6", Usage(web_searches=3), "0.03"),
        ("openai:gpt-6.2-sol", Usage(100_000, 0, 0, 100_000, {"12h": 100_000}), "0.50"),
    ],
)
def test_each_kind_of_token_has_its_own_rate(model, usage, expected):
    assert usd(model, usage) == Decimal(expected)


def test_an_advisor_is_billed_at_its_own_models_price():
    parts = ((None, Usage(MILLION)), ("claude-opus-4-8", Usage(MILLION)))
    assert usd("anthropic:claude-sonnet-5-6", Usage(2 * MILLION, parts=parts)) == 7


def test_an_unknown_model_has_no_price_until_it_is_given_one():
    name = "anthropic:claude-opus-5-77"
    assert usd(name, Usage(MILLION)) is None
    assert find_model(name).rules.min_tokens is None
    register_model(name, prices=Prices.per_million(input="$3", output=15), min_tokens=256)
    assert usd(name, Usage(MILLION)) == 3
    assert find_model(name).rules.min_tokens == 256


def test_a_misspelt_rule_lists_the_real_ones():
    with pytest.raises(ConfigError, match="min_tokens"):
        register_model("anthropic:x", minimum=5)
