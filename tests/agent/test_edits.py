import copy

import pytest

from symloop import SessionError
from symloop.messages import Message, Text, ToolResult
from symloop.session import Edited, Replacement
from symloop.simulator import Call, Reply
from tests.kit import agent_on


def thinks_and_looks_up(request):
    calls = [Call("lookup", {"order": request.step})] if request.step < 3 else []
    return Reply("" if calls else "Shipped.", calls=calls, thinking=f"Thought {request.step}")


def clearing(session, position):
    (result,) = session.messages[position].results
    return Edited("test", (Replacement(position, 0, (ToolResult(result.call_id, (Text("Cleared."),)),)),))


async def test_an_edit_changes_what_is_sent_and_drops_only_later_thinking(sim, sqlite):
    sim.script = thinks_and_looks_up
    agent = agent_on(sim, store=sqlite)

    async def edits_first(run):
        run.session.append(clearing(run.session, 4))
        return await type(agent).loop(agent, run)

    await agent.run("Go", session="s")
    editor = agent.replace()
    editor.loop = edits_first
    session = (await editor.run("Again", session="s")).session
    await agent.run("And again", session="s")
    for request in sim.requests[-2:]:
        assert request.status == 200
        assert [b"Thought %d" % step in request.raw for step in range(4)] == [True, True, False, False]
        assert b"Cleared." in request.raw
        assert b"Order 1 has" not in request.raw
    assert b"Thought 4" in sim.requests[-1].raw
    assert (await agent.sessions.get("s")).messages == session.messages
    assert "Order 1 has" in (await agent.sessions.transcript("s"))[4].results[0].text
    assert "Order 1 has" in session.full_output(session.messages[4].results[0].call_id)


@pytest.mark.parametrize("replacement", [Replacement(2, 0), Replacement(99, 0), Replacement(0, 5)])
async def test_an_edit_that_would_spoil_the_history_is_refused(sim, replacement):
    sim.script = thinks_and_looks_up
    session = (await agent_on(sim).run("Go")).session
    length = session.length
    with pytest.raises(SessionError, match="edit"):
        session.append(Edited("test", (replacement,)))
    assert session.length == length


async def test_the_messages_cannot_be_changed_in_place(sim):
    session = (await agent_on(sim).run("Go")).session
    for change in (lambda m: m.append(Message.user("x")), lambda m: m.clear(), lambda m: m.__delitem__(0)):
        with pytest.raises(TypeError, match="read-only"):
            change(session.messages)
    with pytest.raises(AttributeError, match="read-only"):
        session.messages = []
    assert copy.deepcopy(session).messages == session.messages
