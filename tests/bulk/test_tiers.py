import asyncio
from collections import Counter

import pytest

from symloop import Agent, Budget, Outcome, Prices, ProviderError
from symloop.providers import Anthropic, OpenAI
from symloop.simulator import Fault, Reply
from tests.bulk.kit import DAY, answers, charged, documents, echo, extractor, outputs, simulator, tiers_used
from tests.kit import MODEL_ID, agent_on, looks_up

HOUR = 3600
BATCHES = ["claude", "responses", "chat"]


@pytest.mark.parametrize("provider", BATCHES)
async def test_a_job_that_can_wait_pays_half_and_its_ledger_is_exact(provider, store):
    await extractor(live := simulator(), provider).run_many(documents(20), concurrency=1)
    sim = simulator(batch_s=600)
    results = await extractor(sim, provider, store=store).run_many(documents(20), max_wait_s=DAY)
    assert outputs(results) == answers(20)
    assert sim.bill == live.bill / 2
    assert await charged(store) == (sim.bill, 0)
    assert not await store.holds()
    assert not sim.tiers.files


@pytest.mark.parametrize(
    ("provider", "max_wait_s", "batch_s", "tier"),
    [
        ("claude", 60, 0, "standard"),
        ("claude", HOUR, 600, "batch"),
        ("claude", float("inf"), 600, "batch"),
        ("flex", 60, 0, "standard"),
        ("flex", HOUR, 0, "flex"),
        ("flex", DAY, 0, "flex"),
        ("responses", 2 * HOUR, 0, "2h"),
        ("responses", 3 * HOUR, 600, "batch"),
        ("responses", 3 * HOUR, 1000 * DAY, "2h"),
        ("responses", 10 * HOUR, 1000 * DAY, "8h"),
    ],
)
async def test_each_call_takes_the_cheapest_tier_that_answers_in_time(provider, max_wait_s, batch_s, tier):
    sim = simulator(batch_s=batch_s, background_s=HOUR, cancel_s=300)
    began = sim.clock.now()
    results = await extractor(sim, provider).run_many(documents(1), max_wait_s=max_wait_s)
    assert outputs(results) == answers(1)
    assert tiers_used(sim) == [tier]
    assert (results[0].cost, results[0].uncertain_cost) == (sim.bill, 0)
    assert sim.clock.now() - began <= max_wait_s


@pytest.mark.parametrize("provider", BATCHES)
async def test_when_time_is_nearly_up_the_rest_is_cancelled_and_goes_live(provider, store):
    sim = simulator(batch_s=2 * HOUR, cancel_s=300)
    began = sim.clock.now()
    results = await extractor(sim, provider, store=store, instructions="").run_many(documents(12), max_wait_s=HOUR)
    assert outputs(results) == answers(12)
    assert Counter(tiers_used(sim)) == {"batch": 5, "standard": 7}
    assert sim.clock.now() - began <= HOUR
    assert await charged(store) == (sim.bill, 0)


@pytest.mark.parametrize("provider", BATCHES)
@pytest.mark.parametrize("trouble", [{"failure_rate": 0.3}, {"batch_s": 1.5 * DAY}, {"max_queued": 4}])
async def test_requests_that_fail_expire_or_find_the_queue_full_are_voided_and_sent_again(provider, trouble):
    sim = simulator(**trouble)
    results = await extractor(sim, provider, instructions="").run_many(documents(12), max_wait_s=5 * DAY)
    assert outputs(results) == answers(12)
    assert len(sim.tiers.batches) > 1
    assert len(tiers_used(sim)) == 12
    assert tiers_used(sim).count("batch") >= 10
    assert sum(result.cost + result.uncertain_cost for result in results) == sim.bill


async def test_a_request_that_is_at_fault_fails_alone_with_the_providers_reason():
    sim = simulator(lambda request: Fault.status(400, message="Too odd.") if " 1." in request.prompt else echo(request))
    first, second, third = await extractor(sim).run_many(documents(3), max_wait_s=DAY)
    assert isinstance(second, ProviderError)
    assert "Too odd." in str(second)
    assert first.outcome is third.outcome is Outcome.DONE


