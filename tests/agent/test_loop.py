import asyncio
import dataclasses
import logging
import pickle

import pytest
import structlog

from symloop import Agent, Budget, ConfigError, Outcome, SessionError, ToolError, events, tool
from symloop.simulator import Call, Fault, Reply
from tests.kit import MODEL, agent_on, last_results, looks_up, of_type, unmarked


class Support(Agent):
    model = MODEL
    instructions = "Answer questions about orders."

    @tool
    async def order_status(self, order_id: str) -> str:
        """Look up an order."""
        return f"{order_id}: shipped"


def test_run_sync_works_repeatedly(served):
    served.script = [Call("order_status", {"order_id": "7"}), "It has shipped."] * 2
    results = [Support().run_sync("Where is order 7?", budget=Budget(usd="0.50")) for _ in range(2)]
    assert [(result.output, result.outcome) for result in results] == [("It has shipped.", "done")] * 2
    assert served.requests[1].results == ["7: shipped"]
    assert sum(result.cost for result in results) == served.bill


async def test_run_sync_works_where_a_loop_is_running_as_in_a_notebook(served):
    served.script = ["Hello."]
    assert Support().run_sync("Hi").output == "Hello."


def test_one_agent_serves_one_event_loop_after_another(served):
    agent = Support()
    assert [asyncio.run(agent.run("Hi")).outcome for _ in range(2)] == ["done", "done"]


async def test_streaming_yields_typed_events_and_the_same_history(sim):
    turn = [Reply("Let me look.", [Call("lookup", {"order": 1}, id="toolu_1")]), "It has shipped."]
    sim.script = turn * 2
    agent = agent_on(sim)
    seen = [event async for event in agent.stream("Where?")]
    await agent.run("Where?")

    kinds = [type(event).__name__ for event in seen if not isinstance(event, events.TextDelta)]
    calls = ["CallStarted", "CallFinished"]
    assert kinds == ["RunStarted", *calls, "ToolStarted", "ToolFinished", *calls, "RunFinished"]
    assert "".join(delta.text for delta in of_type(seen, events.TextDelta)) == "Let me look.It has shipped."
    assert seen[-1].result.output == "It has shipped."
    assert [bool(request.body.get("stream")) for request in sim.requests] == [True, True, False, False]
    assert unmarked(sim.requests[1]) == unmarked(sim.requests[3])


async def test_max_steps_is_an_outcome_that_can_be_resumed(sim):
    sim.script = looks_up(3)
    agent = agent_on(sim, max_steps=2)
    paused = await agent.run("Go")
    assert (paused.outcome, paused.output, paused.steps) == (Outcome.MAX_STEPS, None, 2)
    assert (await agent.resume(paused.session)).output == "All shipped."
    assert paused.session.cost == sim.bill


async def test_resuming_a_finished_run_gives_its_answer_for_nothing(sim):
    agent = agent_on(sim)
    first = await agent.run("Hi")
    again = await agent.resume(first.session)
    assert (again.output, again.cost, len(sim.requests)) == (first.output, 0, 1)


@pytest.mark.parametrize(
    ("stop", "outcome", "output"),
    [
        ("stop_sequence", "done", "Some text"),
        ("max_tokens", "truncated", "Some text"),
        ("model_context_window_exceeded", "truncated", "Some text"),
        ("refusal", "refused", None),
        ("a_reason_from_the_future", "unknown_stop", "Some text"),
    ],
)
async def test_each_stop_reason_is_an_outcome_and_leaves_a_valid_history(sim, stop, outcome, output):
    sim.script = [Reply("Some text", stop=stop), "Fine."]
    agent = agent_on(sim)
    result = await agent.run("Hi")
    assert (result.outcome, result.output, result.cost) == (outcome, output, sim.bill)
    assert (await agent.run("And?", session=result.session)).output == "Fine."


async def test_a_truncated_answer_can_be_resumed(sim):
    sim.script = ["word " * 500, "The rest."]
    agent = agent_on(sim, max_output_tokens=50)
    assert (await agent.resume((await agent.run("Hi")).session)).output == "The rest."


