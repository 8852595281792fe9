"""What conversations have in common, under the default strategy, against the best fixed one. Bills are simulated."""

import asyncio
from itertools import cycle

import pytest

from symloop import Agent
from symloop.clock import VirtualClock
from symloop.providers import Anthropic
from symloop.simulator import Fault, Simulator
from tests.kit import MODEL_ID


def text(tag, tokens):
    return (f"{tag} " * tokens * 2)[: tokens * 4]


RULES = text("rules", 3000)


async def spaced(sim, gap_s, runs):
    for run in runs:
        await run
        await sim.clock.sleep(gap_s)


async def a_question_every_ten_minutes(sim, agent):
    await spaced(sim, 600, (agent.run(f"Question {number}") for number in range(60)))


async def a_layer_for_each_customer(sim, agent):
    jobs = (agent.replace(instructions=[RULES, f"Customer {number}"]).run("Go") for number in range(120))
    await spaced(sim, 7200, (next(jobs) for _ in range(50)))
    await spaced(sim, 5, jobs)


async def a_fan_out_after_a_quiet_spell(sim, agent):
    await spaced(sim, 7200, (agent.run(f"Question {number}") for number in range(50)))
    await asyncio.gather(*(agent.run(f"Job {number}") for number in range(50)))


async def each_prompt_six_times(sim, agent):
    await spaced(sim, 2, (agent.run(text(number // 6, 6000)) for number in range(72)))


async def forks_of_one_document(sim, agent):
    for document in range(3):
        session = (await agent.run(text(document, 6000))).session
        for number in range(25):
            await spaced(sim, 30, [agent.run(f"Question {number}", session=await agent.sessions.fork(session))])


async def instructions_that_stop_drifting(sim, agent):
    for conversation in range(12):
        session = None
        for turn in range(10):
            stamp = f"{conversation}:{turn}" if conversation < 8 else ""
            session = (await agent.replace(instructions=stamp + RULES).run(text(turn, 300), session=session)).session


async def bill(pattern, cache=None):
    sim = Simulator(lambda request: "Ok.", clock=VirtualClock(), keep_requests=False)
    await pattern(
        sim, Agent(model=Anthropic(MODEL_ID, sim.anthropic()), instructions=RULES, clock=sim.clock, cache=cache)
    )
    return float(sim.input_bill)


@pytest.mark.parametrize(
    ("pattern", "best_fixed", "cost_of_learning"),
    [
        (a_question_every_ten_minutes, "prefix:1h", 1.75),  # Three short writes show the habit.
        (a_layer_for_each_customer, "prefix", 1.02),
        (a_fan_out_after_a_quiet_spell, "prefix", 1.02),
        (each_prompt_six_times, "ladder", 1.02),
        (forks_of_one_document, "ladder", 1.02),
        (instructions_that_stop_drifting, "ladder", 1.02),
    ],
)
async def test_the_default_comes_close_to_the_best_fixed_strategy(pattern, best_fixed, cost_of_learning):
    assert await bill(pattern) <= cost_of_learning * await bill(pattern, best_fixed)


async def a_document_ahead_of_each_question(sim, agent):
    await spaced(sim, 5, (agent.run([text("document", 20_000), f"Question {number}"]) for number in range(20)))


async def a_large_middle_layer(sim, agent):
    layers = (["Be brief.", text("manual", 20_000), f"User {number}"] for number in range(20))
    await spaced(sim, 5, (agent.replace(instructions=each).run("Go") for each in layers))


@pytest.mark.parametrize("pattern", [a_document_ahead_of_each_question, a_large_middle_layer])
async def test_it_finds_a_shared_prefix_that_no_fixed_strategy_marks(pattern):
    assert await bill(pattern) < await bill(pattern, "ladder") / 5


@pytest.mark.parametrize("shares", ["the first layer", "the whole prompt"])
async def test_a_fan_out_pays_for_one_write_however_much_it_shares(shares):
    sim, large = Simulator(lambda request: "Ok.", latency_s=0.02), text("large", 9000)
    agent = Agent(model=Anthropic(MODEL_ID, sim.anthropic()), instructions=RULES)
    await agent.run("Warm up")
    if shares == "the first layer":
        await asyncio.gather(*(agent.replace(instructions=[large, f"Worker {n}"]).run("Go") for n in range(20)))
    else:
        await asyncio.gather(*(agent.run(large) for _ in range(20)))
    assert sum(request.write_tokens > 8000 for request in sim.requests) == 1


async def test_a_retry_is_not_taken_for_a_second_conversation_with_the_same_prompt():
    async def bill_with_retries(cache):
        replies = cycle([Fault.status(429), "Ok.", "Ok."])
        sim = Simulator(lambda request: next(replies), clock=VirtualClock(), keep_requests=False)
        agent = Agent(model=Anthropic(MODEL_ID, sim.anthropic()), instructions=RULES, clock=sim.clock, cache=cache)
        await spaced(sim, 5, (agent.run(text(number, 1000)) for number in range(40)))
        learned = sim.input_bill
        await spaced(sim, 5, (agent.run(text(number, 1000)) for number in range(40, 60)))
        return sim.input_bill - learned

    assert await bill_with_retries("adaptive") == await bill_with_retries("prefix")
