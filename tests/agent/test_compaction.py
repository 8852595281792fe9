import pytest

from symloop import events
from symloop.runtime.compaction import INSTRUCTION
from symloop.simulator import Call, Reply
from tests.kit import agent_on, of_type, unmarked


def working(steps, summary="We looked up many orders."):
    remaining = iter(range(steps))

    def script(request):
        if request.prompt == INSTRUCTION:
            return summary
        order = next(remaining, None)
        return "Done." if order is None else Reply(calls=[Call("lookup", {"order": order})], thinking="Next one.")

    return script


def summaries(sim):
    return [index for index, request in enumerate(sim.requests) if request.prompt == INSTRUCTION]


@pytest.mark.parametrize("cache", [None, "ladder", "automatic"])
async def test_the_summary_request_is_the_last_plus_one_instruction_and_writes_nothing(sim, sqlite, cache):
    sim.script = working(40)
    seen = []
    options = {"thinking": {"type": "adaptive"}}
    agent = agent_on(sim, compact_at_tokens=9000, options=options, store=sqlite, cache=cache, subscribers=[seen.append])
    result = await agent.run("Go", session="s")
    assert (result.output, result.cost, result.session.cost) == ("Done.", sim.bill, sim.bill)

    (at,) = summaries(sim)
    last, summary, after = sim.requests[at - 1 : at + 2]
    expected = unmarked(last)
    expected[-1]["content"].append({"type": "text", "text": INSTRUCTION})
    assert unmarked(summary) == expected
    assert (summary.read_tokens, summary.write_tokens) == (last.read_tokens + last.write_tokens, 0)
    assert "We looked up many orders." in after.prompt
    assert after.results == [f"Order {at - 1} has shipped. " * 40]
    assert after.input_tokens < last.input_tokens / 3
    assert [epoch.reason for epoch in of_type(seen, events.EpochStarted)] == ["compaction"]
    assert len(await agent.sessions.transcript("s")) == 82


async def test_by_default_it_compacts_before_the_window_fills(sim):
    def lookup(order: int):
        return f"{order} " + "x" * 48_000

    sim.script = working(20)
    assert (await agent_on(sim, "claude-haiku-4-5", tools=[lookup]).run("Go")).output == "Done."
    assert len(summaries(sim)) == 1


async def test_off_covers_summaries(sim):
    sim.script = working(40)
    await agent_on(sim, compact_at_tokens=9000).run("Go", cache="off")
    assert summaries(sim)
    assert not any(request.markers for request in sim.requests)


@pytest.mark.parametrize("summary", [Call("lookup", {"order": 0}), Reply("Half a", stop="max_tokens"), Reply()])
async def test_a_failed_summary_loses_nothing_and_is_not_tried_for_ever(sim, summary):
    sim.script = working(40, summary)
    result = await agent_on(sim, compact_at_tokens=9000).run("Go")
    assert (result.output, len(result.session.messages), len(summaries(sim))) == ("Done.", 82, 3)


async def test_what_is_kept_in_memory_stays_bounded(sim, sqlite):
    sim.script = working(200)
    agent = agent_on(sim, compact_at_tokens=5000, max_steps=1000, store=sqlite)
    session = (await agent.run("Go")).session
    assert len(session.log) < 60
    assert len(await agent.sessions.transcript(session)) == 402
