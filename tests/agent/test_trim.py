"""A long run with `trim=True`, tools that load late, and changes of instructions or tools that keep the cache."""

import json
import re
from decimal import Decimal

import pytest

from symloop import Agent, Budget, Session, events, tool
from symloop.clock import VirtualClock
from symloop.messages import Text, ToolResult
from symloop.providers import Anthropic, OpenAI, OpenAIChat
from symloop.runtime.compaction import INSTRUCTION
from symloop.session import Edited, Replacement
from symloop.simulator import Call, Fault, Reply, Simulator
from tests.kit import LONG_INSTRUCTIONS, MODEL_ID, agent_on, looks_up, lookup, of_type

PROVIDERS = {
    "anthropic": lambda sim: Anthropic(MODEL_ID, sim.anthropic()),
    "openai": lambda sim: OpenAI("gpt-6.2-sol", sim.openai()),
    "openai-chat": lambda sim: OpenAIChat("gpt-6-sol", sim.openai()),
}


async def read(page: int, notes: str = ""):
    """Read a page."""
    return f"Page {page:04}. " * 545


def reads(pages, **extra):
    def script(request):
        if request.prompt == INSTRUCTION:
            return "A summary."
        read_so_far.append(request)
        return (
            Reply(calls=[Call("read", {"page": len(read_so_far), **extra})], thinking="Next.")
            if is_early()
            else "Done."
        )

    def is_early():
        return len(read_so_far) <= pages

    read_so_far = []
    return script


def reader_on(sim, protocol="anthropic", **settings):
    defaults = {"instructions": LONG_INSTRUCTIONS, "tools": [read], "trim": True, "max_steps": 1000}
    return Agent(model=PROVIDERS[protocol](sim), clock=sim.clock, **defaults | settings)


@pytest.mark.parametrize("protocol", PROVIDERS)
async def test_old_results_become_stubs_and_the_last_ten_turns_never_do(sim, protocol):
    sim.script, seen = reads(36, notes="A long argument. " * 100), []
    options = {"anthropic": {"thinking": {"type": "adaptive"}}}
    result = await reader_on(sim, protocol, options=options, subscribers=[seen.append]).run("Go")
    assert (result.outcome, result.cost) == ("done", sim.bill)
    assert [request.error for request in sim.requests if request.error] == []
    for step, request in enumerate(sim.requests):
        assert all(f"Page {page:04}".encode() in request.raw for page in range(max(1, step - 9), step + 1))
    assert b"Page 0001" not in sim.requests[-1].raw
    assert sim.requests[-1].raw.count(b"A long argument. " * 100) < 30
    assert {miss.cause for miss in result.misses} == {"cleared"}
    assert 0 < len(of_type(seen, events.HistoryEdited)) < 5


async def test_a_clearing_survives_a_reload_and_the_transcript_keeps_the_text(sim, sqlite):
    sim.script = reads(36)
    session = (await reader_on(sim, store=sqlite).run("Go", session="s")).session
    copy = Session.from_json(session.to_json())
    assert list(copy.messages) == list((await reader_on(sim, store=sqlite).sessions.get("s")).messages)
    await reader_on(sim).run("And now?", session=copy)
    before, after = sim.requests[-2:]
    assert after.read_tokens == before.read_tokens + before.write_tokens
    transcript = await reader_on(sim, store=sqlite).sessions.transcript("s")
    assert transcript[2].results[0].text == await read(1)


@pytest.mark.parametrize("is_summarised", [False, True])
async def test_the_model_gets_back_what_a_stub_names(sim, sqlite, is_summarised):
    sim.script, agent = reads(36, notes="A long argument. " * 100), reader_on(sim, store=sqlite)
    await agent.run("Go", session="s")
    call_id = re.search(rb"recall_cleared with id (\S+) has them", sim.requests[-1].raw)[1].decode()
    calls = [Call("recall_cleared", {"id": call_id, "part": part}) for part in ("result", "arguments")]
    sim.script = [*["A summary."] * is_summarised, Reply(calls=[*calls, Call("recall_cleared", {"id": "x"})]), "Done."]
    await agent.replace(compact_at_tokens=10_000 if is_summarised else None).run("Page 1?", session="s")
    text, arguments, unknown = sim.requests[-1].results
    assert (text, json.loads(arguments)) == (await read(1), {"page": 1, "notes": "A long argument. " * 100})
    assert "Nothing is kept" in unknown


@pytest.mark.parametrize("pages_before_the_edit", [1, 36])
async def test_what_the_caller_took_out_of_the_history_cannot_be_recalled(sim, pages_before_the_edit):
    sim.script, agent = reads(pages_before_the_edit), reader_on(sim)
    session = (await agent.run("Go")).session
    call_id = session.messages[2].results[0].call_id
    session.append(Edited("privacy", (Replacement(2, 0, (ToolResult(call_id, (Text("Removed."),)),)),)))
    sim.script = [Call("recall_cleared", {"id": call_id}), "Done."]
    await agent.run("Page 1?", session=session)
    assert "Nothing is kept" in sim.requests[-1].results[0]
    assert b"Page 0001" not in sim.requests[-1].raw


async def test_a_cold_cache_is_cleared_at_once(sim):
    sim.script, agent = reads(13), reader_on(sim)
    session = (await agent.run("Go")).session
    assert b"Page 0001" in sim.requests[-1].raw
    sim.clock.advance(2 * 3600)
    await agent.run("And now?", session=session)
    assert b"Page 0001" not in sim.requests[-1].raw


