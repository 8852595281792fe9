"""The simulator's own bill is the judge."""

import asyncio
import gc
import hashlib
import random
from decimal import Decimal
from pathlib import Path

import pytest

from symloop import Agent, Allowance, Budget, ConfigError, Media, Prices, StoreError, events, register_model
from symloop.runtime.step import CLOSING_NOTE
from symloop.simulator import Call, Fault, Reply, Simulator
from symloop.store import MemoryStore, open_store
from tests.kit import MODEL, agent_on, looks_up, of_type
from tests.troubled import run_many, troubled_script


def endless(request):
    return "What I found so far." if request.prompt == CLOSING_NOTE else Call("lookup", {"order": request.step})


async def first_hold(sim, prompt="Hi", budget=None, **settings):
    seen = []
    await agent_on(sim, subscribers=[seen.append], **settings).run(prompt, budget=budget)
    return of_type(seen, events.CallStarted)[0]


async def test_two_turns_over_http_leave_signed_entries_and_accounts_on_disk(served, sqlite):
    served.script = looks_up(1)
    agent = agent_on(served, store=sqlite, budget=Budget(usd=1, name="support")).replace(model=MODEL)
    results = [await agent.run(prompt, session="s") for prompt in ("A private question", "Another")]
    store = open_store(sqlite)
    await store.close()

    (balance,) = await store.balances(name="support")
    assert sum(result.cost for result in results) == balance.spent.usd == served.bill
    assert (balance.spent.tokens, balance.held.pico, balance.uncertain.pico) == (served.billed_tokens, 0, 0)
    assert (await store.verify()).ok
    ledger = repr(await store.entries())
    assert all(hashlib.sha256(request.raw).hexdigest() in ledger for request in served.requests)
    assert "private" not in ledger


@pytest.mark.parametrize("cache", [None, "ladder", "sticky", "automatic", "off"])
async def test_the_recorded_hash_is_of_the_exact_bytes_whatever_the_markers_do(sim, cache):
    sim.script = looks_up(6)
    store = MemoryStore()
    agent = agent_on(sim, store=store, cache=cache)
    for prompt in "abc":
        await agent.run(prompt, session="s")
    ledger = repr(await store.entries())
    assert all(hashlib.sha256(request.raw).hexdigest() in ledger for request in sim.requests)


async def test_the_reservation_is_on_disk_before_the_request_leaves(sim, sqlite):
    async def script(request):
        return str(len(await open_store(sqlite).holds()))

    sim.script = script
    assert (await agent_on(sim, store=sqlite).run("Hi")).output == "1"


async def test_if_the_ledger_cannot_be_written_no_request_is_sent(sim, tmp_path):
    Path(tmp_path / "not.db").write_text("This is not a database. " * 100)
    with pytest.raises(StoreError):
        await agent_on(sim, store=f"sqlite:///{tmp_path}/not.db").run("Hi")
    assert not sim.requests


