import asyncio
import os
import signal
from collections import Counter

import pytest

from symloop import Agent, Budget, Outcome, SymloopError
from symloop.clock import VirtualClock
from symloop.simulator import Simulator, Tiers
from symloop.simulator.wire import Response
from tests.bulk.kit import DAY, answers, charged, documents, echo, extractor, outputs, simulator, tiers_used
from tests.children import CHILDREN
from tests.kit import agent_on, looks_up


class Troubled(Simulator):
    """Calls `trouble` at requests whose method and path start with `at`: before serving them, or after."""

    at, is_served, times = "never", False, 1

    async def _handle(self, method, path, headers, raw):
        if not (self.times and f"{method} {path}".startswith(self.at)):
            return await super()._handle(method, path, headers, raw)
        self.times -= 1
        if self.is_served:
            await super()._handle(method, path, headers, raw)
        return self.trouble() or Response([], ending="unanswered")

    def trouble(self):
        return None


@pytest.fixture(autouse=True)
def lists_are_current(monkeypatch):
    monkeypatch.setattr("symloop.bulk.batch._LISTED_WITHIN_S", 0)


def start_job(model, url, environment):
    os.environ.update(environment)
    Agent(model=model, store=url).run_many_sync(documents(5), job="invoices", max_wait_s=DAY, budget=Budget(usd="0.5"))


@pytest.mark.parametrize(
    ("model", "at", "is_served"),
    [
        ("anthropic:claude-sonnet-5-6", "GET /v1/messages/batches", False),
        ("anthropic:claude-sonnet-5-6", "POST /v1/messages/batches", False),
        ("anthropic:claude-sonnet-5-6", "POST /v1/messages/batches", True),
        ("openai:gpt-6.2-sol", "POST /v1/batches", True),
        ("openai:gpt-6.2-sol", "GET /v1/files", True),
    ],
)
async def test_after_a_kill_the_next_process_collects_the_batch(model, at, is_served, store, tmp_path, monkeypatch):
    sim = Troubled(echo)
    sim.at, sim.is_served, sim.trouble = at, is_served, lambda: os.kill(child.pid, signal.SIGKILL)
    with sim.serve() as url:
        child = CHILDREN.Process(target=start_job, args=(model, f"sqlite:///{tmp_path}/jobs.db", sim.environ(url)))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        for name, value in sim.environ(url).items():
            monkeypatch.setenv(name, value)
        agent = Agent(model=model, store=store)
        results = await agent.run_many(documents(5), job="invoices", max_wait_s=DAY, budget=Budget(usd="0.5"))
    assert outputs(results) == answers(5)
    assert tiers_used(sim) == ["batch"] * 5
    assert await charged(store) == (sim.bill, 0)
    assert not await store.holds()


@pytest.mark.parametrize(("provider", "at"), [("claude", "POST /v1/messages/batches"), ("chat", "POST /v1/batches")])
@pytest.mark.parametrize("is_served", [True, False])
async def test_a_submission_whose_answer_is_lost_is_paid_for_once(provider, at, is_served):
    sim = Troubled(echo, VirtualClock())
    sim.at, sim.is_served = at, is_served
    results = await extractor(sim, provider).run_many(documents(3), max_wait_s=DAY)
    assert outputs(results) == answers(3)
    assert tiers_used(sim) == ["batch"] * 3
    assert sum(result.cost + result.uncertain_cost for result in results) == sim.bill


async def test_someone_elses_batch_of_the_same_size_is_neither_taken_nor_cancelled():
    class Shared(Troubled):
        async def _handle(self, method, path, headers, raw):
            is_first = self.times and method == "POST"
            return await super()._handle(method, path, headers, raw.replace(b'_id":"', b'_id":"x') if is_first else raw)

    sim = Shared(echo, VirtualClock(), tiers=Tiers(batch_s=3400))
    sim.at, sim.is_served = "POST /v1/messages/batches", True
    (result,) = await extractor(sim).run_many(documents(1), max_wait_s=3600)
    (theirs,) = sim.tiers.batches.values()
    assert theirs.cancelled_at is None
    assert (result.output, result.cost, result.uncertain_cost) == ("Read Document 0", sim.requests[1].cost, 0)


