"""The cap against false reports, hosted tools, Stop presses, threads and other processes."""

import asyncio
import multiprocessing
import os
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from multiprocessing.pool import ThreadPool

import pytest

from symloop import Agent, Allowance, Budget, ConfigError, ProviderError, SessionError, events, finish_abandoned_calls
from symloop.metering.corrections import LAPSES_AFTER_S
from symloop.metering.request import READS_ON_S
from symloop.providers import OpenAI
from symloop.simulator import Call, Fault, Reply
from symloop.store import MemoryStore
from tests.kit import MODEL, agent_on, of_type

FALSE_REPORTS = {
    "no input": ("word " * 8000, Reply("ok", usage={"input_tokens": 0, "output_tokens": 2})),
    "one token of input": ("word " * 8000, Reply("ok", usage={"input_tokens": 1, "output_tokens": 2})),
    "a tenth of the input": ("word " * 8000, Reply("ok", usage={"input_tokens": 1000, "output_tokens": 2})),
    "input with no spaces": ("漢字" * 8000, Reply("ok", usage={"input_tokens": 9, "output_tokens": 2})),
    "no output": ("hi", Reply("word " * 4000, usage={"input_tokens": 9, "output_tokens": 0})),
    "one token of output": ("hi", Reply("word " * 4000, usage={"input_tokens": 9, "output_tokens": 1})),
    "a reply with no spaces": ("hi", Reply("漢字" * 3500, usage={"input_tokens": 9, "output_tokens": 200})),
    "a reply of figures": ("hi", Reply("12,345,6\n" * 2000, usage={"input_tokens": 9, "output_tokens": 200})),
    "both": ("word " * 8000, Reply("word " * 4000, usage={"input_tokens": 3, "output_tokens": 3})),
}


async def balance_in(store):
    (balance,) = await store.balances(name="cap")
    return balance


@pytest.mark.parametrize(("prompt", "reply"), FALSE_REPORTS.values(), ids=FALSE_REPORTS)
async def test_a_count_that_contradicts_the_text_is_charged_at_its_bound(sim, prompt, reply):
    sim.script = lambda request: reply
    agent, charged = agent_on(sim, instructions="", tools=[], cache=False, budget=Budget(usd="0.50")), 0
    while (result := await agent.run(prompt)).steps:
        charged += result.cost + result.uncertain_cost
    assert 0 < sim.bill <= charged <= Decimal("0.50")


@pytest.mark.parametrize("reported", [0, 1250], ids=["none", "a quarter"])
async def test_only_the_side_that_is_false_is_uncertain(sim, reported):
    sim.script = [Reply("word " * 4000, usage={"input_tokens": 2000, "output_tokens": reported})]
    result = await agent_on(sim).run("Hi")
    assert (result.cost, result.uncertain_cost) == (Decimal("0.004"), Decimal("0.16"))


@pytest.mark.parametrize(
    "text", [" " * 40_000 + "x", "=" * 40_000, "a  b" + "\n" * 20_000], ids=["spaces", "rule", "lines"]
)
async def test_text_that_makes_long_tokens_is_believed(sim, text):
    sim.script = [Reply(text, usage={"input_tokens": 400, "output_tokens": 400})]
    assert (await agent_on(sim, instructions="", tools=[]).run(text)).uncertain_cost == 0


@pytest.mark.parametrize("is_reported", [True, False])
async def test_hosted_searches_are_charged_or_their_allowance_is(sim, is_reported):
    sim.script = lambda request: Reply("Found.", hosted=["web_search"] * 5, reports_tool_usage=is_reported)
    agent = Agent(
        model=OpenAI("gpt-6.2-sol", sim.openai()),
        tools=[{"type": "web_search"}],
        allowance=Allowance(usd="0.10", tokens=20_000),
        budget=Budget(usd=1),
        max_output_tokens=1000,
    )
    charged = 0
    while (result := await agent.run("Search.")).steps:
        assert (result.uncertain_cost == 0) is is_reported
        charged += result.cost + result.uncertain_cost
    assert Decimal("0.3") < sim.bill <= charged <= 1


async def stop_after_the_first_words(agent, **options):
    stream = agent.stream("Tell me a story.", **options)
    while not isinstance(await anext(stream), events.CallStarted):
        pass
    await stream.aclose()


async def test_stop_releases_the_session_at_once_and_settles_at_the_real_usage(sim):
    may_answer = asyncio.Event()

    async def script(request):
        if len(sim.requests) == 1:
            await may_answer.wait()
        return "Once upon a time."

    sim.script, store = script, MemoryStore()
    agent = agent_on(sim, store=store, budget=Budget(usd=1, name="cap"), cache=False)
    await stop_after_the_first_words(agent, session="s")
    result = await agent.run("Never mind.", session="s")
    assert (await balance_in(store)).held.usd > 0

    may_answer.set()
    await finish_abandoned_calls(within_s=60)
    balance = await balance_in(store)
    assert (balance.spent.usd, balance.uncertain.usd, balance.held.usd) == (sim.bill, 0, 0)
    assert [message.role for message in result.session.messages] == ["user", "user", "assistant"]


