import asyncio
import contextvars
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from symloop import Budget, ConfigError, Context, events, tool
from symloop.simulator import Call, Reply
from symloop.store import MemoryStore
from tests.kit import agent_on, lookup, of_type


def delegating(children=3, child_steps=1):
    def script(request):
        if "helper" not in request.tools:
            return Call("lookup", {"order": 1}) if request.step < child_steps else "Child done."
        return "Parent done." if request.step else Reply(calls=[Call("helper", {"task": "Look"})] * children)

    return script


def family(sim, child_budget=None, **child_settings):
    return agent_on(sim, tools=[agent_on(sim, name="helper", **child_settings).as_tool(budget=child_budget)])


async def test_a_charge_counts_once_against_the_child_and_every_ancestor(sim):
    sim.script = delegating()
    shared = Budget(usd=5)
    seen = [event async for event in family(sim, Budget(usd=1, per="run"), budget=shared).stream("Go", budget=shared)]
    (balance,) = of_type(seen, events.CallFinished)[-1].balances
    assert seen[-1].result.cost == balance.spent.usd == sim.bill
    assert seen[-1].result.usage.total_tokens == sim.billed_tokens
    children = of_type([wrapped.event for wrapped in of_type(seen, events.SubagentEvent)], events.RunFinished)
    assert [child.result.output for child in children] == ["Child done."] * 3
    assert "".join(delta.text for delta in of_type(seen, events.TextDelta)) == "Parent done."


async def test_a_child_that_runs_out_tells_its_parent(sim):
    sim.script = delegating(1, child_steps=1000)
    result = await family(sim, Budget(usd="0.05")).run("Go")
    assert result.output == "Parent done."
    assert "budget_exhausted" in sim.requests[-1].results[0]
    assert sum(request.cost for request in sim.requests[1:-1]) <= 0.05


@pytest.mark.parametrize("is_sync", [False, True])
async def test_an_agent_that_a_tool_runs_by_hand_is_under_the_parents_budget(sim, is_sync):
    sim.script = delegating(child_steps=1000)
    child = agent_on(sim)

    async def in_the_loop(task: str):
        return (await child.run(task)).outcome

    def in_a_thread(task: str):
        return child.run_sync(task).outcome

    parent = agent_on(sim, tools=[tool(in_a_thread if is_sync else in_the_loop, name="helper")])
    result = await parent.run("Go", budget=Budget(usd="0.10"))
    assert result.cost == sim.bill <= 0.10
    assert len(sim.requests) > 10


async def test_the_policy_follows_children_but_not_unrelated_agents(sim):
    sim.script = delegating()
    await asyncio.gather(family(sim).run("Go", cache="off"), agent_on(sim).run("Unrelated"))
    assert {(request.prompt, bool(request.markers)) for request in sim.requests} == {
        ("Go", False),
        ("Look", False),
        ("Unrelated", True),
    }


async def test_depth_is_bounded(sim):
    async def again():
        return (await agent.run("Deeper")).output

    sim.script = lambda request: "Back." if request.step else Call("again")
    agent = agent_on(sim, tools=[again], max_depth=2)
    (error,) = (await agent.run("Go")).tool_errors
    assert "max_depth=2" in str(error)
    assert len(sim.requests) == 6


async def test_a_child_cannot_slip_out_of_a_budget_through_another_store(sim):
    sim.script = delegating(1)
    (error,) = (await family(sim, store=MemoryStore()).run("Go", budget=Budget(usd=1))).tool_errors
    assert "another store" in str(error)


def test_a_child_that_would_wait_for_approval_is_refused(sim):
    with pytest.raises(ConfigError, match="approval"):
        agent_on(sim, tools=[tool(lookup, approval=True)]).as_tool()


async def test_a_thread_pool_that_is_given_the_context_stays_under_the_parents_budget(sim):
    sim.script = delegating(1, child_steps=1000)

    def helper(task: str):
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(contextvars.copy_context().run, agent_on(sim).run_sync, task) for _ in range(3)]
        return [job.result().outcome for job in jobs]

    result = await agent_on(sim, tools=[helper]).run("Go", budget=Budget(usd="0.10"))
    assert result.cost == sim.bill <= 0.10


@pytest.mark.parametrize("parent_has_ended", [False, True])
async def test_a_task_that_outlives_its_tool_gets_nothing_of_that_user(sim, parent_has_ended):
    seen, jobs, may_work = [], [], asyncio.Event()

    def whose(context: Context):
        seen.append((context.user, context.deps))

    async def worker():
        await may_work.wait()
        await agent_on(sim, tools=[whose]).run("Someone else's job")

    async def start():
        jobs.append(asyncio.create_task(worker()))

    async def finish():
        may_work.set()
        await jobs[0]

    steps = [Call("start")] if parent_has_ended else [Call("start"), Call("finish")]
    sim.script = lambda request: [*(steps if "start" in request.tools else [Call("whose")]), "Done."][request.step]
    result = await agent_on(sim, tools=[start, finish]).run("Go", user="alice", deps="alice's")
    await finish()
    assert seen == [(None, None)]
    assert (result.cost == sim.bill) != parent_has_ended


async def test_a_cancel_ends_the_child_of_a_sync_tool_and_any_that_it_starts_later(sim):
    sim.script, has_ended, loop = delegating(1, child_steps=1000), asyncio.Event(), asyncio.get_running_loop()

    def helper(task: str):
        for _ in range(3):
            with pytest.raises(asyncio.CancelledError):
                agent_on(sim).run_sync(task)
        loop.call_soon_threadsafe(has_ended.set)

    run = asyncio.create_task(agent_on(sim, tools=[helper]).run("Go"))
    while len(sim.requests) < 3:
        await asyncio.sleep(0)
    run.cancel()
    await asyncio.wait([run])
    sent = len(sim.requests)
    await has_ended.wait()
    assert len(sim.requests) == sent


async def test_children_pay_for_nothing_while_the_stream_is_not_read(sim):
    sim.script = delegating(1, child_steps=50)
    stream = family(sim).stream("Go")
    while not isinstance(await anext(stream), events.SubagentEvent):
        pass
    await asyncio.sleep(0.1)
    assert len(sim.requests) <= 2
    assert [event async for event in stream][-1].result.output == "Parent done."


async def test_a_childs_session_budget_is_not_used_up_by_its_parent_and_lasts_the_session(sim):
    parent, store = family(sim, Budget(usd="0.03", per="session")), MemoryStore()
    parent = parent.replace(budget=Budget(usd=5, per="session"), store=store)
    sim.script = [Reply("Long. " * 10_000), *[Call("helper", {"task": "Look"}), "Child done.", "Done."] * 30]
    session = (await parent.run("Write")).session
    assert sim.bill > 0.03
    answers = []
    while len(answers) < 30 and "budget_exhausted" not in "".join(answers):
        await parent.run("Go", session=session)
        answers.append(session.messages[-2].results[0].text if session.messages[-2].results else "")
    assert answers[0] == "Child done."
    del session
    gc.collect()
    assert await store.balances() == []


async def test_a_childs_text_does_not_outlive_the_session_that_delegated(sim, sqlite):
    sim.script, agent = delegating(), family(sim).replace(store=sqlite)
    await agent.run("Go", session="s")
    assert [info.key.id for info in await agent.sessions.list()] == ["s"]
