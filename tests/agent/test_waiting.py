import asyncio

import pytest

from symloop import Budget, CachePolicy, Preferences, ProviderError, events, tool
from symloop.simulator import Call, Fault
from symloop.store import MemoryStore
from tests.kit import agent_on, of_type, unmarked

KEEP_ALIVE = CachePolicy("ladder", keep_alive=True)


def with_slow_tool(sim, seconds=1200, **settings):
    async def build():
        await sim.clock.sleep(seconds)

    sim.script = lambda request: "Built." if request.results else Call("build")
    return agent_on(sim, tools=[build], **settings)


def refreshes(sim):
    return [request for request in sim.requests if request.body["max_tokens"] <= 1]


async def test_by_default_a_run_reads_its_whole_prefix_after_a_twenty_minute_tool(sim):
    result = await with_slow_tool(sim).run("Go", budget=Budget(usd=1))
    assert sim.requests[-1].read_tokens == sim.requests[0].write_tokens
    assert (result.misses, result.cost) == ((), sim.bill)


async def test_a_refresh_repeats_the_exact_prefix_in_time_and_stays_out_of_the_history(sim):
    seen = []
    result = await with_slow_tool(sim, cache=KEEP_ALIVE, options={"effort": "low"}, subscribers=[seen.append]).run("Go")
    first = sim.requests[0]
    assert [request.started_at - first.started_at for request in refreshes(sim)] == [285, 570, 855, 1140]
    assert all(request.body == first.body | {"max_tokens": 0} for request in refreshes(sim))
    assert len(unmarked(sim.requests[-1])) == 3
    assert result.cost == result.session.cost == sim.bill
    held = of_type(seen, events.CallStarted)[1].held
    assert held.usd >= first.input_tokens * 2.5 / 10**6 - 1e-12, "held as a full miss"


async def test_without_refreshes_the_miss_is_put_down_to_expiry(sim):
    result = await with_slow_tool(sim, cache="ladder").run("Go")
    assert [miss.cause for miss in result.misses] == ["expired"]


async def test_one_waits_refreshes_cost_at_most_the_rewrite(sim):
    await with_slow_tool(sim, 20_000, cache=KEEP_ALIVE, tool_timeout_s=30_000).run("Go")
    assert 0 < sum(request.cost for request in refreshes(sim)) <= sim.requests[0].cost


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}}, {1}),
        ({"tool_choice": {"type": "any"}}, {1}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, set()),
    ],
)
async def test_settings_that_refuse_a_zero_output_limit(sim, options, limits):
    await with_slow_tool(sim, model_id="claude-sonnet-4-6", cache=KEEP_ALIVE, options=options).run("Go")
    assert {request.body["max_tokens"] for request in sim.requests[1:-1]} == limits
    assert {request.status for request in sim.requests} == {200}


async def test_under_a_token_limit_it_is_off_unless_asked_for(sim):
    await with_slow_tool(sim).run("Go", budget=Budget(tokens=10**6))
    assert not refreshes(sim)
    await with_slow_tool(sim, cache=KEEP_ALIVE).run("Go", budget=Budget(tokens=10**6))
    assert refreshes(sim)


async def test_it_is_skipped_unless_a_real_call_still_fits_after_it(sim):
    await with_slow_tool(sim, cache=KEEP_ALIVE).run("Go", budget=Budget(usd="0.015"))
    assert sim.requests
    assert not refreshes(sim)


async def test_a_miss_ends_the_refreshes(sim):
    sim.miss_rate = 1
    await with_slow_tool(sim, cache=KEEP_ALIVE).run("Go")
    assert len(refreshes(sim)) == 1


async def test_a_cancel_ends_the_refreshes(sim):
    running = asyncio.Event()

    async def build():
        running.set()
        await asyncio.Future()

    sim.script = [Call("build")]
    task = asyncio.create_task(agent_on(sim, tools=[build], cache=KEEP_ALIVE).run("Go"))
    await running.wait()
    await sim.clock.sleep(300)
    task.cancel()
    await asyncio.wait([task])
    await sim.clock.sleep(3000)
    assert len(refreshes(sim)) == 1


async def test_between_turns_it_runs_only_while_the_session_is_held_open(sim):
    agent = agent_on(sim, cache=KEEP_ALIVE)
    await agent.run("Not held")
    await sim.clock.sleep(600)
    assert not refreshes(sim)
    async with agent.session() as session:
        await agent.run("One", session=session)
        await sim.clock.sleep(600)
        assert (await agent.run("Two", session=session)).misses == ()
    await sim.clock.sleep(600)
    assert len(refreshes(sim)) == 2
    assert session.cost == sim.bill - sim.requests[0].cost


async def test_an_approval_is_waited_for_warm(sim, sqlite):
    sim.script = [Call("pay"), "Paid."]
    agent = agent_on(sim, tools=[tool(lambda: "ok", name="pay", approval=True)], cache=KEEP_ALIVE, store=sqlite)
    async with agent.session("s"):
        (approval,) = (await agent.run("Go", session="s")).approvals
        await sim.clock.sleep(900)
        assert (await agent.resume("s", approvals={approval.id: True})).output == "Paid."
    assert sim.requests[-1].read_tokens == sim.requests[0].write_tokens


@pytest.mark.parametrize("ending", ["off", "deleted", "late"])
async def test_what_else_ends_a_held_sessions_refreshes(sim, ending):
    store = MemoryStore()
    agent = agent_on(sim, cache=CachePolicy(keep_alive=True), store=store)
    async with agent.session("s"):
        await agent.run("One", session="s")
        if ending == "off":
            await Preferences(store).set(False, session="s")
        elif ending == "deleted":
            await agent.sessions.delete("s")
        else:
            sim.clock.advance(4000)
        await sim.clock.sleep(4000)
    assert len(sim.requests) == 1


@pytest.mark.parametrize("stored", [False, True])
async def test_fifty_runs_on_one_cold_prefix_pay_for_one_write(sim, sqlite, stored):
    agent = agent_on(sim, store=sqlite if stored else None)
    results = await asyncio.gather(*(agent.run(f"Question {number}") for number in range(50)))
    assert sum(request.read_tokens == 0 for request in sim.requests) == 1
    assert sum(result.cost for result in results) == sim.bill


async def test_the_lead_passes_on_if_it_fails(sim):
    sim.script = [Fault.status(403)]
    agent = agent_on(sim)
    results = await asyncio.gather(*(agent.run(f"Question {number}") for number in range(10)), return_exceptions=True)
    assert sum(isinstance(result, ProviderError) for result in results) == 1
    assert sum(request.read_tokens == 0 for request in sim.requests[1:]) == 1


async def test_followers_wait_only_briefly(sim):
    asked, release = asyncio.Event(), asyncio.Event()

    async def script(request):
        if request.prompt == "Lead":
            asked.set()
            await release.wait()
        return "Done."

    sim.script = script
    agent = agent_on(sim)
    lead = asyncio.create_task(agent.run("Lead"))
    await asked.wait()
    follower = asyncio.create_task(agent.run("Follower"))
    await sim.clock.sleep(9)
    assert len(sim.requests) == 1
    await sim.clock.sleep(2)
    assert (await follower).output == "Done."
    release.set()
    await lead
