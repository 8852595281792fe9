"""Steering, a change of model or tools, and tools that end a run or hand it on."""

import asyncio
from dataclasses import dataclass

import pytest

from symloop import Budget, ConfigError, Context, Finish, Handoff, Session, events, tool
from symloop.providers import Anthropic
from symloop.simulator import Call, Reply
from symloop.store import open_store
from tests.kit import MODEL_ID, agent_on, assert_each_reads_the_last, looks_up, lookup, of_type


async def test_steering_reaches_the_next_step_and_keeps_the_cache_and_the_budget(sim, sqlite):
    def lookup(order: int):
        assert agent.steer("s", "Only order 1, please.", user="ann")
        return "Shipped."

    sim.script, seen = [Call("lookup", {"order": 1}), "Done."], []
    agent = agent_on(sim, tools=[lookup], store=sqlite, subscribers=[seen.append])
    result = await agent.run("Go", session="s", user="ann", budget=Budget(usd=1, per="run"))
    assert (result.output, sim.requests[1].prompt) == ("Done.", "Only order 1, please.")
    assert_each_reads_the_last(sim.requests)
    assert of_type(seen, events.CallFinished)[-1].balances[0].spent.usd == result.cost == sim.bill
    assert (await agent.sessions.get("s", user="ann")).messages == result.session.messages
    assert not agent.steer("s", "Too late.", user="ann")


async def test_a_message_that_comes_during_the_last_reply_is_answered_too(sim):
    agent, session = agent_on(sim), Session("s")
    sim.script = lambda request: "Second." if request.step else agent.steer(session, "One more thing") and "First."
    assert (await agent.run("Go", session=session)).output == "Second."


async def test_a_message_that_comes_as_the_run_pauses_waits_for_the_resumed_run(sim):
    agent, session = agent_on(sim, tools=[tool(lookup, approval=True)]), Session("s")
    sim.script = lambda request: (
        "Ok." if request.step else agent.steer(session, "Hurry") and Call("lookup", {"order": 1})
    )
    (approval,) = (await agent.run("Go", session=session)).approvals
    await agent.resume(Session.from_json(session.to_json()), approvals={approval.id: True})
    assert (sim.requests[1].prompt, len(sim.requests[1].results)) == ("Hurry", 1)


async def test_a_change_of_model_writes_its_cache_once_and_stays_under_the_budget(sim):
    cheap, seen = Anthropic("claude-haiku-5-5", sim.anthropic()), []
    sim.script = looks_up(3)
    agent = agent_on(
        sim, subscribers=[seen.append], before_step=lambda run: run.use(model=cheap if run.steps else None)
    )
    result = await agent.run("Go", budget=Budget(usd=1))
    assert [request.model for request in sim.requests] == ["claude-sonnet-5-6"] + ["claude-haiku-5-5"] * 3
    assert [miss.cause for miss in result.misses] == ["model_changed"]
    assert_each_reads_the_last(sim.requests[1:])
    assert of_type(seen, events.CallFinished)[-1].balances[0].spent.usd == result.cost == sim.bill


async def test_choosing_tools_keeps_the_cache_and_the_others_never_run(sim):
    async def delete():
        pytest.fail("It ran.")

    async def before_step(run):
        run.use(tools=["lookup"] if run.steps else None)

    sim.script = [Call("lookup", {"order": 1}), Call("delete"), "Done."]
    result = await agent_on(sim, tools=[lookup, tool(delete, approval=True)], before_step=before_step).run("Go")
    assert (result.output, sim.requests[1].prompt) == ("Done.", "In your next reply, call only these tools: lookup.")
    assert sim.requests[2].results == ["Not run: this tool is not available now."]
    assert_each_reads_the_last(sim.requests)


@pytest.mark.parametrize(
    ("change", "hint"),
    [(lambda run: setattr(run.settings, "model", "x"), r"run\.use"), (lambda run: run.use(tools=["x"]), "lookup")],
)
async def test_a_choice_that_cannot_work_is_an_error(sim, change, hint):
    with pytest.raises(ConfigError, match=hint):
        await agent_on(sim, before_step=change).run("Go")
    assert sim.requests == []


@dataclass
class Ticket:
    number: int


async def test_a_tool_ends_the_run_with_an_output_that_a_resume_gives_again(sim, sqlite):
    async def escalate():
        return Finish(Ticket(7))

    sim.script = [Call("escalate"), Call("final_answer", {"number": 8})]
    agent = agent_on(sim, tools=[escalate], output_type=Ticket, store=sqlite)
    result = await agent.run("Go", session="s")
    assert (result.outcome, result.output) == ("done", Ticket(7))
    assert ((await agent.resume("s")).output, len(sim.requests)) == (Ticket(7), 1)
    assert (await agent.run("Again", session="s")).output == Ticket(8)


