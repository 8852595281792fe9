"""Falling back along a list of models, across protocols."""

import itertools

import pytest

from symloop import CachePolicy, ProviderError
from symloop.events import CacheNotice, CallStarted, EpochStarted
from symloop.providers import OpenAIChat
from symloop.simulator import Call, Fault, Reply
from tests.kit import LONG_INSTRUCTIONS, of_type
from tests.providers.kit import agent_with, answering, completion, provider_on

PLACES = [
    ("anthropic", None),
    ("bedrock", None),
    ("openai", None),
    ("openai-chat", None),
    ("openrouter", None),
    ("openai-chat", "deepseek-v4-flash"),
    ("openai-chat", "gemini-3-pro"),
]
THINKS_AND_CALLS = Reply("Looking.", [Call("lookup", {"order": 1}), Call("lookup", {"order": 2})], thinking="Private.")


def falling_back(sim, *places, **settings):
    models = [provider_on(sim, *place) for place in places]
    return agent_with(models, clock=sim.clock, max_attempts=1, **settings)


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.permutations(PLACES, 2)), ids=lambda place: place[1] or place[0]
)
async def test_a_tool_loop_goes_on_elsewhere_and_its_thinking_is_dropped_for_good(sim, first, second):
    sim.script = [THINKS_AND_CALLS, Fault.status(503), "Done.", "Back."]
    events = []
    agent = falling_back(sim, first, second, subscribers=[events.append])
    result = await agent.run("Hi")
    again = await agent.run("More", session=result.session)

    assert (result.output, again.output) == ("Done.", "Back.")
    assert [request.protocol for request in sim.requests] == [first[0], first[0], second[0], first[0]]
    assert [text[:7] for text in sim.requests[2].results] == ["Order 1", "Order 2"]
    for request in sim.requests[2:]:
        assert b"Looking." in request.raw
        assert b"Private." not in request.raw
        assert b"encrypted_content" not in request.raw
    assert [event.reason for event in of_type(events, EpochStarted)] == ["model", "model"]


async def test_each_attempt_has_its_own_hold_at_its_own_price(sim):
    sim.script = [Fault.gateway(), "Done."]
    events = []
    agent = falling_back(sim, ("anthropic", "claude-opus-5-6"), ("openai", "gpt-6-luna"), subscribers=[events.append])
    result = await agent.run("Hi")
    dear, cheap = of_type(events, CallStarted)
    assert dear.held.usd == result.uncertain_cost > 30 * cheap.held.usd
    assert cheap.held.usd > result.cost == sim.requests[1].cost


async def test_the_policy_and_the_options_are_applied_anew_for_each_model(sim):
    sim.script = [Fault.status(529), Fault.status(500), "Done."]
    events = []
    options = {"effort": "low", "anthropic": {"speed": "standard"}, "openai": {"text": {"verbosity": "low"}}}
    places = ("anthropic", None), ("openai", None), ("openai-chat", "qwen3")
    policy = CachePolicy("ladder", ttl="1h")
    await falling_back(sim, *places, cache=policy, options=options, subscribers=[events.append]).run("Hi")
    assert [{ttl for _, ttl in request.markers} for request in sim.requests] == [{"1h"}, {"30m"}, set()]
    assert [request.body.keys() & {"speed", "text"} for request in sim.requests] == [{"speed"}, {"text"}, set()]
    assert {notice.code for notice in of_type(events, CacheNotice)} >= {"ttl_unsupported", "strategy_unsupported"}


async def test_the_callers_own_markers_do_not_stop_a_fallback_that_has_none(sim):
    sim.script = [Fault.status(529), "Done."]
    marked = [{"type": "text", "text": LONG_INSTRUCTIONS, "cache_control": {"type": "ephemeral"}}]
    result = await falling_back(sim, ("anthropic", None), ("openai", "gpt-5.5"), instructions=marked).run("Hi")
    assert result.output == "Done."


async def test_a_failed_fallback_drops_no_thinking(sim):
    sim.script = [THINKS_AND_CALLS, Fault.status(503), Fault.status(503), "Done."]
    agent = falling_back(sim, ("anthropic", None), ("openai", None))
    with pytest.raises(ProviderError) as raised:
        await agent.run("Hi")
    await agent.resume(raised.value.session)
    assert b"Private." in sim.requests[3].raw


@pytest.mark.parametrize("protocol", ["anthropic", "openai", "openai-chat", "openrouter"])
async def test_another_servers_odd_ids_and_blank_text_are_made_acceptable(sim, protocol):
    odd_ids = ["functions.lookup:0", "x" * 90]
    calls = [{"id": call_id, "function": {"name": "lookup", "arguments": '{"order":1}'}} for call_id in odd_ids]
    client, _ = answering(completion(content="\n\n", tool_calls=calls), {"error": {"code": 502, "message": "Down."}})
    await agent_with([OpenAIChat("kimi-k3", client), provider_on(sim, protocol)], max_attempts=1).run("Hi")
    (request,) = sim.requests
    assert len(request.results) == 2
    assert not any(text.encode() in request.raw for text in (*odd_ids, r'"\n\n"'))


async def test_a_model_with_no_key_is_passed_over(sim):
    assert (await agent_with(["anthropic:claude-sonnet-5-6", provider_on(sim, "openai")]).run("Hi")).outcome == "done"


async def test_the_same_model_on_another_account_gets_none_of_the_firsts_reasoning(sim):
    sim.script = [THINKS_AND_CALLS, Fault.status(503), "Done."]
    twins = [provider_on(sim, "openai"), provider_on(sim, "openai")]
    await agent_with(twins, clock=sim.clock, max_attempts=1).run("Go")
    assert [b'encrypted_content":' in request.raw for request in sim.requests] == [False, True, False]
