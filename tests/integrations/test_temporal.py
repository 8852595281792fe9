"""Durable runs on a real Temporal server, with the worker in this process."""

import asyncio
import time
import traceback
from contextlib import AsyncExitStack
from dataclasses import dataclass
from unittest.mock import patch

import pytest
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from symloop import (
    Agent,
    Budget,
    ConfigError,
    Media,
    Outcome,
    ProviderError,
    SessionError,
    SymloopError,
    finish_abandoned_calls,
    tool,
)
from symloop.errors import StoreError
from symloop.metering import abandoned, pacing
from symloop.simulator import Call, Fault, Reply
from symloop.store import open_store
from symloop.temporal import DurableAgent, activity, client, workflow
from symloop.temporal.activity import LegRunner
from symloop.temporal.payloads import Payloads
from symloop.temporal.workflow import Leg, RunRequest
from tests.integrations.processes import reserve_port, until
from tests.kit import agent_on, lookup


@tool(approval=True)
async def refund(order: int) -> str:
    return "Refunded."


REFUND = Call("refund", {"order": 7})


@pytest.fixture
def make(sim, sqlite):
    return lambda **settings: agent_on(sim, **{"name": "Shop", "store": sqlite, "tools": [lookup, refund]} | settings)


@pytest.fixture
async def serve(make, temporal_address, tmp_path, monkeypatch):
    for module in (activity, client):
        monkeypatch.setattr(module, "HEARTBEAT_S", 0.1)
    async with AsyncExitStack() as workers:

        async def serve(**settings):
            durable = await DurableAgent.connect(make(**settings), temporal_address, task_queue=tmp_path.name)
            await workers.enter_async_context(durable.worker())
            return durable

        yield serve


async def history(durable, run):
    return await durable._client.get_workflow_handle(run.workflow_id).fetch_history()


async def recorded(durable, run):
    """The history's bytes. Its JSON would hide the payloads in base64."""
    return b"".join(event.SerializeToString() for event in (await history(durable, run)).events)


