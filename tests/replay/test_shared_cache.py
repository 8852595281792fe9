"""Replay of stored sessions, against what the simulator billed for them."""

import asyncio
import random

import pytest

from symloop import Agent, tool
from symloop.clock import VirtualClock
from symloop.providers import Anthropic
from symloop.replay import replay
from symloop.replay.export import to_trace
from symloop.simulator import Call, Simulator
from tests.cache.test_sharing import RULES, text
from tests.kit import MODEL_ID


@tool
def read(page: int) -> str:
    """Read a page."""
    return text(page, 1500)


async def chats_on_one_prompt(agent):
    for number in range(20):
        first = await agent.run(f"Question {number}")
        yield (await agent.run("And then?", session=first.session)).session


async def chats_on_their_own_prompts(agent):
    for number in range(10):
        first = await (own := agent.replace(instructions=text(number, 3000))).run("Question")
        yield (await own.run("And then?", session=first.session)).session


async def a_layer_for_each_customer(agent):
    for number in range(20):
        yield (await agent.replace(instructions=[RULES, f"Customer {number}"]).run("Go")).session


async def a_document_ahead_of_each_question(agent):
    for number in range(20):
        yield (await agent.run([text("document", 9000), f"Question {number}"])).session


async def a_fan_out(agent):
    for result in await asyncio.gather(*(agent.run(f"Job {number}") for number in range(20))):
        yield result.session


async def forks_of_one_session(agent):
    yield (parent := (await agent.run(text("document", 9000))).session)
    for number in range(10):
        yield (await agent.run(f"Question {number}", session=await agent.sessions.fork(parent))).session


async def a_trimmed_run(agent):
    yield (await agent.replace(tools=[read], trim=True, max_steps=70).run("Read")).session


def answer(request):
    return Call("read", {"page": request.step}) if request.prompt == "Read" and request.step < 60 else "Ok."


async def record(pattern, gap_s=20):
    sim, traces = Simulator(answer, clock=VirtualClock()), []
    async for session in pattern(
        Agent(model=Anthropic(MODEL_ID, sim.anthropic()), instructions=RULES, clock=sim.clock)
    ):
        traces.append(to_trace(session.id, session.log))
        await sim.clock.sleep(gap_s)
    return sim, traces


@pytest.mark.parametrize(
    ("pattern", "gap_s"),
    [
        (chats_on_one_prompt, 20),
        (chats_on_one_prompt, 900),
        (chats_on_their_own_prompts, 20),
        (a_layer_for_each_customer, 20),
        (a_document_ahead_of_each_question, 20),
        (a_fan_out, 0),
        (forks_of_one_session, 20),
        (a_trimmed_run, 0),
    ],
)
async def test_replay_gives_the_bill_that_the_sessions_had(pattern, gap_s):
    sim, traces = await record(pattern, gap_s)
    result = replay(traces, strategies=["adaptive"], closed=True).to_json()
    assert result["observed"] == {"requests": len(sim.requests), "input_usd": pytest.approx(float(sim.input_bill))}
    assert result["strategies"]["adaptive"]["input_usd"] == pytest.approx(float(sim.input_bill), rel=0.05)


async def test_the_order_of_timed_traces_does_not_matter_and_untimed_ones_are_said_to_be_alone():
    _, traces = await record(chats_on_one_prompt)
    timed, shuffled = replay(traces), replay(random.Random(0).sample(traces, len(traces)))
    untimed = replay([trace | {"started_at": None} for trace in traces])
    assert timed.to_json() == shuffled.to_json()
    assert timed.bills["adaptive"].pico < timed.bills["off"].pico / 4
    assert untimed.bills["ladder"].pico > 4 * timed.bills["ladder"].pico
    assert ["cold and alone" in " ".join(each.conditions) for each in (timed, untimed)] == [False, True]


async def test_a_short_prompt_leaves_no_digest_to_guess_it_by():
    _, traces = await record(chats_on_one_prompt)
    assert not any("block_ids" in step for trace in traces for step in trace["steps"])