async def test_a_stopped_reply_that_never_ends_becomes_uncertain_after_the_stated_time(sim):
    sim.script, store = [Fault.silence()], MemoryStore()
    await stop_after_the_first_words(agent_on(sim, store=store, budget=Budget(usd=1, name="cap")))
    await sim.clock.sleep(READS_ON_S - 1)
    assert (await balance_in(store)).uncertain.usd == 0
    await sim.clock.sleep(2)
    await finish_abandoned_calls(within_s=60)
    balance = await balance_in(store)
    assert (balance.held.usd, balance.uncertain.usd > sim.bill) == (0, True)


def test_a_stopped_reply_is_charged_when_its_event_loop_closes(sim):
    sim.script, store = [Fault.silence()], MemoryStore()
    asyncio.run(stop_after_the_first_words(agent_on(sim, store=store, budget=Budget(usd=1, name="cap"))))
    balance = asyncio.run(balance_in(store))
    assert (balance.held.usd, balance.uncertain.usd > sim.bill) == (0, True)


@pytest.mark.parametrize("seconds", [0, 10, 600])
async def test_a_reply_that_the_provider_ends_is_bounded_by_the_time_that_passed(sim, seconds):
    def script(request):
        sim.clock.advance(seconds)
        return Fault.stream_error(reply=Reply("Well", output_tokens=min(16_000, 100 * seconds + 1)))

    sim.script, seen = script, []
    with pytest.raises(ProviderError):
        async for event in agent_on(sim, max_attempts=1).stream("Hi"):
            seen.append(event)
    (failed,) = of_type(seen, events.CallFailed)
    assert sim.bill <= failed.uncertain.usd
    assert failed.uncertain.tokens <= sim.requests[0].input_tokens + min(16_000, 500 * seconds + 100)


@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.parametrize("how", ["ordinary replies", "a day"])
async def test_the_correction_for_one_inflated_report_does_not_last(sim, sqlite, is_durable, how):
    sim.script, seen = ["Hi.", Reply("Hi.", usage={"input_tokens": 500_000, "output_tokens": 2})], []
    agent = agent_on(sim, store=sqlite if is_durable else None, subscribers=[seen.append], cache=False)
    for _ in range(3):
        await agent.run("Hi")
    if how == "a day":
        sim.clock.advance(LAPSES_AFTER_S)
    for _ in range(1 if how == "a day" else 150):
        await agent.run("Hi")
    usual, _, enlarged, *_, last = (started.held for started in of_type(seen, events.CallStarted))
    assert (enlarged.tokens > 500_000, last) == (True, usual)


async def test_the_correction_stays_while_the_provider_goes_on_counting_more(sim):
    sim.script, seen = lambda request: Reply("Hi.", usage={"input_tokens": 50_000, "output_tokens": 2}), []
    agent = agent_on(sim, subscribers=[seen.append])
    for _ in range(40):
        await agent.run("Hi")
    assert len(of_type(seen, events.HoldExceeded)) == 1


@pytest.mark.parametrize("is_lasting", [False, True])
async def test_a_correction_that_no_call_fits_under_is_tested_once(sim, is_lasting):
    inflated = Reply("Hi.", usage={"input_tokens": 700_000, "output_tokens": 2})
    sim.script = lambda request: inflated if is_lasting or len(sim.requests) == 1 else "Hi."
    agent = agent_on(sim)
    await agent.run("Hi")
    outcomes = []
    for _ in range(4):
        outcomes.append((await agent.run("Hi", budget=Budget(usd=1))).outcome)
        sim.clock.advance(3600)
    assert outcomes == ["done", *["budget_exhausted" if is_lasting else "done"] * 3]


def test_a_hold_whose_event_loop_has_stopped_keeps_nobody_waiting(sim):
    sim.script, store = [Fault.silence(), "Hello."], MemoryStore()
    agent = agent_on(sim, store=store, budget=Budget(usd="0.30", name="cap"))
    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(stop_after_the_first_words(agent))
        assert agent.run_sync("Hi").output == "Hello."
        loop.run_until_complete(cancel_other_tasks())
    balance = asyncio.run(balance_in(store))
    assert (balance.held.usd, balance.spent.usd + balance.uncertain.usd > sim.bill) == (0, True)