async def test_a_long_prompt_and_answer_never_pass_through_temporal(sim, serve, sqlite):
    durable = await serve(max_output_tokens=64_000)
    picture, answer = Media(bytes(2_500_000), "image/png"), "private answer " * 10_000
    marked = {"type": "text", "text": "private prompt", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    sim.script = [Call("lookup", {"order": 1}), answer]
    run = await durable.start([marked, picture])
    result = await run.result()
    assert (result.output, result.cost, result.session.messages[0].blocks[1]) == (answer, sim.bill, picture)
    assert sim.requests[0].body["messages"][0]["content"][0] == marked
    events = await recorded(durable, run)
    assert len(events) < 5000 and b"private" not in events
    assert await open_store(sqlite).get_documents(("session", "", run.session_id, "durable")) == [None]


async def test_decisions_come_one_by_one_from_any_process_and_count_once(sim, serve, sqlite):
    durable = await serve()
    sim.script = [Reply(calls=[REFUND, Call("refund", {"order": 8})]), "Done.", "Later."]
    started = await durable.start("Go.", session="order-7", user="ann")
    yes, no = await started.approvals()
    with pytest.raises(SessionError, match="under way"):
        await durable.start("Again.", session="order-7", user="ann")
    with pytest.raises(SessionError, match="no durable run"):
        await durable.find("order-7", user="bob")
    run = await durable.find("order-7", user="ann")
    await run.decide({yes.id: True})
    assert await run.approvals(wait=False) == (no,)
    for refused, message in ({yes.id: "No.", no.id: "No."}, "No call waits"), ({}, "at least one"):
        with pytest.raises(SessionError, match=message):
            await run.decide(refused)
    with pytest.raises(ConfigError, match="must map ids"):
        await run.decide({no.id: 1})
    await run.decide({no.id: "Too late."})
    assert await run.approvals() == ()
    assert sim.requests[1].results == ["Refunded.", "Not run: the user declined. Too late."]
    with pytest.raises(SessionError, match="has ended"):
        await run.decide({no.id: "No."})
    assert b"Too late" not in await recorded(durable, run)
    assert await open_store(sqlite).get_documents(("session", "ann", "order-7", "durable")) == [None]
    later = await durable.start("And now?", session=(await run.result()).session)
    assert [(await each.result()).output for each in (later, started)] == ["Later.", "Done."]


async def test_unanswered_approvals_time_out_within_max_steps_and_a_bounded_history(sim, serve, monkeypatch):
    monkeypatch.setattr(workflow, "MAX_HISTORY_EVENTS", 10)
    durable = await serve(max_steps=2)
    sim.script = lambda request: REFUND
    run = await durable.start("Go.", approval_timeout_s=0.01)
    result = await run.result()
    assert (result.outcome, result.output, result.steps, result.cost) == (Outcome.MAX_STEPS, None, 2, sim.bill)
    assert workflow.NO_DECISION in sim.requests[1].results[0]
    assert len((await history(durable, run)).events) < 15
    assert (await (await durable.find(run.session_id)).result()).steps == 2


async def test_temporal_adds_no_attempts_to_ours(sim, serve):
    durable = await serve()
    sim.script = lambda request: Fault.status(429, retry_after_s=1)
    run = await durable.start("Go.")
    with pytest.raises(ProviderError, match="Simulated error 429") as raised:
        await run.result()
    assert (len(sim.requests), raised.value.status, raised.value.cost) == (Agent.max_attempts, 429, 0)
    assert b"Simulated error" not in await recorded(durable, run)


async def test_long_retry_afters_are_timers_and_count_as_attempts(sim, serve, monkeypatch):
    monkeypatch.setattr(pacing, "MAX_PAUSE_S", 0.01)
    durable = await serve(max_attempts=3)
    busy, down = Fault.status(429, retry_after_s=0.02), Fault.status(529)
    sim.script = [down, busy, Call("lookup", {"order": 1}), down, busy, down, "One attempt too many."]
    run = await durable.start("Go.")
    with pytest.raises(ProviderError):
        await run.result()
    assert [request.status for request in sim.requests] == [529, 429, 200, 529, 429, 529]
    assert (await history(durable, run)).to_json().count("EVENT_TYPE_TIMER_FIRED") == 2


async def test_a_cancel_ends_the_hold_and_frees_the_session(sim, serve, sqlite):
    durable = await serve()
    sim.script = lambda request: asyncio.Future() if request.prompt == "Go." else "Done."
    run = await durable.start("Go.")
    await until(lambda: sim.requests)
    await run.cancel()
    with pytest.raises(SymloopError, match="stopped: CancelledError") as raised:
        await run.result()
    await run.cancel()
    await finish_abandoned_calls(within_s=0)  # The worker would go on waiting for the reply's usage.
    assert raised.value.uncertain_cost >= sim.bill > 0 and await open_store(sqlite).holds() == []
    assert (await (await durable.start("Again.", session=run.session_id)).result()).output == "Done."


@pytest.mark.parametrize("is_terminated", [False, True])
async def test_missed_heartbeats_spare_the_call_under_way_and_a_termination_does_not(
    sim, serve, monkeypatch, is_terminated
):
    durable, answer, checks = await serve(), asyncio.Future(), []
    sim.script = lambda request: "Done." if request.step else answer
    check = activity._is_only_thought_dead

    async def noted_check():
        checks.append(await check())
        return checks[-1]

    monkeypatch.setattr(activity, "_is_only_thought_dead", noted_check)
    run = await durable.start("Go.", heartbeat_timeout_s=0.5)
    await until(lambda: sim.requests)
    if is_terminated:
        await run._last.terminate()
        await until(lambda: abandoned._finishing)
        await finish_abandoned_calls(within_s=0)
        await until(answer.cancelled)
        with pytest.raises(SymloopError, match="stopped: TerminatedError"):
            await run.result()
    else:
        time.sleep(1)  # As a tool might that blocks the event loop.
        await until(lambda: checks)
        answer.set_result(Call("lookup", {"order": 1}))
        result = await run.result()
        assert (result.output, result.cost, result.uncertain_cost, len(sim.requests)) == ("Done.", sim.bill, 0, 2)


async def test_a_worker_on_another_store_is_named_as_the_cause(make, serve, temporal_address, tmp_path):
    await serve()
    elsewhere = open_store(f"sqlite:///{tmp_path}/other.db")
    durable = await DurableAgent.connect(make(store=elsewhere), temporal_address, task_queue=tmp_path.name)
    with pytest.raises(SymloopError, match="Check that all workers use it"):
        await (await durable.start("Go.")).result()
    await elsewhere.close()


@dataclass
class Total:
    amount: int


class Doubling(Agent):
    def take_answer(self, run, message):
        if outcome := super().take_answer(run, message):
            run.output = Total(2 * run.output.amount)
        return outcome


@pytest.mark.parametrize(("cls", "amount"), [(Agent, 4), (Doubling, 8)])
async def test_the_result_is_typed_follows_overrides_and_includes_sub_agents(sim, serve, cls, amount):
    durable = await serve(cls=cls, output_type=Total, tools=[agent_on(sim, name="Child").as_tool()])
    sim.script = [Call("Child", {"task": "Count."}), "Four.", Call("final_answer", {"amount": 4})]
    result = await (await durable.start("Go.")).result()
    assert (result.output, result.cost, result.steps) == (Total(amount), sim.bill, 2)


async def test_what_cannot_work_is_refused_before_it_starts(make, temporal_address):
    with pytest.raises(ConfigError, match="all workers share"):
        await DurableAgent.connect(make(store="memory"), temporal_address)
    with pytest.raises(ConfigError, match="needs a name"):
        await DurableAgent.connect(make(name=""), temporal_address)
    for variable, message in ("TEMPORAL_NAMESPACE", "namespace 'unknown'"), ("TEMPORAL_PROFILE", "cannot be read"):
        with patch.dict("os.environ", {variable: "unknown"}), pytest.raises(ConfigError, match=message):
            await DurableAgent.connect(make(), temporal_address)
    with pytest.raises(SymloopError, match="does not answer"):
        await DurableAgent.connect(make(), f"127.0.0.1:{reserve_port()}")
    durable = await DurableAgent.connect(make(), temporal_address)
    for prompt, options in (" ", {}), ("Go.", {"approval_timeout_s": 0}), ("Go.", {"session": ""}):
        with pytest.raises(ConfigError):
            await durable.start(prompt, **options)


# A worker can die after any of its work and before Temporal hears of it. Then the same leg comes again.


async def advance(agent, leg, prompt=None):
    if prompt:
        await Payloads(agent.compiled, leg.job.id, leg.job.session, None).put_prompt(prompt)
    return await ActivityEnvironment().run(LegRunner(agent, None).advance, leg)


def new_leg(name="run"):
    return Leg(RunRequest(name, name, None, [], None, 60, 60))


@pytest.mark.parametrize("stop", ["end_turn", "max_tokens", "refusal"])
async def test_a_repeated_leg_pays_for_nothing_however_the_run_ended(sim, make, stop):
    sim.script = [Reply("Text.", stop=stop)]
    first = await advance(make(), new_leg(), "Go.")
    assert first.outcome and await advance(make(), new_leg(), "Go.") == await advance(make(), new_leg()) == first
    assert len(sim.requests) == 1


async def test_a_repeated_leg_does_not_try_a_failed_run_again(sim, make):
    sim.script = lambda request: Fault.gateway()
    for prompt in ("Go.", None):
        with pytest.raises(ApplicationError, match="ProviderError"):
            await advance(make(), new_leg(), prompt)
    assert len(sim.requests) == Agent.max_attempts


async def test_a_store_that_fails_after_the_provider_did_brings_none_of_its_text_to_temporal(sim, make, monkeypatch):
    async def fail(*_):
        raise StoreError("The disk is full.")

    monkeypatch.setattr(Payloads, "put_error", fail)
    sim.script = [Fault.status(400)]
    with pytest.raises(ApplicationError, match="disk is full") as raised:
        await advance(make(), new_leg(), "Go.")
    assert not raised.value.non_retryable
    assert "Simulated error" not in "".join(traceback.format_exception(raised.value))


async def test_a_repeated_yes_does_not_cover_the_next_call(sim, make):
    sim.script = lambda request: Call("refund", {"order": 7}, id="same")
    paused = await advance(make(), new_leg(), "Go.")
    leg = Leg(new_leg().job, paused, dict.fromkeys(paused.approvals, True))
    again = await advance(make(), leg)
    assert await advance(make(), leg) == again and again.approvals != paused.approvals
    assert len(sim.requests) == 2


async def test_a_leg_leaves_a_session_alone_that_has_gone_on_without_it(sim, make):
    sim.script = [REFUND, "Done."]
    await advance(make(), new_leg(), "Go.")
    await make().run("Never mind.", session="run")
    with pytest.raises(Exception, match="SessionError"):
        await advance(make(), new_leg())
    assert len(sim.requests) == 2


async def test_all_workers_share_the_agents_own_pot(sim, make, sqlite):
    for name in ("first", "second"):
        await advance(make(budget=Budget(usd=1)), new_leg(name), "Go.")
    (pot,) = [balance for balance in await open_store(sqlite).balances() if balance.limit_pico]
    assert pot.spent.usd == sim.bill and len(sim.requests) == 2