async def test_a_token_limit_counts_cached_tokens_in_full(sim):
    sim.script = [Reply("Hi", usage={"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 5})]
    seen = [event async for event in agent_on(sim).stream("Hi", budget=Budget(tokens=100_000))]
    assert of_type(seen, events.CallFinished)[0].balances[0].spent.tokens == 105


@pytest.mark.parametrize("bytes_per_token", [4, 1])
@pytest.mark.parametrize(("runs", "limit"), [(1, "0.25"), (50, "2"), (500, "4")])
async def test_concurrent_runs_with_misses_errors_and_cancels_never_overspend(sim, runs, limit, bytes_per_token):
    sim = Simulator(troubled_script(runs), sim.clock, bytes_per_token, miss_rate=0.3, keep_requests=False)
    store, budget = MemoryStore(), Budget(usd=limit, name="shared")
    await run_many(agent_on(sim, store=store, budget=budget, max_output_tokens=2000), runs, random.Random(runs))
    (balance,) = await store.balances(name="shared")
    assert 0 < sim.bill <= balance.spent.usd + balance.uncertain.usd <= budget.usd
    assert balance.held.pico == 0


async def test_fifty_runs_never_overspend_a_token_limit(sim):
    sim.script = endless
    agent = agent_on(sim, budget=Budget(tokens=100_000))
    results = await asyncio.gather(*(agent.run(f"Run {number}") for number in range(50)))
    assert 95_000 <= sim.billed_tokens <= 100_000
    assert {result.outcome for result in results} == {"budget_exhausted"}


async def test_fifty_runs_spend_nearly_all_of_a_budget_worth_a_hundred_worst_case_calls(sim):
    limit = 100 * (await first_hold(Simulator(), max_output_tokens=1000)).held.usd
    sim.script = endless
    agent = agent_on(sim, budget=Budget(usd=limit), max_output_tokens=1000)
    results = await asyncio.gather(*(agent.run(f"Run {number}") for number in range(50)))
    assert limit * Decimal("0.95") <= sum(result.cost for result in results) == sim.bill <= limit


async def test_one_cent_is_not_enough_and_nothing_is_sent(sim):
    result = await agent_on(sim, "claude-fable-5").run("Hi", budget=Budget(usd="0.01"))
    assert (result.outcome, result.output, result.cost, sim.requests) == ("budget_exhausted", None, 0, [])


async def test_runs_wait_for_other_holds_rather_than_give_up(sim):
    agent = agent_on(sim, budget=Budget(usd="0.25"), cache="off")
    results = await asyncio.gather(*(agent.run("Hi") for _ in range(8)))
    assert {result.outcome for result in results} == {"done"}
    assert {request.body["max_tokens"] for request in sim.requests} == {agent.max_output_tokens}


async def test_a_tight_budget_lowers_the_output_limit_and_nothing_else(sim):
    options = {"thinking": {"type": "enabled", "budget_tokens": 2000}, "effort": "high"}
    agent = agent_on(sim, "claude-sonnet-4-6", options=options, cache="ladder")
    await agent.run("Hi")
    await agent.run("Hi", budget=Budget(usd="0.06"))
    roomy, tight = (request.body for request in sim.requests)
    assert 2000 < tight["max_tokens"] < 4000
    assert tight == roomy | {"max_tokens": tight["max_tokens"]}
    assert (await agent.run("Hi", budget=Budget(usd="0.03"))).steps == 0


async def test_the_calls_budget_never_lifts_the_agents(sim):
    sim.script = endless
    await agent_on(sim, budget=Budget(usd="0.05")).run("Go", budget=Budget(usd=100))
    assert sim.bill <= Decimal("0.05")


async def test_a_soft_landing_answers_inside_the_cap_and_resumes_after_a_top_up(sim):
    sim.script = endless
    budget, seen = Budget(usd="0.20"), []
    agent = agent_on(sim, subscribers=[seen.append], max_steps=1000)
    result = await agent.run("Go", budget=budget)
    assert (result.outcome, result.output) == ("budget_exhausted", "What I found so far.")
    assert sim.bill <= budget.usd
    assert len(of_type(seen, events.BudgetWarning)) == 1
    before, closing = sim.requests[-2:]
    assert closing.read_tokens == before.read_tokens + before.write_tokens
    assert closing.body.keys() == before.body.keys()

    budget.top_up(usd=1)
    sim.script = [Call("lookup", {"order": 0}), "Finished."]
    assert (await agent.resume(result.session)).output == "Finished."


async def test_tool_calls_in_a_closing_answer_do_not_run(sim):
    sim.script = lambda request: Call("lookup", {"order": request.step})
    seen = []
    result = await agent_on(sim, subscribers=[seen.append]).run("Go", budget=Budget(usd="0.05"))
    assert [request.prompt for request in sim.requests].count(CLOSING_NOTE) == 1
    assert (result.output, len(of_type(seen, events.ToolStarted))) == (None, len(sim.requests) - 1)
    assert not result.session.open_calls


@pytest.mark.parametrize("given_again", [True, False])
@pytest.mark.parametrize("stored", [True, False])
async def test_a_run_that_pauses_resumes_with_what_it_has_spent(sim, sqlite, stored, given_again):
    sim.script = endless
    agent = agent_on(sim, max_steps=10, store=sqlite if stored else None)
    result = await agent.run("Go", budget=Budget(usd="0.08", per="run"))
    while result.outcome == "max_steps":
        result = await agent.resume(result.session, budget=Budget(usd="0.08", per="run") if given_again else None)
    assert len(sim.requests) > 10
    assert sim.bill <= Decimal("0.08")


async def test_a_daily_budget_for_each_user(sim, sqlite):
    sim.script = endless
    agent = agent_on(sim, store=sqlite, budget=Budget(usd="0.03", per="user", period="day"))
    with pytest.raises(ConfigError, match="user="):
        await agent.run("Go")
    while (await agent.run("Go", user="a")).steps:
        pass
    assert sim.bill <= Decimal("0.03")
    assert (await agent.run("Go", user="b")).steps
    sim.clock.advance(86_400)
    assert (await agent.run("Go", user="a")).steps


async def test_one_budget_cannot_be_spent_once_on_each_of_two_stores(sim):
    budget = Budget(usd=1)
    await agent_on(sim, store=MemoryStore()).run("Hi", budget=budget)
    with pytest.raises(ConfigError, match="another store"):
        await agent_on(sim, store=MemoryStore()).run("Hi", budget=budget)


async def test_a_dollar_limit_needs_a_price(sim):
    with pytest.raises(ConfigError, match="register_model"):
        await agent_on(sim, "claude-unheard-of").run("Hi", budget=Budget(usd=1))
    assert not sim.requests
    assert (await agent_on(sim, "claude-unheard-of").run("Hi", budget=Budget(tokens=50_000))).cost is None
    register_model("anthropic:claude-unheard-of", prices=Prices.per_million(input=1, output=2))
    assert (await agent_on(sim, "claude-unheard-of").run("Hi", budget=Budget(usd=1))).cost > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"cache": "ladder:1h"},
        {"options": {"inference_geo": "us"}},
        {"model_id": "claude-opus-5-6", "options": {"speed": "fast", "inference_geo": "us"}},
        {"model_id": "claude-haiku-5-5", "instructions": "x" * 100_500},
    ],
    ids=["1h write", "region", "speed", "long-context tier"],
)
async def test_a_dearer_rate_is_in_the_hold_and_in_the_settlement(sim, settings):
    sim.bytes_per_token = 1
    sim.script = [Reply("Hi", output_tokens=100)]
    seen = []
    result = await agent_on(sim, subscribers=[seen.append], max_output_tokens=100, **settings).run("Hi")
    assert result.cost == sim.bill <= of_type(seen, events.CallStarted)[0].held.usd < sim.bill * Decimal("1.25")