async def test_a_server_without_batches_gets_ordinary_calls_and_the_result_says_why():
    sim = Troubled(echo, VirtualClock())
    sim.at, sim.times, sim.trouble = "POST /v1/files", 99, lambda: Response.of({"detail": "Not Found"}, 404)
    results = await extractor(sim, "chat").run_many(documents(3), max_wait_s=DAY)
    assert tiers_used(sim) == ["standard"] * 3
    assert sum(result.cost + result.uncertain_cost for result in results) == sim.bill
    assert "tier_failed" in [notice.code for notice in results[0].notices]


async def test_a_batch_that_cannot_be_reached_is_left_for_the_next_start(store):
    sim = Troubled(echo, VirtualClock())
    sim.at, sim.times, sim.trouble = "GET /v1/messages/batches/", 99, lambda: Response.of({}, 401)
    agent = extractor(sim, store=store)
    (error,) = await agent.run_many(documents(1), job="invoices", max_wait_s=DAY)
    assert isinstance(error, SymloopError)
    assert "Start the job again" in str(error)
    sim.times = 0
    assert outputs(await agent.run_many(documents(1), job="invoices")) == answers(1)
    assert await charged(store) == (sim.bill, 0)
    assert tiers_used(sim) == ["batch"]


async def stop_when(condition, job):
    task = asyncio.create_task(job)
    while not (condition() or task.done()):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])


async def test_requests_for_inputs_that_have_gone_are_still_settled(store):
    agent = extractor(sim := simulator(batch_s=3600), store=store)
    await stop_when(lambda: sim.requests, agent.run_many(documents(4), job="invoices", max_wait_s=DAY))
    results = await agent.run_many(["New.", *documents(2)], job="invoices", max_wait_s=DAY)
    assert outputs(results) == ["Read New", *answers(2)]
    assert max(Counter(request.prompt for request in sim.requests).values()) == 1
    assert await charged(store) == (sim.bill, 0)
    assert not await store.holds()


async def test_a_start_that_cannot_wait_takes_what_the_batch_has_done_and_sends_the_rest_live(store):
    agent = extractor(sim := simulator(batch_s=7200), store=store, instructions="")
    await stop_when(lambda: sim.requests, agent.run_many(documents(8), job="invoices", max_wait_s=DAY))
    assert outputs(await agent.run_many(documents(8), job="invoices", max_wait_s=0)) == answers(8)
    assert len(sim.requests) == 8
    assert set(tiers_used(sim)) == {"batch", "standard"}


async def test_loops_that_are_stopped_again_and_again_pay_for_each_step_once(store):
    sim = Simulator(looks_up(3), VirtualClock(), tiers=Tiers(batch_s=60))
    agent = agent_on(sim, store=store)
    for steps in (2, 7, 13):
        job = agent.run_many(documents(5), job="orders", max_wait_s=DAY)
        await stop_when(lambda steps=steps: len(sim.requests) >= steps, job)
    results = await agent.run_many(documents(5), job="orders", max_wait_s=DAY)
    assert {result.outcome for result in results} == {Outcome.DONE}
    assert len(sim.requests) == 20
    assert await charged(store) == (sim.bill, 0)


async def test_a_named_job_that_is_stopped_keeps_the_replies_that_were_on_their_way(store):
    agent = extractor(sim := simulator(), store=store)
    await stop_when(lambda: len(sim.requests) >= 5, agent.run_many(documents(20), job="invoices"))
    assert outputs(await agent.run_many(documents(20), job="invoices")) == answers(20)
    assert len(sim.requests) == 20
    assert await charged(store) == (sim.bill, 0)


async def test_a_batchs_reply_outlasts_a_start_whose_run_fails_before_it_is_taken(store):
    def fail(run):
        raise OSError("Passing trouble.")

    agent = extractor(sim := simulator(batch_s=3600), store=store)
    await stop_when(lambda: sim.requests, agent.run_many(documents(2), job="invoices", max_wait_s=DAY))
    failures = await agent.replace(before_step=fail).run_many(documents(2), job="invoices", max_wait_s=DAY)
    assert [type(failure) for failure in failures] == [OSError, OSError]
    assert outputs(await agent.run_many(documents(2), job="invoices", max_wait_s=DAY)) == answers(2)
    assert len(sim.requests) == 2
    assert await charged(store) == (sim.bill, 0)