async def cancel_other_tasks():
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def test_the_thread_of_a_cancelled_tool_can_start_no_agent(served):
    in_tool, is_cancelled, tried = threading.Event(), threading.Event(), Future()

    def research():
        in_tool.set()
        is_cancelled.wait()
        try:
            tried.set_result(asyncio.run(Agent(model=MODEL).run("Task")))
        except SessionError as error:
            tried.set_result(error)

    served.script = delegates_once
    parent = asyncio.create_task(Agent(model=MODEL, tools=[research]).run("Go", budget=Budget(usd=1)))
    await asyncio.to_thread(in_tool.wait)
    parent.cancel()
    await asyncio.wait([parent])
    is_cancelled.set()
    assert isinstance(await asyncio.wrap_future(tried), SessionError)


async def test_a_thread_that_a_tool_starts_is_charged_to_it_but_does_not_act_as_its_user(served):
    users = []

    def research():
        on_a_thread(lambda task: users.append(Agent(model=MODEL).run_sync(task).session.user), ["Task"])

    served.script = delegates_once
    result = await Agent(model=MODEL, tools=[research]).run("Go", user="ann")
    assert (users, result.cost) == ([None], served.bill)


async def test_a_subagent_that_only_borrows_a_database_keeps_a_pot_for_each_budget_object(served, sqlite):
    async def research():
        return (await Agent(model=MODEL, budget=Budget(usd="0.20")).run("Task")).outcome

    served.script, parent = delegates_once, Agent(model=MODEL, tools=[research], store=sqlite)
    for _ in range(3):
        await parent.run("Go")
        assert served.requests[-1].results == ["done"]


def on_a_thread(work, tasks):
    threads = [threading.Thread(target=work, args=(task,)) for task in tasks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.fixture(params=["new pool", "old pool", "old multiprocessing pool", "thread", "own event loop"])
def spread(request):
    """A way to do some work on other threads. The old pools have their workers before any tool runs."""
    with ThreadPoolExecutor(2) as old, ThreadPool(2) as older:
        list(old.map(threading.Barrier(2).wait, [5, 5]))
        yield {
            "new pool": lambda agent, tasks: list(ThreadPoolExecutor(4).map(agent.run_sync, tasks)),
            "old pool": lambda agent, tasks: list(old.map(agent.run_sync, tasks)),
            "old multiprocessing pool": lambda agent, tasks: older.map(agent.run_sync, tasks),
            "thread": lambda agent, tasks: on_a_thread(agent.run_sync, tasks),
            "own event loop": lambda agent, tasks: list(old.map(lambda task: asyncio.run(agent.run(task)), tasks)),
        }[request.param]


def delegates_once(request):
    if not request.tools:
        return Reply("Found.", output_tokens=request.body["max_tokens"])
    return "Done." if request.results else Call("research")


async def test_a_subagent_on_another_thread_is_charged_to_its_parent(served, spread):
    def research():
        spread(Agent(model=MODEL, max_output_tokens=8000), [f"Task {number}" for number in range(10)])

    served.script = delegates_once
    result = await Agent(model=MODEL, tools=[research]).run("Go", budget=Budget(usd="0.50"))
    assert Decimal("0.3") < served.bill == result.cost <= Decimal("0.50")


async def test_a_pool_that_a_tool_has_used_does_not_charge_later_work_to_it(served):
    in_tool, may_return, child = asyncio.Event(), asyncio.Event(), Agent(model=MODEL)

    async def research():
        await asyncio.get_running_loop().run_in_executor(pool, child.run_sync, "Inside")
        in_tool.set()
        await may_return.wait()

    served.script = delegates_once
    with ThreadPoolExecutor(1) as pool:
        parent = asyncio.create_task(Agent(model=MODEL, tools=[research]).run("Go"))
        await in_tool.wait()
        outside = await asyncio.get_running_loop().run_in_executor(pool, child.run_sync, "Outside")
        may_return.set()
        assert (await parent).cost == served.bill - outside.cost


def run_an_agent():
    Agent(model=MODEL).run_sync("Task")


def in_a_bare_fork():
    if (child := os.fork()) == 0:
        try:
            run_an_agent()
        except ConfigError:
            os._exit(7)
        os._exit(0)
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7:
        raise ConfigError("another process")


def in_a_process_pool(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        pool.submit(run_an_agent).result()


@pytest.mark.parametrize("method", ["os.fork", "fork", "spawn"])
async def test_a_subagent_in_another_process_fails_at_once_under_a_budget(served, method):
    def research():
        return in_a_bare_fork() if method == "os.fork" else in_a_process_pool(method)

    served.script = delegates_once
    (error,) = (await Agent(model=MODEL, tools=[research]).run("Go", budget=Budget(usd=1))).tool_errors
    assert isinstance(error, ConfigError)
    assert "another process" in str(error)
    assert len(served.requests) == 2
