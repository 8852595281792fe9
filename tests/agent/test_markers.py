import asyncio
import copy
import hashlib

import pytest

from symloop import Budget, CachePolicy, ConfigError, PlacementError, Preferences, events, tool
from symloop.cache import Marker
from symloop.providers import Wrapper
from symloop.session import encode
from symloop.simulator import Call, Fault, Reply, Simulator
from symloop.store import MemoryStore
from symloop.testing import assert_stable_prefix
from tests.kit import LONG_INSTRUCTIONS, agent_on, assert_each_reads_the_last, looks_up, lookup, of_type

EPHEMERAL = {"type": "ephemeral"}


def marked(text, **control):
    return {"type": "text", "text": text, "cache_control": EPHEMERAL | control}


def count_markers(request):
    return request.raw.count(b'"cache_control"')


@pytest.mark.parametrize("cache", [None, "ladder", "ladder:1h", "automatic"])
async def test_each_request_reads_all_that_the_last_one_wrote(sim, cache):
    sim.script = looks_up(8)
    agent = agent_on(sim, cache=cache)
    first = await agent.run("Go")
    second = await agent.run("Again", session=first.session)
    assert_each_reads_the_last(sim.requests)
    assert first.cost + second.cost == sim.bill
    assert first.misses == second.misses == ()


@pytest.mark.parametrize("own", range(5))
async def test_the_callers_markers_come_first_and_the_strategy_gets_the_rest(sim, own):
    layers = [marked(f"{index} {LONG_INSTRUCTIONS}") for index in range(max(0, own - 2))]
    tools = [tool(lookup, cache_control=EPHEMERAL) if own >= 2 else lookup]
    options = {"cache_control": EPHEMERAL} if own >= 1 else {}
    given = copy.deepcopy(layers)
    sim.script = [Reply(calls=[Call("lookup", {"order": order}) for order in range(3)])] * 5
    result = await agent_on(sim, instructions=[*layers, LONG_INSTRUCTIONS], tools=tools, options=options).run("Go")
    assert result.outcome == "done"
    assert all(own <= count_markers(request) <= 4 for request in sim.requests)
    assert layers == given


async def test_markers_never_enter_the_history(sim):
    sim.script = [Fault.status(529), Call("lookup", {"order": 1}), "Done."]
    result = await agent_on(sim).run([marked("A long document."), "Sum it up."])
    assert sim.requests[0].raw == sim.requests[1].raw
    assert "cache_control" in sim.requests[2].body["messages"][0]["content"][0]
    assert not any(b"cache_control" in encode(record) for record in result.session.log)


async def test_blank_text_is_never_sent_and_thinking_is_never_marked(sim):
    sim.script = [Reply("Hm.", stop="pause_turn", thinking="So.", blocks=[{"type": "text", "text": ""}]), "Done."]
    agent = agent_on(sim, instructions=[LONG_INSTRUCTIONS, ""], options={"thinking": {"type": "adaptive"}})
    assert (await agent.run(["Go", ""])).output == "Done."
    assert b'"text":""' not in sim.requests[1].raw


async def test_a_wrong_ttl_order_is_caught_before_anything_is_reserved(sim):
    seen = []
    tools = [tool(lookup, cache_control=EPHEMERAL)]
    agent = agent_on(sim, tools=tools, instructions=[marked("Rules.", ttl="1h")], subscribers=[seen.append])
    with pytest.raises(PlacementError, match="1h"):
        await agent.run("Go")
    assert not sim.requests
    assert not of_type(seen, events.CallStarted)


async def test_an_illegal_placement_names_the_strategy_and_the_rule(sim):
    class Greedy:
        def place(self, layout, held):
            return (Marker(999),)

    with pytest.raises(PlacementError, match=r"Greedy.*999"):
        await agent_on(sim, cache=Greedy()).run("Go")
    assert not sim.requests


async def test_the_newest_marker_is_on_the_last_tool_result_itself(sim):
    sim.script = [Reply(calls=[Call("lookup", {"order": order}) for order in range(3)]), "Done."]
    await agent_on(sim).run("Go")
    assert ["cache_control" in block for block in sim.requests[1].body["messages"][-1]["content"]] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("cache", [None, "ladder"])
async def test_the_read_survives_a_turn_longer_than_the_lookback(sim, cache):
    agent = agent_on(sim, cache=cache)
    first = await agent.run("Go")
    await agent.run([f"Part {number}" for number in range(25)], session=first.session)
    assert_each_reads_the_last(sim.requests)


@pytest.mark.parametrize(
    ("model_id", "code"), [("claude-sonnet-5-6", "under_minimum"), ("claude-new", "unknown_model")]
)
async def test_a_prompt_that_may_not_be_cached_says_so(sim, model_id, code):
    seen = []
    await agent_on(sim, model_id, instructions="Be brief.", tools=[], subscribers=[seen.append]).run("Hi")
    assert [notice.code for notice in of_type(seen, events.CacheNotice)] == [code]


