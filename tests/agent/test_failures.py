import asyncio
import socket

import anthropic
import pytest

from symloop import Agent, Budget, ConfigError, ProviderError, UsageError, events, finish_abandoned_calls
from symloop.metering.request import READS_ON_S
from symloop.providers import Anthropic
from symloop.simulator import Call, Fault, Reply
from tests.kit import MODEL, MODEL_ID, agent_on, looks_up, of_type


async def test_there_is_one_retry_layer_with_a_new_hold_for_each_attempt(sim):
    sim.script = lambda request: Fault.status(429, retry_after_s=7)
    seen = []
    client = sim.anthropic().with_options(max_retries=9)
    with pytest.raises(ProviderError) as raised:
        await Agent(model=Anthropic(MODEL_ID, client), clock=sim.clock, subscribers=[seen.append]).run("Hi")
    assert [request.started_at - sim.requests[0].started_at for request in sim.requests] == [0, 7, 14, 21]
    assert len({started.hold_id for started in of_type(seen, events.CallStarted)}) == 4
    assert (raised.value.status, raised.value.cost, raised.value.uncertain_cost) == (429, 0, 0)


@pytest.mark.parametrize(
    "fault",
    [Fault.status(429, error_code="enforced_spend_limit_reached"), Fault.status(429, 3600), Fault.status(401)],
    ids=["spend cap", "an hour's wait", "bad key"],
)
async def test_some_errors_are_final(sim, fault):
    sim.script = [fault]
    with pytest.raises(ProviderError):
        await agent_on(sim).run("Hi")
    assert len(sim.requests) == 1


async def test_an_error_carries_the_session_and_the_cost_so_far(sim):
    sim.script = [Call("lookup", {"order": 1}), Fault.status(403), "Done."]
    agent = agent_on(sim)
    with pytest.raises(ProviderError) as raised:
        await agent.run("Go")
    assert raised.value.cost == sim.bill > 0
    assert (await agent.resume(raised.value.session)).output == "Done."


async def test_a_prompt_that_the_provider_rejects_does_not_spoil_the_session(sim):
    agent = agent_on(sim, "claude-haiku-4-5")
    session = (await agent.run("Hi")).session
    with pytest.raises(ProviderError, match="too long"):
        await agent.run("word " * 200_000, session=session)
    assert (await agent.run("A short one", session=session)).outcome == "done"
    assert len(session.messages) == 4


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "fault",
    [Fault.gateway(), Fault.disconnect(), Fault.stream_error(), Fault.cut(), Fault.garbage(), Fault.status(504)],
    ids=lambda fault: fault.kind,
)
async def test_what_may_have_been_billed_stays_charged_as_uncertain(served, fault, streamed):
    served.script = [fault, "Whole."]
    seen = []
    agent = Agent(model=MODEL, clock=served.clock, subscribers=[seen.append])
    result = [event async for event in agent.stream("Hi")][-1].result if streamed else await agent.run("Hi")
    assert (result.output, result.cost) == ("Whole.", served.requests[1].cost)
    assert result.uncertain_cost > served.requests[0].cost
    assert len(of_type(seen, events.CallFailed)) == 1
    assert [message.text for message in result.session.messages] == ["Hi", "Whole."]


async def test_silence_times_out_and_partial_usage_narrows_only_the_input_side(sim):
    sim.script = [Fault.silence(), "Whole."]
    agent = agent_on(sim)
    agent.model = Anthropic(MODEL_ID, sim.anthropic().with_options(timeout=0.05))
    seen = [event async for event in agent.stream("Hi")]
    (failed,) = of_type(seen, events.CallFailed)
    assert (failed.kind, seen[-1].result.output) == ("timeout", "Whole.")
    assert failed.uncertain.tokens == sim.requests[0].input_tokens + agent.max_output_tokens


