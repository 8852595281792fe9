import pytest

from symloop import Media, ProviderError, events
from symloop.providers import Wrapper
from symloop.runtime.compaction import INSTRUCTION
from symloop.simulator import Call, Fault, Reply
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


async def test_a_low_output_limit_does_not_cut_the_summary_off(sim):
    sim.script = working(40, "We looked up many orders. " * 200)
    result = await agent_on(sim, compact_at_tokens=9000, max_output_tokens=500).run("Go")
    assert len(result.session.messages) < 82
    assert result.session.full_output(result.session.messages[2].results[0].call_id).startswith("Order")


async def test_it_compacts_when_the_provider_says_that_the_request_is_too_long(sim):
    work, too_long = working(40), Fault.status(400, error_code="context_length_exceeded")
    sim.script = lambda request: too_long if request.step == 30 else work(request)
    assert (await agent_on(sim).run("Go")).output == "Done."
    assert len(summaries(sim)) == 1


async def test_results_too_dense_for_the_window_are_cut_until_they_fit(sim, sqlite):
    def lookup(order: int):
        return "漢字" * 25_000

    sim.script = [Reply(calls=[Call("lookup", {"order": order}) for order in range(20)]), "Done.", "Again."]
    agent = agent_on(sim, "claude-haiku-4-5", tools=[lookup], store=sqlite)
    assert (await agent.run("Go", session="s")).output == "Done."
    assert [request.status for request in sim.requests] == [200, 400, 200]
    loaded = await agent.sessions.get("s")
    assert len(loaded.messages[2].results[0].text) < 6000
    assert loaded.full_output(loaded.messages[2].results[0].call_id) == "漢字" * 25_000


@pytest.mark.parametrize("complaint", ["Could not process image", "No such inference profile. See the documentation."])
async def test_an_image_is_left_out_only_when_the_provider_blames_it(sim, complaint):
    def lookup(order: int):
        return ["The label:", Media(b"not a picture", "image/png")]

    class Picky(Wrapper):
        async def send(self, request, progress):
            if b'"type":"image"' in request.body:
                raise ProviderError(complaint, status=400, maybe_billed=False)
            return await super().send(request, progress)

    sim.script, agent = [Call("lookup", {"order": 1}), "Done."], agent_on(sim, tools=[lookup])
    agent = agent.replace(model=Picky(agent.model))
    if "image" in complaint:
        assert (await agent.run("Go")).output == "Done."
        assert sim.requests[-1].results[0].startswith("The label:\n[The provider did not accept")
    else:
        with pytest.raises(ProviderError) as failure:
            await agent.run("Go")
        assert isinstance(failure.value.session.messages[-1].results[0].content[1], Media)


async def test_a_prompt_that_is_too_long_is_withdrawn_and_the_results_before_it_stay_whole(sim):
    def lookup(order: int):
        return ["x" * 30_000, Media(b"picture", "image/png")]

    sim.script, agent = [Call("lookup", {"order": 1})], agent_on(sim, "claude-haiku-4-5", tools=[lookup], max_steps=1)
    session = (await agent.run("Go")).session
    before = list(session.messages)
    with pytest.raises(ProviderError):
        await agent.run("word " * 200_000, session=session)
    assert session.messages == before


async def test_a_summary_that_is_itself_too_long_does_not_stop_the_run(sim):
    sim.script = working(40, Fault.status(413))
    assert (await agent_on(sim, compact_at_tokens=9000).run("Go")).output == "Done."
    assert len(summaries(sim)) == 1