async def test_when_flex_has_no_capacity_a_batch_takes_over():
    sim = simulator(flex_refusal_rate=1)
    assert outputs(await extractor(sim, "flex").run_many(documents(4), max_wait_s=DAY)) == answers(4)
    assert tiers_used(sim) == ["batch"] * 4


async def test_a_tier_with_no_known_price_is_used_once_it_is_given_one():
    for tiers, used in (({}, "standard"), ({"flex": "0.5"}, "flex")):
        sim, prices = simulator(), Prices.per_million(input=2, output=10, tiers=tiers)
        agent = Agent(model=OpenAI("gpt-6.2-sol", sim.openai(), prices=prices), clock=sim.clock)
        await agent.run_many(["A."], max_wait_s=600)
        assert tiers_used(sim) == [used]


async def test_a_platform_with_no_cheaper_tier_says_so():
    sim = simulator()
    (result,) = await Agent(model=Anthropic(MODEL_ID, sim.vertex())).run_many(["A."], max_wait_s=DAY)
    assert result.output == "Read A"
    assert "no_cheaper_tier" in [notice.code for notice in result.notices]


async def test_holds_that_fill_the_cap_go_in_several_batches_and_long_replies_stay_whole(monkeypatch):
    monkeypatch.setattr("symloop.bulk.activity._STALLED_AFTER_S", 0.05)
    essay = "word " * 4000
    sim = simulator(lambda request: Reply(essay) if " 39." in request.prompt else echo(request), batch_s=600)
    results = await extractor(sim).run_many(documents(40), max_wait_s=DAY, budget=Budget(usd="0.8"))
    assert outputs(results) == [*answers(39), essay]
    assert set(tiers_used(sim)) == {"batch"}
    assert sum(result.cost for result in results) == sim.bill


async def test_a_cap_holds_with_batches_too(monkeypatch):
    monkeypatch.setattr("symloop.bulk.activity._STALLED_AFTER_S", 0.02)
    agent, budget = extractor(sim := simulator(), max_output_tokens=300), Budget(usd="0.05")
    results = await agent.run_many(documents(40), max_wait_s=DAY, budget=budget)
    assert budget.usd * 3 / 4 < sim.bill <= budget.usd
    assert {result.outcome for result in results} == {Outcome.DONE, Outcome.BUDGET_EXHAUSTED}


@pytest.mark.parametrize(
    ("hit_rate", "batch_s", "least", "most"),
    [
        (1, 0, 1, 1),
        (0.3, 0, 0, 0.2),
        (1, 3 * HOUR, 0, 0.2),
    ],
)
async def test_a_loops_steps_go_into_batches_only_where_they_would_read_their_cache(hit_rate, batch_s, least, most):
    sim = simulator(looks_up(3), hit_rate=hit_rate, batch_s=batch_s)
    results = await agent_on(sim).run_many(documents(40), max_wait_s=2 * DAY)
    assert outputs(results) == ["All shipped."] * 40
    later_steps = [request.tier == "batch" for request in sim.requests if request.step]
    assert least <= sum(later_steps) / len(later_steps) <= most


async def test_a_job_with_no_name_that_is_cancelled_cancels_its_batch_and_settles(store):
    sim = simulator(batch_s=DAY / 2)
    job = asyncio.create_task(extractor(sim, store=store, instructions="").run_many(documents(10), max_wait_s=DAY))
    while len(sim.requests) < 3:
        await asyncio.sleep(0)
    job.cancel()
    await asyncio.wait([job])
    (batch,) = sim.tiers.batches.values()
    assert batch.cancelled_at
    assert 3 <= len(sim.requests) < 10
    assert await charged(store) == (sim.bill, 0)
    assert not await store.holds()


async def test_loops_in_batches_under_a_cap_are_begun_only_as_they_can_be_finished(monkeypatch):
    monkeypatch.setattr("symloop.bulk.activity._STALLED_AFTER_S", 0.05)
    sim = simulator(looks_up(2), batch_s=60)
    results = await agent_on(sim).run_many(documents(40), max_wait_s=DAY, budget=Budget(usd="0.1"))
    done = sum(result.outcome is Outcome.DONE for result in results)
    assert done >= 18
    assert sum(result.steps > 0 for result in results) <= done + 2