@pytest.mark.parametrize(
    "text", ["漢字" * 2000, "👩‍👩‍👧" * 500, "QUJD" * 3000, "\x00\n" * 2000], ids=["CJK", "emoji", "base64", "escapes"]
)
async def test_the_hold_is_the_reported_size_plus_a_bound_on_dense_text(sim, text):
    sim.bytes_per_token = 1
    sim.script = [Call("lookup", {"order": 1})]

    def lookup(order: int):
        return text

    seen = []
    await agent_on(sim, tools=[lookup], subscribers=[seen.append]).run("Go")
    second = of_type(seen, events.CallStarted)[1]
    bound = second.held.tokens - second.max_output_tokens
    assert (
        sim.requests[1].input_tokens
        <= bound
        <= sim.requests[0].input_tokens + len(sim.requests[1].raw) - len(sim.requests[0].raw) + 100
    )


async def test_hidden_thinking_is_in_the_next_hold(sim):
    sim.script = [Reply(calls=[Call("lookup", {"order": 1})], thinking="A short summary.", output_tokens=9000)]
    seen = []
    await agent_on(sim, options={"thinking": {"type": "adaptive"}}, subscribers=[seen.append]).run("Go")
    second = of_type(seen, events.CallStarted)[1]
    assert second.held.tokens - second.max_output_tokens > sim.requests[0].input_tokens + 9000