async def test_two_hundred_interleaved_conversations_get_the_markers_that_each_gets_alone():
    async def markers_by_conversation(run_all):
        def script(request):
            number = int(request.prompt)
            calls = [Call("lookup", {"order": order}) for order in range(1 + number % 3)]
            return Reply("Looking." * (number % 2), calls) if request.step < 2 + number % 4 else "Done."

        sim = Simulator(script)
        agent = agent_on(sim, cache="ladder")
        await run_all([agent.run(str(number)) for number in range(200)])
        order = [request.prompt for request in sim.requests]
        return order, {(request.prompt, request.step): request.markers for request in sim.requests}

    async def one_by_one(runs):
        for run in runs:
            await run

    alone_order, alone = await markers_by_conversation(one_by_one)
    together_order, together = await markers_by_conversation(lambda runs: asyncio.gather(*runs))
    assert together_order != alone_order
    assert together == alone


async def test_a_policy_on_the_call_overrides_the_agents_also_through_a_wrapper(sim):
    hashes = []

    class Watching(Wrapper):
        async def send(self, request, progress):
            hashes.append(hashlib.sha256(request.body).hexdigest())
            return await super().send(request, progress)

    agent = agent_on(sim, cache="ladder:1h")
    agent.model = Watching(agent.model)
    await agent.run("Hi", cache="off")
    await agent.run("Hi")
    assert count_markers(sim.requests[0]) == 0
    assert {ttl for _, ttl in sim.requests[1].markers} == {"1h"}
    assert hashes == [hashlib.sha256(request.raw).hexdigest() for request in sim.requests]
    assert sim.requests[1].body.keys() == {"model", "tools", "system", "messages", "max_tokens"}


def test_the_policy_is_part_of_the_configuration_digest(sim):
    digests = [agent_on(sim, cache=cache).digest for cache in ("ladder", "ladder", "ladder:1h", "off")]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


@pytest.mark.parametrize("name", ["model", "messages", "system", "tools", "max_tokens", "fallbacks", "extra_body"])
async def test_options_that_would_go_behind_the_holds_back_are_refused(sim, name):
    with pytest.raises(ConfigError, match=f"cannot set {name}"):
        await agent_on(sim, options={name: 1}).run("Hi")


async def test_a_raw_marker_is_refused_beside_an_explicit_policy(sim):
    with pytest.raises(ConfigError, match="raw cache_control"):
        await agent_on(sim, options={"cache_control": EPHEMERAL}).run("Hi", cache="ladder")


@pytest.mark.parametrize("of_global", [None, True, False])
@pytest.mark.parametrize("of_user", [None, True, False])
async def test_the_first_level_that_is_set_decides_on_every_iteration(sim, of_user, of_global):
    store = MemoryStore()
    preferences = Preferences(store)
    await preferences.set(of_global)
    await preferences.set(of_user, user="u")
    sim.script = looks_up(1)
    for of_agent in (None, True, False):
        for of_session in (None, True, False):
            for of_request in (None, True, False):
                session = f"{of_agent} {of_session} {of_request}"
                await preferences.set(of_session, user="u", session=session)
                agent = agent_on(sim, store=store, cache=of_agent)
                result = await agent.run("Go", user="u", session=session, cache=of_request)

                stored = [("session", of_session), ("user", of_user), ("global", of_global)]
                levels = [("request", of_request), *(stored if of_agent is not False else ())]
                expected = next((level for level in levels if level[1] is not None), ("agent", of_agent is not False))
                assert (result.policy.source, result.policy.enabled) == expected
                assert [bool(request.markers) for request in sim.requests[-2:]] == [expected[1]] * 2
                assert await preferences.get(user="u", session=session) == CachePolicy.of(of_session)


async def test_the_ttl_is_inherited_apart_from_on_and_off(sim):
    store = MemoryStore()
    await Preferences(store).set(CachePolicy(ttl="1h", enabled=False))
    result = await agent_on(sim, store=store).run("Hi", cache="sticky", budget=Budget(usd=1))
    assert (result.policy.name, {ttl for _, ttl in sim.requests[0].markers}) == ("sticky", {"1h"})


async def test_instructions_that_drift_between_separate_runs_fail_the_assertion(sim):
    first, second = [await agent_on(sim, instructions=f"It is {hour}:00.").run("Hi") for hour in (9, 10)]
    assert [notice.code for notice in first.notices] == ["under_minimum"]
    with pytest.raises(AssertionError, match="run 2: its tools or instructions"):
        assert_stable_prefix(first, second)


@pytest.mark.parametrize("lesson", [lambda: 1 / 0, set])
async def test_a_strategy_that_fails_to_learn_loses_no_answer(sim, sqlite, caplog, lesson):
    class Dim:
        def place(self, layout, held):
            return ()

        def learn(self, learned, observation):
            return lesson()

    sim.script = ["Paid for."]
    assert (await agent_on(sim, cache=Dim(), store=sqlite).run("Hi")).output == "Paid for."
    assert "learning_failed" in caplog.text
