"""Responses and Chat Completions at OpenAI: cache fields, options, tiers and reasoning."""

from decimal import Decimal

import pytest

from symloop import CachePolicy, ConfigError, Preferences, ProviderError
from symloop.cache import Marker
from symloop.events import CacheNotice, CallStarted, HoldExceeded
from symloop.providers import OpenAI
from symloop.simulator import Call, Reply
from symloop.store import open_store
from tests.kit import looks_up, of_type
from tests.providers.kit import agent_over, agent_with, answering, ask

on_both = pytest.mark.parametrize("protocol", ["openai", "openai-chat"])


def response(*output, **fields):
    return {"status": "completed", "output": output, "usage": {"input_tokens": 1000, "output_tokens": 100}} | fields


def said(text):
    return {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


async def held_and_billed(sim, protocol, **settings):
    events = []
    result = await agent_over(sim, protocol, subscribers=[events.append], **settings).run("Hi")
    assert result.cost == sim.requests[-1].cost
    assert not of_type(events, HoldExceeded)
    return of_type(events, CallStarted)[0].held.usd, result.cost


@on_both
async def test_a_single_moving_marker_never_hits_where_the_ladder_does(sim, protocol):
    class Tail:
        def place(self, layout, held):
            return (Marker(layout.tail.index),)

    sim.script = looks_up(3)
    assert (await agent_over(sim, protocol, cache=Tail()).run("A")).usage.cache_read_tokens == 0
    assert (await agent_over(sim, protocol, cache="ladder").run("B")).usage.cache_read_tokens > 0


@on_both
async def test_off_sends_no_cache_fields_and_the_hold_covers_the_implicit_write(sim, protocol):
    sim.bytes_per_token = 1
    await held_and_billed(sim, protocol, cache="off", tools=[], max_output_tokens=30)
    assert b"cache" not in sim.requests[0].raw
    assert sim.requests[0].write_tokens > 0


@pytest.mark.parametrize("strategy", ["ladder", "automatic"])
async def test_a_12h_write_is_held_and_billed_at_its_own_price_and_lasts(sim, strategy):
    sim.bytes_per_token = 1
    settings = {"cache": f"{strategy}:12h", "tools": [], "max_output_tokens": 30}
    _, cost = await held_and_billed(sim, "openai", **settings)
    assert cost > sim.requests[0].write_tokens * Decimal("5e-6") > 0
    sim.clock.advance(6 * 3600)
    await held_and_billed(sim, "openai", **settings)
    assert sim.requests[1].read_tokens == sim.requests[0].write_tokens


@on_both
@pytest.mark.parametrize("model_id", ["gpt-5.5", "gpt-4o", "deepseek-v4-flash", "qwen3", "claude-sonnet-5-6"])
async def test_a_managed_cache_gets_the_same_bytes_whatever_the_policy(sim, protocol, model_id):
    for cache in (None, True, False, "off"):
        await agent_over(sim, protocol, model_id, cache=cache).run("Hi")
    (raw,) = {request.raw for request in sim.requests}
    assert b"cache" not in raw


@pytest.mark.parametrize(
    ("protocol", "model_id", "cache", "way_out"),
    [
        ("openai", "gpt-5.5", "ladder", "Leave it unset, or use .*off"),
        ("openai", "gpt-6.2-sol", CachePolicy(ttl="1h"), "Use 30m or 12h"),
        ("openai-chat", "gpt-6-sol", CachePolicy(ttl="12h"), "Use 30m"),
    ],
)
async def test_a_policy_that_cannot_be_honoured_is_refused_before_any_hold(sim, protocol, model_id, cache, way_out):
    events = []
    with pytest.raises(ConfigError, match=way_out):
        await agent_over(sim, protocol, model_id, subscribers=[events.append]).run("Hi", cache=cache)
    assert not sim.requests + of_type(events, CallStarted)


async def test_a_stored_preference_that_cannot_be_honoured_degrades_with_an_event(sim, sqlite):
    events = []
    await Preferences(open_store(sqlite)).set(CachePolicy("ladder", ttl="1h"))
    await agent_over(sim, "openai", "gpt-5.5", store=sqlite, subscribers=[events.append]).run("Hi")
    assert {notice.code for notice in of_type(events, CacheNotice)} == {"strategy_unsupported", "ttl_unsupported"}


@on_both
async def test_nothing_is_stored_unless_the_user_asks(sim, protocol):
    for options in ({}, {"store": True}):
        await agent_over(sim, protocol, options=options).run("Hi")
    assert [request.body["store"] for request in sim.requests] == [False, True]


@on_both
@pytest.mark.parametrize("options", [{}, {"prompt_cache_key": "mine"}])
async def test_conversations_share_a_prefix_and_tenants_do_not(sim, protocol, options):
    for number, tenant in enumerate(["acme", "acme", "globex", None, None]):
        await agent_over(sim, protocol, cache_namespace=tenant, options=options).run(f"Hi {number}")
    assert [request.read_tokens > 0 for request in sim.requests] == [False, True, False, False, True]
    assert b"acme" not in sim.requests[0].raw


@pytest.mark.parametrize("protocol", ["openai", "openai-chat", "openrouter"])
@pytest.mark.parametrize(
    "options",
    [
        {"n": 2},
        {"models": ["other"]},
        {"previous_response_id": "resp_1"},
        {"prediction": {"type": "content", "content": "x"}},
        {"modalities": ["audio"]},
        {"max_completion_tokens": 10**5},
        {"n_predict": -1},
        {"web_search_options": {}},
        {"prompt_cache_options": {"ttl": "12h"}},
        {"extra_body": {"n": 2}},
        {"service_tier": "scale"},
    ],
    ids=lambda options: next(iter(options)),
)
async def test_an_option_that_would_make_the_hold_untrue_is_refused(sim, protocol, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        await agent_over(sim, protocol, options=options).run("Hi")
    assert not sim.requests


@pytest.mark.parametrize(
    ("protocol", "options", "complaint"),
    [
        ("openai", {"reasoning": {"mode": "pro"}}, "price of reasoning.mode:pro"),
        ("openai", {"reasoning": "high"}, "must be a dict"),
        ("openai-chat", {"effort": "high"}, '"openai:gpt-6-sol"'),
    ],
)
async def test_reasoning_settings_that_cannot_work_say_so(sim, protocol, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        await agent_over(sim, protocol, "gpt-6-sol", options=options).run("Hi")


async def test_effort_is_put_in_each_protocols_words(sim, protocol):
    await agent_over(sim, protocol, options={"effort": "low"}, tools=[]).run("Hi")
    body = sim.requests[0].body
    assert (body.get("reasoning_effort") or (body.get("reasoning") or body["output_config"])["effort"]) == "low"


@on_both
@pytest.mark.parametrize(("kind", "is_off"), [("adaptive", False), ("disabled", True)])
async def test_claudes_thinking_option_does_not_stop_a_gpt(sim, protocol, kind, is_off):
    assert (
        await agent_over(sim, protocol, "gpt-5.5", options={"thinking": {"type": kind}}).run("Hi")
    ).outcome == "done"
    assert (b'effort":"none"' in sim.requests[0].raw) == is_off


@pytest.mark.parametrize(
    ("model_id", "settings", "effort"),
    [
        ("gpt-5.6-sol", {}, "none"),
        ("gpt-6-luna", {}, "none"),
        ("gpt-6-luna", {"tools": []}, None),
        ("gpt-5.5", {}, None),
    ],
)
async def test_chat_turns_reasoning_off_only_where_tools_would_be_refused(sim, model_id, settings, effort):
    await agent_over(sim, "openai-chat", model_id, **settings).run("Hi")
    assert sim.requests[0].body.get("reasoning_effort") == effort


async def test_a_dearer_tier_is_held_and_billed_at_its_price_and_a_cheaper_one_is_only_billed(sim):
    async def priced(tier):
        sim.clock.advance(10**6)
        return await held_and_billed(sim, "openai", model_id="gpt-6-astra", options={"service_tier": tier})

    held, cost = await priced("default")
    assert await priced("priority") == (pytest.approx(held * 2, rel=Decimal("1e-3")), cost * 2)
    assert await priced("flex") == (pytest.approx(held, rel=Decimal("1e-3")), cost / 2)
    assert (await priced("auto"))[0] > held * Decimal("1.99")


@pytest.mark.parametrize(("served_at", "usd"), [("priority", "0.006"), ("default", "0.003")])
async def test_the_settlement_follows_the_tier_that_served(served_at, usd):
    client, _ = answering(response(said("Hi"), service_tier=served_at))
    result = await agent_with(OpenAI("gpt-6.2-sol", client), options={"service_tier": "fast"}).run("Hi")
    assert result.cost == Decimal(usd)


@on_both
async def test_a_projects_own_tier_cannot_raise_the_price(sim, protocol):
    await agent_over(sim, protocol).run("Hi")
    assert sim.requests[0].body["service_tier"] == "default"


@on_both
@pytest.mark.parametrize(("model_id", "limit"), [("gpt-4-turbo", 4096), ("gpt-4", 4096), ("o3", 16_000)])
async def test_the_default_output_limit_fits_earlier_models(sim, protocol, model_id, limit):
    await agent_over(sim, protocol, model_id).run("Hi")
    assert sim.requests[0].body["max_output_tokens" if protocol == "openai" else "max_completion_tokens"] == limit


async def test_reasoning_is_replayed_until_the_instructions_change_and_the_phase_for_good(sim):
    sim.script = [Reply("Looking.", [Call("lookup", {"order": 1})], thinking="Hm."), "Done."]
    agent = agent_over(sim, "openai")
    result = await ask(agent, "Hi", streamed=True)
    sim.clock.advance(86_400)  # With a cold cache, new instructions start a new epoch.
    await agent.replace(instructions="New.").run("More", session=result.session)
    replayed, stale = (request.body["input"][2:5] for request in sim.requests[1:])
    assert [item["type"] for item in replayed if "id" in item] == ["reasoning", "message", "function_call"]
    assert [item["type"] for item in stale if "id" not in item] == ["message", "function_call", "function_call_output"]
    assert replayed[1]["phase"] == stale[0]["phase"] == "commentary"


async def test_reasoning_that_the_server_did_not_hand_over_is_not_sent_back():
    client, bodies = answering(*[response({"type": "reasoning", "id": "rs_1", "summary": []}, said("Hi"))] * 2)
    agent = agent_with(OpenAI("grok-4.3", client))
    await agent.run("More", session=(await agent.run("Hi")).session)
    assert [item.get("id") for item in bodies[1]["input"]] == [None] * 4


async def test_a_refusal_part_is_a_refusal():
    client, _ = answering(response({"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}))
    assert (await agent_with(OpenAI("gpt-6.2-sol", client)).run("Hi")).outcome == "refused"


@pytest.mark.parametrize("code", ["context_length_exceeded", "insufficient_quota", "invalid_prompt"])
@pytest.mark.parametrize("form", ["whole", "failed", "error"])
async def test_a_final_error_inside_http_200_is_not_retried(code, form):
    error = {"code": code, "message": "No."}
    failed = response(status="failed", error=error)
    forms = {"whole": failed, "failed": [{"type": "response.failed", "response": failed}], "error": [error]}
    error["type"] = "error"
    client, bodies = answering(forms[form])
    with pytest.raises(ProviderError) as raised:
        await ask(agent_with(OpenAI("gpt-6.2-sol", client)), "Hi", streamed=form != "whole")
    assert (raised.value.kind, len(bodies)) == (code, 1)


async def test_a_strategy_that_marks_nothing_pays_for_no_implicit_write(sim, protocol):
    class Nothing:
        def place(self, layout, held):
            return ()

    await agent_over(sim, protocol, cache=Nothing()).run("Hi")
    assert sim.requests[0].write_tokens == 0


async def test_a_sub_agent_stays_in_its_parents_namespace(sim):
    sim.script = lambda request: (
        Call("helper", {"task": "Look"}) if "helper" in request.tools and not request.step else "Ok."
    )
    helper = agent_over(sim, "openai", name="helper").as_tool()
    for tenant in ("a", "b", "a"):
        await agent_over(sim, "openai", tools=[helper], cache_namespace=tenant).run("Go")
    assert [request.read_tokens > 0 for request in sim.requests if request.prompt == "Look"] == [False, False, True]