@pytest.mark.parametrize("own_client", [False, True])
async def test_a_failure_to_connect_costs_nothing(sim, monkeypatch, own_client):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{unlistening.getsockname()[1]}")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
        model = Anthropic(MODEL_ID, anthropic.AsyncAnthropic()) if own_client else MODEL
        with pytest.raises(ProviderError) as raised:
            await Agent(model=model, clock=sim.clock).run("Hi")
    assert (raised.value.kind, raised.value.uncertain_cost) == ("connection", 0)


async def test_a_missing_key_says_so_and_costs_nothing():
    keyless = anthropic.AsyncAnthropic(base_url="http://127.0.0.1:9")
    with pytest.raises(ProviderError, match="ANTHROPIC_API_KEY") as raised:
        await Agent(model=Anthropic(MODEL_ID, keyless)).run("Hi")
    assert raised.value.uncertain_cost == 0


def test_a_sync_client_is_refused():
    with pytest.raises(ConfigError, match="async"):
        Anthropic(MODEL_ID, anthropic.Anthropic(api_key="key"))


@pytest.mark.parametrize("usage", [None, {"input_tokens": 0, "output_tokens": 0}])
async def test_missing_usage_leaves_the_hold_charged(sim, usage):
    sim.script = [Reply("Hello.", usage=usage)]
    seen = []
    result = await agent_on(sim, subscribers=[seen.append]).run("Hi")
    assert (result.output, result.cost) == ("Hello.", 0)
    assert result.uncertain_cost == of_type(seen, events.CallStarted)[0].held.usd > sim.bill


async def test_invalid_usage_leaves_the_hold_charged_and_runs_no_tool(sim):
    sim.script = [Reply(calls=[Call("lookup", {"order": 1})], usage={"input_tokens": -5, "output_tokens": 1})]
    seen = []
    with pytest.raises(UsageError) as raised:
        await agent_on(sim, subscribers=[seen.append]).run("Hi")
    assert raised.value.uncertain_cost > sim.bill
    assert not of_type(seen, events.ToolStarted)
    assert not raised.value.session.open_calls


async def test_the_observer_sees_usage_before_settlement_and_cannot_stop_it(sim):
    seen = []

    def observer(provider, model, usage):
        seen.append((provider, model, usage))
        raise RuntimeError

    result = await agent_on(sim, on_usage=observer, subscribers=[seen.append]).run("Hi", budget=Budget(usd=1))
    observed, finished = seen[-3:-1]
    assert observed == ("anthropic", MODEL_ID, finished.usage)
    assert finished.balances[0].spent.usd == result.cost == sim.bill


async def balance_of(agent, budget):
    seen = [event async for event in agent.stream("Hi", budget=budget)]
    return of_type(seen, events.CallFinished)[-1].balances[0]


@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
async def test_every_hold_ends_when_a_stream_is_left(sim, how):
    sim.script = [Fault.silence("Some text")]
    agent, budget, failed = agent_on(sim), Budget(usd=1), asyncio.Event()
    agent.subscribers = [lambda event: isinstance(event, events.RunFailed) and failed.set()]

    async def consume():
        stream = agent.stream("Hi", budget=budget)
        async for event in stream:
            if isinstance(event, events.TextDelta):
                if how == "cancel":
                    asyncio.current_task().cancel()
                    continue
                if how == "close":
                    await stream.aclose()
                break

    await asyncio.wait([asyncio.create_task(consume())])
    await failed.wait()
    await sim.clock.sleep(READS_ON_S)
    await finish_abandoned_calls(within_s=60)
    balance = await balance_of(agent, budget)
    assert balance.held.pico == 0
    assert balance.uncertain.usd > sim.requests[0].cost


async def test_nothing_more_is_paid_for_a_consumer_that_has_stopped_reading(sim):
    sim.script = looks_up(20)
    stream = agent_on(sim).stream("Go")
    while not isinstance(await anext(stream), events.ToolFinished):
        pass
    for _ in range(200):
        await asyncio.sleep(0)
    assert len(sim.requests) == 1
    await stream.aclose()