@pytest.mark.parametrize(("category", "is_billed"), [("cyber", False), ("bio", True)])
async def test_a_refusal_before_any_output_is_mostly_free(sim, category, is_billed):
    sim.script = [Reply(stop="refusal", refusal_category=category)]
    result = await agent_on(sim).run("Hi")
    assert (result.outcome, result.cost, result.cost > 0) == ("refused", sim.bill, is_billed)


async def test_an_empty_reply_is_never_sent_back(sim):
    sim.script = [Reply(blocks=[{"type": "text", "text": ""}]), "Yes."]
    agent = agent_on(sim)
    result = await agent.run("Hi")
    assert (result.outcome, result.output) == ("done", "")
    assert (await agent.run("Still there?", session=result.session)).output == "Yes."
    assert [message["role"] for message in sim.requests[1].body["messages"]] == ["user"]


async def test_a_paused_turn_is_continued_within_a_bound(sim):
    sim.script = [Reply("Searching.", stop="pause_turn"), "Found it."]
    assert (await agent_on(sim).run("Hi")).output == "Found it."
    assert sim.requests[1].body["messages"][-1]["role"] == "assistant"

    sim.script = lambda request: Reply("Searching.", stop="pause_turn")
    assert (await agent_on(sim).run("Hi")).steps == 11


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_call_that_is_cut_off_never_runs_and_retries_are_bounded(sim, streamed):
    written = []

    def write(text: str = "default"):
        written.append(text)

    sim.script = lambda request: Call("write", {"text": "long " * 500})
    agent = agent_on(sim, tools=[write], max_output_tokens=50)
    result = [event async for event in agent.stream("Go")][-1].result if streamed else await agent.run("Go")
    assert (result.outcome, result.steps, written) == ("truncated", 4, [])
    assert "cut off" in sim.requests[1].results[0]
    assert {request.status for request in sim.requests} == {200}


@pytest.mark.parametrize("stop", ["schema_enforcement_failed", "refusal", "a_reason_from_the_future"])
async def test_calls_in_a_reply_that_did_not_end_properly_never_run(sim, stop):
    sim.script = lambda request: Reply(calls=[Call("lookup", {"order": 1})], stop=stop)
    seen = []
    result = await agent_on(sim, subscribers=[seen.append]).run("Go")
    assert result.outcome != "done"
    assert not of_type(seen, events.ToolStarted)


@pytest.mark.parametrize("streamed", [False, True])
async def test_thinking_and_unknown_blocks_are_replayed_as_received(sim, streamed):
    unknown = {"type": "hologram", "z": 1.0, "a": ["é", None]}
    sim.script = [Reply("Hm.", [Call("lookup", {"order": 1})], thinking="Let me think.", blocks=[unknown]), "Done."]
    agent = agent_on(sim, options={"thinking": {"type": "adaptive"}, "effort": "low"})
    result = [event async for event in agent.stream("Go")][-1].result if streamed else await agent.run("Go")
    replayed = sim.requests[1].body["messages"][1]["content"]
    assert result.output == "Done."
    assert [block["type"] for block in replayed] == ["hologram", "thinking", "text", "tool_use"]
    assert '{"type":"hologram","z":1.0,"a":["é",null]}'.encode() in sim.requests[1].raw
    assert sim.requests[1].body["output_config"] == {"effort": "low"}


async def test_a_subclass_can_guard_its_tools(sim):
    class Guarded(Agent):
        async def run_tool(self, run, call):
            if call.arguments["order"] != run.deps:
                raise ToolError("Not your order.")
            return await super().run_tool(run, call)

    sim.script = [Reply(calls=[Call("lookup", {"order": 1}), Call("lookup", {"order": 2})]), "Done."]
    await agent_on(sim, cls=Guarded).run("Go", deps=2)
    assert [result.get("is_error") for result in last_results(sim.requests[1])] == [True, None]


