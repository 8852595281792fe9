from decimal import Decimal

import pytest

from symloop import Budget, ConfigError, ProviderError
from symloop.clock import VirtualClock
from symloop.events import CallStarted, HoldExceeded
from symloop.providers import OpenRouter
from symloop.simulator import Call, Reply, Simulator
from tests.kit import assert_each_reads_the_last, looks_up, of_type
from tests.providers.kit import agent_over, agent_with, answering, ask, completion

CLAUDE = "anthropic/claude-sonnet-5.6"


@pytest.mark.parametrize(("ttl", "reads_later"), [("5m", False), ("1h", True)])
async def test_the_system_marker_and_the_top_level_one_take_either_ttl(sim, ttl, reads_later):
    sim.script = looks_up(1)
    agent = agent_over(sim, "openrouter", cache=f"automatic:{ttl}")
    result = await agent.run("Hi")
    body = sim.requests[1].body
    assert body["messages"][0]["content"][0]["cache_control"].get("ttl", "5m") == body["cache_control"]["ttl"] == ttl
    assert isinstance(body["messages"][-1]["content"], str)
    sim.clock.advance(1800)
    await agent.run("Again", session=result.session)
    assert (sim.requests[2].read_tokens > 0) == reads_later


@pytest.mark.parametrize("model_id", [CLAUDE, "openai/gpt-6.2-sol"])
async def test_a_conversation_stays_with_the_host_that_has_its_cache(model_id):
    sim = Simulator(looks_up(3), VirtualClock(), openrouter_hosts=3)
    agent = agent_over(sim, "openrouter", model_id, store="memory")
    await agent.run("Hi", session="private-name")
    assert_each_reads_the_last(sim.requests)
    await agent.run("Hi", session="other")
    assert len({request.body["session_id"] for request in sim.requests}) == 2
    assert b"private-name" not in sim.requests[0].raw


@pytest.mark.parametrize("calls", [1, 9, 10, 25])
async def test_a_tool_loop_costs_what_it_costs_at_anthropic(calls):
    def script(request):
        orders = range(request.step * calls, (request.step + 1) * calls)
        return Reply(calls=[Call("lookup", {"order": order}) for order in orders]) if request.step < 5 else "Done."

    direct, routed = Simulator(script, VirtualClock()), Simulator(script, VirtualClock())
    await agent_over(direct, "anthropic").run("Hi")
    await agent_over(routed, "openrouter").run("Hi")
    assert routed.bill == pytest.approx(direct.bill, rel=Decimal("0.01"))
    results = [message for message in routed.requests[-1].body["messages"] if message["role"] == "tool"]
    assert ("cache_control" in repr(results)) == (calls >= 10)


@pytest.mark.parametrize(
    ("options", "reasoning"),
    [
        ({"thinking": {"type": "adaptive"}, "effort": "low"}, {"enabled": True, "effort": "low"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}, "effort": "low"}, {"max_tokens": 2000}),
        ({"thinking": {"type": "disabled"}}, {"enabled": False}),
    ],
)
async def test_claudes_thinking_option_is_put_in_openrouters_words(sim, options, reasoning):
    await agent_over(sim, "openrouter", options=options).run("Hi")
    assert (sim.requests[0].body["reasoning"], sim.requests[0].body.get("thinking")) == (reasoning, None)


async def test_a_raw_top_level_marker_is_respected(sim):
    await agent_over(sim, "openrouter", options={"cache_control": {"type": "ephemeral", "ttl": "1h"}}).run("Hi")
    assert sim.requests[0].automatic == "1h"


@pytest.mark.parametrize("streamed", [False, True])
async def test_signed_reasoning_goes_back_whole(sim, streamed):
    sim.script = [Reply(calls=[Call("lookup", {"order": 7})], thinking="A thought in several pieces."), "Done."]
    assert (await ask(agent_over(sim, "openrouter"), "Hi", streamed=streamed)).output == "Done."
    (detail,) = sim.requests[1].body["messages"][2]["reasoning_details"]
    assert detail["text"] == "A thought in several pieces."
    assert detail["signature"]


async def test_the_hold_covers_the_dearest_host_allowed_and_the_reported_cost_settles():
    events, reply = [], completion(content="Hi")
    reply["usage"] = {"prompt_tokens": 10, "completion_tokens": 16_000, "cost": 0.200025}
    client, bodies = answering(reply)
    result = await agent_with(OpenRouter(CLAUDE, client), subscribers=[events.append]).run("Hi")
    assert bodies[0]["provider"]["max_price"] == {"prompt": 2.5, "completion": 12.5, "request": 0}
    assert of_type(events, CallStarted)[0].held.usd >= result.cost == Decimal("0.200025")
    assert not of_type(events, HoldExceeded)


async def test_the_users_routing_is_kept_with_a_lower_price_limit(sim):
    await agent_over(sim, "openrouter", options={"provider": {"zdr": True, "max_price": {"prompt": 2}}}).run("Hi")
    limits = {"prompt": 2, "completion": 12.5, "request": 0}
    assert sim.requests[0].body["provider"] == {"zdr": True, "max_price": limits}


@pytest.mark.parametrize(
    ("model_id", "options", "complaint"),
    [
        (f"{CLAUDE}:online", {}, "plain model id"),
        (CLAUDE, {"plugins": [{"id": "web"}]}, "cannot set plugins"),
        (CLAUDE, {"provider": {"max_price": {"prompt": 9}}}, "dearest_host"),
        ("openrouter/auto", {}, "price"),
    ],
)
async def test_what_the_hold_could_not_cover_is_refused(sim, model_id, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        await agent_over(sim, "openrouter", model_id, options=options).run("Hi", budget=Budget(usd=9))
    assert not sim.requests


@pytest.mark.parametrize("code", [400, 402])
async def test_a_final_error_inside_a_choice_is_not_retried(code):
    client, bodies = answering({"choices": [{"finish_reason": "error", "error": {"code": code, "message": "No."}}]})
    with pytest.raises(ProviderError) as raised:
        await agent_with(OpenRouter(CLAUDE, client)).run("Hi")
    assert (raised.value.kind, len(bodies)) == (str(code), 1)