async def test_the_provider_counts_when_bytes_are_too_loose_a_bound(sim):
    started = await first_hold(sim, "word " * 80_000, Budget(usd="0.50"))
    assert len(sim.count_requests) == 1
    assert sim.bill < started.held.usd <= Decimal("0.50")


async def test_a_document_is_counted_rather_than_held_as_a_whole_window(sim):
    document = Media(b"%PDF-1.4" + b" /Type /Page " * 30, "application/pdf")
    started = await first_hold(sim, [document, "Sum up."], Budget(usd=100))
    assert sim.bill < started.held.usd < 1


async def test_server_side_tools_need_an_allowance_under_a_budget(sim):
    tools = [{"type": "web_search_20250305", "name": "web_search", "max_uses": 3}]
    plain = await first_hold(sim, tools=tools)
    with pytest.raises(ConfigError, match="allowance"):
        await first_hold(sim, budget=Budget(usd=1), tools=tools)
    allowed = await first_hold(sim, budget=Budget(usd=1), tools=tools, allowance=Allowance(usd="0.25", tokens=9))
    assert allowed.held.usd == plain.held.usd + Decimal("0.25")


async def test_a_bill_above_the_hold_is_recorded_flagged_and_learned_from(sim, sqlite):
    sim.script = lambda request: Reply("Hi", usage={"input_tokens": 50_000, "output_tokens": 1})
    seen = []
    for _ in range(2):  # A new provider each time, as in a new process.
        result = await agent_on(sim, store=sqlite, subscribers=[seen.append]).run("Hi", budget=Budget(usd=1))
        assert result.cost == Decimal("0.10001")
    assert len(of_type(seen, events.HoldExceeded)) == 1
    assert of_type(seen, events.CallStarted)[1].held.tokens > 50_000


async def test_no_hold_is_kept_while_a_tool_runs_and_no_override_skips_a_settlement(sim):
    store = MemoryStore()

    class Careless(Agent):
        async def run_tool(self, run, call):
            assert await store.holds() == []

        def conclude(self, run, reply):
            raise RuntimeError

    sim.script = [Fault.status(529), Call("lookup", {"order": 1})]
    seen = []
    with pytest.raises(RuntimeError):
        await agent_on(sim, cls=Careless, store=store, subscribers=[seen.append]).run(
            "Go", budget=Budget(usd=1, name="n")
        )
    assert of_type(seen, events.ToolFinished)[0].exception is None
    assert (await store.balances(name="n"))[0].spent.usd == sim.bill


@pytest.mark.parametrize("per", ["run", None])
async def test_what_a_paused_run_has_spent_outlives_its_objects_in_the_memory_store(sim, per):
    sim.script = endless
    agent = agent_on(sim, max_steps=15, store=MemoryStore())
    await agent.run("Go", session="s", budget=Budget(usd="0.04", per=per))
    for _ in range(4):
        for other in range(300):  # Pushes ours out of the recent ones.
            agent.session(str(other))
        gc.collect()
        await agent.resume("s")
    assert Decimal("0.01") < sim.bill <= Decimal("0.04")


async def test_a_small_task_finishes_under_a_small_budget(sim):
    def lookup(order: int):
        return "Shipped."

    sim.script = looks_up(1)
    result = await agent_on(sim, instructions="", tools=[lookup]).run("Go", budget=Budget(tokens=4000))
    assert result.outcome == "done"