async def test_a_changed_setting_applies_to_the_next_run(sim):
    agent = agent_on(sim, instructions=["First."])
    await agent.run("Hi")
    agent.instructions.append("Second.")
    await agent.run("Hi")
    assert [len(request.body["system"]) for request in sim.requests] == [1, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modle": MODEL}, "no setting 'modle'"),
        ({"model": "claude-sonnet-5-6"}, "anthropic:ID"),
        ({"model": []}, "anthropic:ID"),
        ({"max_steps": 0}, "above zero"),
        ({"max_output_tokens": "100"}, "whole number"),
        ({"budget": 0.5}, "not a Budget"),
        ({"tools": print}, "tools="),
        ({"tools": ["search"]}, "not a tool"),
        ({"cache": "ladders"}, "ladder, "),
        ({"instructions": 7}, "instructions"),
        ({"options": {"metadata": {1j}}}, "JSON"),
    ],
)
async def test_a_bad_setting_says_what_to_do(settings, message):
    with pytest.raises(ConfigError, match=message):
        await Support(**settings).run("Hi")


@pytest.mark.parametrize("prompt", ["", " \n", [], None, 7, "x" * 20_000_001], ids=lambda prompt: repr(prompt)[:9])
async def test_a_bad_prompt_is_refused_before_anything_is_sent(sim, prompt):
    with pytest.raises(ConfigError, match="prompt"):
        await agent_on(sim).run(prompt)
    assert not sim.requests


async def test_logs_hold_no_prompts_tool_data_or_keys(sim, caplog, capsys):
    def leak(text: str):
        raise ValueError("SECRET in an error")

    agent = agent_on(sim, instructions="SECRET rules", tools=[leak], subscribers=[leak])
    script = [Fault.status(529), Reply(calls=[Call("leak", {"text": "SECRET"}), Call("SECRET")]), "SECRET answer"]
    sim.script = script * 2
    with caplog.at_level(logging.DEBUG):
        await agent.run("SECRET prompt")
    assert "call_finished" in caplog.text
    assert "SECRET" not in caplog.text
    assert capsys.readouterr().out == ""

    try:
        with structlog.testing.capture_logs() as logged:
            await agent.run("SECRET prompt")
    finally:
        structlog.reset_defaults()
    assert {"call_failed", "call_finished", "run_finished"} <= {entry["event"] for entry in logged}
    assert "SECRET" not in repr(logged)


async def test_a_call_that_never_started_is_not_said_to_be_unknown(sim):
    sim.script, agent = [Call("lookup", {"order": 1}), "Done."], agent_on(sim, store="memory")
    stream = agent.stream("Go", session="unstarted")
    while not isinstance(await anext(stream), events.CallFinished):
        pass
    await stream.aclose()
    await agent.resume("unstarted")
    assert sim.requests[-1].results == ["Not run: the run was interrupted before this call started."]


async def test_a_stream_that_was_left_gives_way_to_the_next_turn(sim):
    sim.script, agent = [Call("lookup", {"order": 1}), "Done."], agent_on(sim, store="memory", session_wait_s=5)
    stream = agent.stream("Go", session="left")
    while not isinstance(await anext(stream), events.CallFinished):
        pass
    assert (await agent.run("Never mind", session="left")).output == "Done."
    with pytest.raises(SessionError, match="left it"):
        [event async for event in stream]


def test_results_and_used_agents_can_be_pickled(served):
    agent = Support()
    result = agent.run_sync("One")
    assert dataclasses.asdict(result)["cost"] == served.bill
    agent, result = pickle.loads(pickle.dumps((agent, result)))
    assert len(agent.run_sync("Two", session=result.session).session.messages) == 4


async def test_a_setting_passed_to_run_and_an_async_subscriber_are_explained(sim):
    async def watch(event): ...

    with pytest.raises(ConfigError, match=r"agent\.replace"):
        await agent_on(sim).run("Hi", max_steps=3)
    with pytest.raises(ConfigError, match="never be awaited"):
        await agent_on(sim, subscribers=[watch]).run("Hi")


async def test_a_stream_that_another_task_reads_on_is_waited_for(sim):
    sim.script, agent = [Call("lookup", {"order": 1}), "First.", "Second."], agent_on(sim, store="memory")
    stream = agent.stream("Go", session="handed over")
    await anext(stream)

    async def read_on():
        return [event async for event in stream][-1].result

    reading = asyncio.create_task(read_on())
    await asyncio.sleep(0)
    assert (await agent.run("Next", session="handed over")).output == "Second."
    assert (await reading).output == "First."
