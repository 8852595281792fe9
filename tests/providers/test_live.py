"""The cache's mechanics at the real providers, for at most $0.25 a model.

Run with SYMLOOP_TEST_LIVE=1 and a provider's key. The same check always runs against the simulator on loopback.
"""

import os
from itertools import pairwise
from uuid import uuid4

import pytest

from symloop import Agent, Budget
from symloop.events import CallFinished, HoldExceeded
from symloop.simulator import Call
from tests.kit import LONG_INSTRUCTIONS, lookup, of_type

KEYS = {
    "anthropic:claude-haiku-5-5": "ANTHROPIC_API_KEY",
    "openai:gpt-6-luna": "OPENAI_API_KEY",
    "openrouter:anthropic/claude-haiku-5.5": "OPENROUTER_API_KEY",
}


async def check_cache_mechanics(model):
    events = []
    agent = Agent(
        model=model,
        instructions=f"Test {uuid4()}. Always use the lookup tool. {LONG_INSTRUCTIONS * 2}",  # Cold on every run.
        tools=[lookup],
        cache="ladder",
        budget=Budget(usd="0.25"),
        max_output_tokens=2000,
        max_steps=4,
        subscribers=[events.append],
    )
    first = await agent.run("Where is order 7?")
    second = await agent.run("And order 8?", session=first.session)
    calls = [event.usage for event in of_type(events, CallFinished)]
    other = await agent.run("Where is order 9?")

    assert {result.outcome for result in (first, second, other)} == {"done"}
    assert len(calls) > 2, "the model never called the tool"
    assert calls[0].cache_read_tokens == 0 < calls[0].cache_write_tokens
    for earlier, later in pairwise(calls):
        assert later.cache_read_tokens >= earlier.cache_read_tokens + earlier.cache_write_tokens
    if not model.startswith("openrouter"):  # There, another conversation may go to another host.
        assert of_type(events, CallFinished)[len(calls)].usage.cache_read_tokens > 0
    assert not of_type(events, HoldExceeded)


@pytest.mark.live
@pytest.mark.parametrize("model", KEYS)
async def test_the_real_cache_reads_what_the_last_request_wrote(model):
    if os.environ.get("SYMLOOP_TEST_LIVE") != "1" or not os.environ.get(KEYS[model]):
        pytest.skip(f"set SYMLOOP_TEST_LIVE=1 and {KEYS[model]} to run")
    await check_cache_mechanics(model)


@pytest.mark.parametrize("model", KEYS)
async def test_the_live_check_passes_on_the_simulator(served, model):
    served.script = lambda request: "Shipped." if request.results else Call("lookup", {"order": 7})
    await check_cache_mechanics(model)