def team(sim, model_id=MODEL_ID, billing_budget=None, **settings):
    async def to_billing():
        return Handoff(billing, "They want a refund.")

    async def back():
        return Handoff("triage")

    tools = [lookup, back, tool(lookup, name="refund", approval=True)]
    billing = agent_on(
        sim, model_id, name="billing", instructions="Handle refunds. " * 400, tools=tools, budget=billing_budget
    )
    return agent_on(sim, model_id, name="triage", tools=[to_billing], handoffs=[billing], **settings)


@pytest.mark.parametrize(("model_id", "keeps_cache"), [(MODEL_ID, True), ("claude-sonnet-5", False)])
async def test_a_handoff_loses_the_cache_once_at_most_and_stays_under_both_budgets(sim, sqlite, model_id, keeps_cache):
    sim.script, seen = [Call("to_billing"), Call("lookup", {"order": 1}), "Refunded.", "Welcome."], []
    triage = team(sim, model_id, Budget(usd=2), budget=Budget(usd=1), store=sqlite, subscribers=[seen.append])
    result = await triage.run("Refund me", session="s")
    assert (result.output, result.agent, result.cost) == ("Refunded.", "billing", sim.bill)
    assert [(event.from_agent, event.to_agent) for event in of_type(seen, events.HandedOff)] == [("triage", "billing")]
    assert (await triage.run("Thanks", session="s")).agent == "billing"
    assert_each_reads_the_last(sim.requests[1:])
    assert (sim.requests[1].read_tokens > 0) == keeps_cache
    after = sim.bill - sim.requests[0].cost
    assert {balance.spent.usd for balance in of_type(seen, events.CallFinished)[-1].balances} == {sim.bill, after}
    spent = {row.value: row.spent.usd for row in await open_store(sqlite).spend(by="agent")}
    assert spent == {"triage": sim.requests[0].cost, "billing": after}


async def test_a_handoff_cannot_escape_a_spent_budget(sim):
    sim.script = lambda request: Call("back" if request.step % 2 else "to_billing")
    result = await team(sim).run("Go", budget=Budget(usd="0.1"))
    assert (result.outcome, result.steps > 3) == ("budget_exhausted", True)
    assert sim.bill <= 0.1


async def test_an_approval_after_a_handoff_is_resumed_through_the_first_agent(sim):
    sim.script, triage = [Call("to_billing"), Call("refund", {"order": 1}), Call("back"), "Anything else?"], team(sim)
    paused = await triage.run("Refund me")
    result = await triage.resume(Session.from_json(paused.session.to_json()), approvals={paused.approvals[0].id: True})
    assert "has shipped" in sim.requests[2].results[0]
    assert (result.output, result.agent) == ("Anything else?", "triage")


async def test_a_handoff_to_an_agent_that_is_not_listed_is_an_error(sim):
    sim.script = [Call("to_billing")]
    with pytest.raises(ConfigError, match="handoffs="):
        await team(sim).replace(handoffs=[]).run("Go")


async def test_a_call_that_must_finish_outlives_a_cancel_and_its_sub_agents_are_still_charged(sim, sqlite):
    began, may_end, budget = asyncio.Event(), asyncio.Event(), Budget(usd=1, name="all")

    @tool(finish_on_cancel=True)
    async def pay():
        began.set()
        await may_end.wait()
        return (await agent_on(sim).run("Write the receipt")).output

    async def wait():
        await asyncio.Future()

    sim.script = [Reply(calls=[Call("pay"), Call("wait")]), "Paid.", "Done."]
    agent = agent_on(sim, tools=[pay, wait], store=sqlite, budget=budget)
    caller = asyncio.create_task(agent.run("Go", session="s"))
    await began.wait()
    caller.cancel()
    await asyncio.wait([caller])
    resumed = asyncio.create_task(agent.resume("s"))
    may_end.set()
    assert (await resumed).output == "Done."
    assert [text[:7] for text in sim.requests[-1].results] == ["Paid.", "The run"]
    assert (await open_store(sqlite).balances(name="all"))[0].spent.usd == sim.bill


async def test_tags_reach_sub_agents_and_a_resumed_run(sim, sqlite):
    seen = []

    async def note(context: Context):
        seen.append(dict(context.tags))

    child = agent_on(sim, name="child", tools=[note], budget=Budget(usd=1, per="tenant"))
    agent = agent_on(sim, tools=[child.as_tool(approval=True)], store=sqlite)
    sim.script = [Call("child", {"task": "Note it"}), Call("note"), "Noted.", "Done."]
    (approval,) = (await agent.run("Go", session="s", tags={"tenant": "acme"})).approvals
    await agent.resume("s", approvals={approval.id: True})
    assert seen == [{"tenant": "acme"}]
    assert [(row.value, row.spent.usd) for row in await open_store(sqlite).spend(by="tenant")] == [("acme", sim.bill)]
    with pytest.raises(ConfigError, match="tenant"):
        await child.run("No tag")
