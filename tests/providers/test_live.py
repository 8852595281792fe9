"""The cache's rules at the real providers, for at most $0.25 a model. Run with SYMLOOP_TEST_LIVE=1 and a key."""

import os

import pytest

from symloop import Budget
from symloop.probe import probe

KEYS = {
    "anthropic:claude-haiku-5-5": "ANTHROPIC_API_KEY",
    "openai:gpt-6-luna": "OPENAI_API_KEY",
    "openrouter:anthropic/claude-haiku-5.5": "OPENROUTER_API_KEY",
}


async def check_every_rule_holds(model):
    report = await probe(model, budget=Budget(usd="0.25"))
    assert (report.stopped_because, report.correction) == (None, None)


@pytest.mark.live
@pytest.mark.parametrize("model", KEYS)
async def test_the_real_cache_follows_our_rules(model):
    if os.environ.get("SYMLOOP_TEST_LIVE") != "1" or not os.environ.get(KEYS[model]):
        pytest.skip(f"set SYMLOOP_TEST_LIVE=1 and {KEYS[model]} to run")
    await check_every_rule_holds(model)


@pytest.mark.parametrize("model", KEYS)
async def test_the_live_check_passes_on_the_simulator(served, model):
    await check_every_rule_holds(model)
