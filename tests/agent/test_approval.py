import asyncio

import pytest

from symloop import ConfigError, SessionError, tool
from symloop.simulator import Call, Reply
from tests.kit import agent_on, lookup


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def agent(sim, sqlite, refunds):
    @tool(approval=lambda arguments: arguments["usd"] > 10)
    async def refund(usd: int):
        refunds.append(usd)
        if usd == 666:
            await asyncio.Future()
        return "Refunded."

    return agent_on(sim, tools=[refund, lookup], store=sqlite)


async def test_a_turn_waits_until_every_call_is_decided(sim, agent, refunds):
    sim.script = [Reply(calls=[Call("refund", {"usd": usd}) for usd in (5, 50, 500)]), "Done."]
    paused = await agent.run("Go", session="s")
    yes, no = paused.approvals
    assert (paused.outcome, yes.call.arguments, no.call.arguments) == ("awaiting_approval", {"usd": 50}, {"usd": 500})
    assert (await agent.sessions.get("s")).approvals == paused.approvals

    assert (await agent.resume("s")).approvals == (yes, no)
    assert (await agent.resume("s", approvals={yes.id: True})).approvals == (no,)
    assert refunds == []
    assert (await agent.resume("s", approvals={no.id: "Too much."})).output == "Done."
    assert refunds == [5, 50]
    assert sim.requests[1].results[2] == "Not run: the user declined. Too much."


async def test_a_yes_covers_one_call_once_even_when_the_model_repeats_it_exactly(sim, agent, refunds):
    sim.script = [Call("refund", {"usd": 50}, id="same")] * 2
    (first,) = (await agent.run("Go", session="s")).approvals
    assert (await agent.resume("s", approvals={first.id: True})).outcome == "awaiting_approval"
    with pytest.raises(SessionError, match=first.id):
        await agent.resume("s", approvals={first.id: True})
    assert refunds == [50]


async def test_a_yes_is_used_up_by_a_call_that_was_interrupted(sim, agent, refunds):
    sim.script = [Call("refund", {"usd": 666}), "Done."]
    (approval,) = (await agent.run("Go", session="s")).approvals
    task = asyncio.create_task(agent.resume("s", approvals={approval.id: True}))
    while not refunds:
        await asyncio.sleep(0.001)
    task.cancel()
    await asyncio.wait([task])
    await sim.clock.sleep(agent.tool_timeout_s)  # An approved call outlives a cancel, but not its time limit.
    assert (await agent.resume("s")).output == "Done."
    assert refunds == [666]
    assert "unknown" in sim.requests[1].results[0]


async def test_a_new_prompt_declines(sim, agent, refunds):
    sim.script = [Call("refund", {"usd": 50}), "As you wish."]
    await agent.run("Go", session="s")
    assert (await agent.run("Never mind", session="s")).output == "As you wish."
    assert (refunds, sim.requests[1].results) == ([], ["Not run: the user went on without approving."])


async def test_a_tool_that_was_removed_never_runs_even_with_a_yes(sim, agent, refunds):
    sim.script = [Call("refund", {"usd": 50}), "Done."]
    (approval,) = (await agent.run("Go", session="s")).approvals
    await agent.replace(tools=[lookup]).resume("s", approvals={approval.id: True})
    assert refunds == []
    assert "no tool named 'refund'" in sim.requests[1].results[0]


async def test_only_true_is_a_yes(sim, agent, refunds):
    sim.script = [Call("refund", {"usd": 50})]
    (approval,) = (await agent.run("Go", session="s")).approvals
    with pytest.raises(ConfigError, match="True, False"):
        await agent.resume("s", approvals={approval.id: 1})
    assert refunds == []


async def test_arguments_that_the_rule_cannot_judge_need_approval(sim, agent):
    sim.script = [Call("refund", {"usd": "500"})]
    assert (await agent.run("Go")).outcome == "awaiting_approval"


@pytest.mark.parametrize(("arguments", "outcome"), [({"dry_run": "false"}, "awaiting_approval"), ({}, "done")])
async def test_the_predicate_judges_the_values_that_the_tool_would_get(sim, arguments, outcome):
    @tool(approval=lambda arguments: not arguments["dry_run"])
    def wipe(dry_run: bool = True): ...

    sim.script = [Call("wipe", arguments), "Done."]
    assert (await agent_on(sim, tools=[wipe]).run("Go")).outcome == outcome


async def test_an_answer_written_beside_a_declined_call_is_asked_for_again(sim, agent):
    hopeful, honest = (Call("final_answer", {"value": was_refunded}) for was_refunded in (True, False))
    sim.script, agent = [Reply(calls=[Call("refund", {"usd": 50}), hopeful]), honest], agent.replace(output_type=bool)
    paused = await agent.run("Refund it")
    result = await agent.resume(paused.session, approvals={paused.approvals[0].id: False})
    assert (result.outcome, result.output) == ("done", False)