@pytest.mark.parametrize("trim", [True, False])
async def test_a_dearer_tier_is_avoided_by_a_summary_or_else_named(sim, trim):
    def lookup(order: int):
        return "word " * 9000

    script = looks_up(11)
    sim.script = lambda request: "A summary." if request.prompt == INSTRUCTION else script(request)
    result = await agent_on(sim, "claude-haiku-5-5", tools=[lookup], trim=trim, max_steps=12).run("Go")
    assert (max(request.input_tokens for request in sim.requests) <= 100_000) is trim
    assert ("long_context_tier" in [notice.code for notice in result.notices]) is not trim


def catalogue(defer):
    def made(number):
        def look(query: str, limit: int = 10):
            return f"Shelf {number} has it."

        return tool(look, name=f"shelf_{number}", description=f"Searches shelf {number}. " * 25, defer=defer)

    return [lookup, *map(made, range(150))]


@pytest.mark.parametrize("protocol", ["anthropic", "openai"])
async def test_deferred_tools_halve_the_bill_and_can_be_found_under_a_budget(protocol):
    async def bill(defer):
        script = [*(Call("lookup", {"order": order}) for order in range(6)), Call("shelf_77", {"query": "x"}), "Done."]
        sim, seen = Simulator(script, VirtualClock()), []
        agent = reader_on(sim, protocol, tools=catalogue(defer), trim=False, subscribers=[seen.append])
        result = await agent.run("Go", budget=Budget(usd=5))
        assert (sim.requests[-1].results, result.cost, result.misses) == (["Shelf 77 has it."], sim.bill, ())
        assert not of_type(seen, events.HoldExceeded)
        return sim.bill

    assert await bill(defer=True) <= await bill(defer=False) * Decimal("0.5")


async def test_where_there_is_no_tool_search_deferred_tools_are_declared_with_a_notice(sim):
    result = await reader_on(sim, "openai-chat", tools=catalogue(True)[:5], trim=False).run("Hi")
    assert len(sim.requests[0].tools) == 5
    assert "no_tool_search" in [notice.code for notice in result.notices]


def refund(order: int):
    """Refund an order."""
    return "Refunded."


@pytest.mark.parametrize("protocol", ["anthropic", "openai"])
async def test_changed_instructions_and_tools_are_appended_and_keep_the_cache(sim, protocol):
    ran, seen = [], []

    def erase():
        ran.append("erase")

    async def turn(session, **settings):
        agent = reader_on(sim, protocol, trim=False, subscribers=[seen.append], **settings)
        return Session.from_json((await agent.run("Go on.", session=session)).session.to_json())

    sim.script = [
        *(Call("lookup", {"order": 1}), "One."),
        *(Call("refund", {"order": 1}), Call("erase"), "Two."),
        *("Three.", "Four."),
    ]
    session = await turn(None, tools=[lookup, erase])
    changed = {"tools": [lookup, refund], "instructions": [LONG_INSTRUCTIONS, "Answer in French."]}
    session = await turn(await turn(session, **changed), **changed)
    await turn(session, tools=[lookup, erase])

    assert [request.read_tokens for request in sim.requests[1:]] == [
        request.read_tokens + request.write_tokens for request in sim.requests[:-1]
    ]
    assert [request.raw.count(b"Answer in French.") for request in sim.requests] == [0, 0, 1, 1, 1, 1, 1]
    assert (sim.requests[3].results, ran, of_type(seen, events.EpochStarted)) == (["Refunded."], [], [])


@pytest.mark.parametrize("why", ["the model cannot", "the cache is cold", "a small layer after a large one"])
async def test_a_change_starts_a_new_epoch_where_appending_is_impossible_or_dearer(sim, why):
    seen, model_id = [], "claude-sonnet-4-6" if why == "the model cannot" else MODEL_ID
    stable = [LONG_INSTRUCTIONS] if why == "a small layer after a large one" else []
    layer = "" if stable else LONG_INSTRUCTIONS
    session = (await agent_on(sim, model_id, instructions=[*stable, f"{layer}Be brief."]).run("Hi")).session
    sim.clock.advance(7200 if why == "the cache is cold" else 1)
    agent = agent_on(sim, model_id, instructions=[*stable, f"{layer}Be kind."], subscribers=[seen.append])
    await agent.run("Again", session=session)
    assert [event.reason for event in of_type(seen, events.EpochStarted)] == ["prefix"]
    assert b"Be brief." not in sim.requests[-1].raw


@pytest.mark.parametrize("objection", ['messages: Unexpected role "system".', "invalid beta flag"])
async def test_an_endpoint_that_refuses_an_appended_change_gets_a_new_epoch_from_then_on(sim, objection):
    def script(request):
        has_change = any(message["role"] == "system" for message in request.body["messages"])
        return Fault.status(400, message=objection) if has_change else "Fine."

    sim.script, model, session = script, PROVIDERS["anthropic"](sim), None
    for manner in ("brief", "kind", "frank"):
        agent = Agent(model=model, clock=sim.clock, instructions=f"Be {manner}.")
        result = await agent.run(LONG_INSTRUCTIONS, session=session)
        assert (result.output, sim.requests[-1].body["system"][0]["text"]) == ("Fine.", f"Be {manner}.")
        session = result.session
    assert [request.status for request in sim.requests] == [200, 400, 200, 200]
