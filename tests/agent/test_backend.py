"""What a web backend relies on: its own history, its users' instructions, events as JSON, and bounded memory."""

import asyncio
import gc
import json
import sys
import weakref

import pytest

from symloop import Agent, Budget, ConfigError, Media, ProviderError, Session, SessionError, events, server_sent_events
from symloop.conversation import journal, memory
from symloop.simulator import Call, Fault, Reply
from symloop.store import open_store
from tests.kit import LONG_INSTRUCTIONS, agent_on, assert_each_reads_the_last, looks_up, of_type
from tests.providers.kit import png
from tests.store.helpers import new_store

open_sessions = sys.modules["symloop.conversation.open_sessions"]


@pytest.mark.parametrize("has_store", [False, True])
async def test_a_session_from_json_has_lost_nothing_and_reads_its_cache(sim, sqlite, has_store):
    sim.script = [Reply(calls=[Call("lookup", {"order": 1})], thinking="Hm."), "Shipped 漢.", "Welcome."]
    agent = agent_on(sim, store=sqlite if has_store else None)
    first = (await agent.run(["Where is it?", Media(png(9, 9))], user="ann")).session
    copy = Session.from_json(first.to_json())
    assert (copy.user, copy.messages, copy.cost, copy.to_json()) == ("ann", first.messages, sim.bill, first.to_json())
    assert (await agent.run("Thanks", session=copy)).misses == ()
    assert_each_reads_the_last(sim.requests)


@pytest.mark.parametrize("has_store", [False, True])
async def test_going_through_json_does_not_refill_a_sessions_budget(sim, sqlite, has_store):
    agent = agent_on(sim, store=sqlite if has_store else None, max_output_tokens=300)
    result = await agent.run("Hi", budget=Budget(usd="0.03", per="session"))
    while result.outcome == "done" and len(sim.requests) < 40:
        text, result = result.session.to_json(), None
        gc.collect(0)
        sim.clock.advance(4000)
        result = await agent.run("Again", session=Session.from_json(text))
    assert (result.outcome, sim.bill <= 0.03) == ("budget_exhausted", True)


@pytest.mark.parametrize(
    ("change", "hint"),
    [
        (lambda text: text[:-9], "whole text"),
        (json.loads, "json.dumps"),
        (lambda text: "[]", "from_messages"),
        (lambda text: text.replace('"symloop_session": 1', '"symloop_session": 2'), "Upgrade"),
        (lambda text: text.replace('"$":"message"', '"$":"massage"', 1), "Record 0"),
    ],
)
async def test_json_that_is_not_a_session_is_refused_with_the_reason(sim, change, hint):
    with pytest.raises(SessionError, match=hint):
        Session.from_json(change((await agent_on(sim).run("Hi")).session.to_json()))


async def test_instructions_can_be_a_function_and_users_share_the_layers_before_it(sim):
    async def own_rules(context):
        return context.deps and f"Address {context.user} as {context.deps}."

    agent = agent_on(sim, instructions=[LONG_INSTRUCTIONS, own_rules])
    compiled = agent.compiled
    for user, title in [("ann", "Doctor"), ("bo", "Captain"), ("cy", "Chef"), ("di", None)]:
        await agent.run("Hi", user=user, deps=title)
    assert sim.requests[1].body["system"][1]["text"] == "Address bo as Captain."
    assert (len(sim.requests[3].body["system"]), agent.compiled) == (1, compiled)
    assert sim.requests[2].read_tokens > 1000


async def test_instructions_can_be_a_method_or_a_plain_function_in_a_class(sim):
    class WithMethod(Agent):
        def instructions(self, context):
            return f"Serve {context.user}."

    class WithFunction(Agent):
        instructions = lambda context: f"Serve {context.user}."  # noqa: E731

    for cls in (WithMethod, WithFunction):
        await cls(model=agent_on(sim).model).run("Hi", user="ann")
        assert sim.requests[-1].body["system"][0]["text"] == "Serve ann."
    for bad in (lambda: "No context.", lambda context: 5):
        with pytest.raises(ConfigError, match="nstructions"):
            await agent_on(sim, instructions=bad).run("Hi")


async def test_every_event_is_plain_json_without_an_exceptions_text(sim):
    async def lookup(order: float):
        if order:
            raise RuntimeError("SECRET")
        return Media(png(9, 9))

    calls = [Call("lookup", {"order": 0}), Call("lookup", {"order": 1}), Call("child", {"task": "Go"})]
    sim.script = [Fault.cut(), Reply("Hm", calls=calls, thinking="So"), "Child.", Call("final_answer", {"value": [1]})]
    agent = agent_on(sim, tools=[lookup, agent_on(sim, name="child").as_tool()], output_type=list[int])
    seen = [event async for event in agent.stream("Go", budget=Budget(usd=1))]
    text = json.dumps([event.to_json() for event in seen], allow_nan=False)
    result = json.loads(text)[-1]["result"]
    assert "SECRET" not in text
    assert (result["output"], result["cost"], result["tool_errors"]) == (
        [1],
        str(seen[-1].result.cost),
        ["RuntimeError"],
    )
    assert len(of_type(seen, events.ReplyDiscarded)) == 1


async def test_server_sent_events_keep_text_in_its_frame_and_end_with_a_failure(sim):
    sim.script = ["a\n\nevent: forged\r\n", Fault.status(401)]
    agent = agent_on(sim)
    frames = [frame async for frame in server_sent_events(agent.stream("Hi"))]
    assert all(len(frame.splitlines()) == 3 for frame in frames)
    assert frames[-1].startswith("event: run_finished\ndata: ")
    for prompt in ("Hi", ""):
        assert [frame async for frame in server_sent_events(agent.stream(prompt))][-1].startswith("event: run_failed")


async def test_keep_open_is_bounded_for_each_user_and_ends_with_a_delete(sim, sqlite, monkeypatch):
    monkeypatch.setattr(open_sessions, "MAX_OPEN_PER_USER", 2)
    agent = agent_on(sim, store=sqlite, keep_open=True)
    for user, name in [("ann", "oldest"), ("ann", "deleted"), ("ann", "kept"), ("bo", "other")]:
        await agent.replace(instructions=f"{name} {LONG_INSTRUCTIONS}").run(name, session=name, user=user)
    await agent.sessions.delete("deleted", user="ann")
    await sim.clock.sleep(300)
    assert sorted(request.prompt for request in sim.requests[4:]) == ["kept", "other"]
    await agent.shut_down()
    await sim.clock.sleep(3000)
    assert len(sim.requests) == 6


async def test_loaded_sessions_are_bounded_in_bytes(sim, sqlite, monkeypatch):
    monkeypatch.setattr(memory, "_loaded", type(memory._loaded)(1_000_000, getsizeof=memory.session_bytes))
    agent = agent_on(sim, store=sqlite, instructions="A long system text. " * 3000)
    sessions = [weakref.ref((await agent.run("Hi", session=f"s{number}")).session) for number in range(8)]
    gc.collect()
    assert [session() is not None for session in sessions] == [False] * 5 + [True] * 3


async def test_uncut_output_leaves_memory_once_it_is_stored(sim, sqlite, monkeypatch):
    async def lookup(order: int):
        return str(order) * 60_000

    monkeypatch.setattr(journal, "MAX_UNCUT_CHARS", 150_000)
    sim.script, agent = looks_up(3), agent_on(sim, tools=[lookup], store=sqlite)
    session = (await agent.run("Go", session="s")).session
    first, *_, last = [result.call_id for message in session.messages for result in message.results]
    assert (session.uncut_chars, session.full_output(last)) == (60_000, "2" * 60_000)
    with pytest.raises(SessionError, match=r"sessions\.get"):
        session.full_output(first)
    assert (await agent.sessions.get("s")).full_output(first) == "0" * 60_000
    assert_each_reads_the_last(sim.requests)


async def test_a_refused_request_can_store_nothing(sim, sqlite):
    agent, nothing = agent_on(sim, store=sqlite), {"budget": Budget(usd=0), "keep_unsent": False}
    assert (await agent.run("Refused", session="s", **nothing)).outcome == "budget_exhausted"
    assert await agent.sessions.list() == []
    length = (await agent.run("Hi", session="s", keep_unsent=False)).session.length
    assert (await agent.run("Refused", session="s", **nothing)).session.length == length
    assert len(await agent.sessions.records("s")) == length


async def test_a_new_prompt_replaces_one_that_no_budget_could_pay_for(sim, sqlite):
    agent = agent_on(sim, store=sqlite)
    for name in ("resumed", "replaced"):
        refused = await agent.run("A dear paste", session=name, budget=Budget(usd=0))
    assert "left" in str(refused.budget_refusal)
    elsewhere = agent.replace(store=new_store(sqlite))
    await elsewhere.resume("resumed", budget=Budget(usd=1))
    await elsewhere.run("Never mind", session="replaced")
    assert [b"dear paste" in request.raw for request in sim.requests] == [True, False]
    await elsewhere.store.close()


async def test_a_double_submit_runs_once_on_two_replicas(sim, sqlite):
    sim.script = looks_up(1)
    replicas = [agent_on(sim, store=store) for store in (open_store(sqlite), new_store(sqlite))]
    results = await asyncio.gather(*(agent.run("Go", session="s", idempotency_key="k") for agent in replicas))
    assert ([result.output for result in results], len(sim.requests)) == (["All shipped."] * 2, 2)
    await replicas[0].run("Next", session="s", idempotency_key="other")
    with pytest.raises(SessionError, match="another run"):
        await replicas[1].run("Go", session="s", idempotency_key="k")
    await replicas[1].store.close()


async def test_a_submission_that_was_rejected_can_be_sent_again_under_its_key(sim):
    sim.script, agent, session = [Fault.status(400), "Hello."], agent_on(sim), Session("s")
    with pytest.raises(ProviderError):
        await agent.run("Hi", session=session, idempotency_key="k")
    assert (await agent.run("Hi", session=session, idempotency_key="k")).output == "Hello."


async def test_a_result_is_saved_even_if_the_next_call_is_slow_in_coming(sim, sqlite):
    async def before_step(run):
        while run.steps and len(await agent.sessions.transcript("s")) < 3:
            await asyncio.sleep(0.005)

    sim.script, agent = looks_up(1), agent_on(sim, store=sqlite, before_step=before_step)
    assert (await agent.run("Go", session="s")).outcome == "done"


async def test_deleting_many_sessions_also_forgets_them_in_memory(sim, sqlite):
    agent = agent_on(sim, store=sqlite, keep_open=True)
    for user in ("ann", "bo"):
        await agent.run("Private", session="s", user=user)
    assert (await agent.sessions.delete_user("ann"), await agent.sessions.delete_older_than(3600)) == (1, 0)
    assert await agent.sessions.delete_older_than(0) == 1
    await sim.clock.sleep(300)
    await agent.replace(keep_open=False).run("Anew", session="s", user="bo")
    assert [b"Private" in request.raw for request in sim.requests] == [True, True, False]


async def test_a_second_copy_of_a_running_session_is_refused_unpaid_and_the_first_can_be_steered(sim):
    started, may_end, saved = asyncio.Event(), asyncio.Event(), []

    async def slow():
        started.set()
        await may_end.wait()

    def turn(session):
        return agent.run("Go.", session=session, idempotency_key="1", on_save=lambda ran: saved.append(ran.to_json()))

    sim.script, agent = [Call("slow"), "Done."], agent_on(sim, tools=[slow])
    first = asyncio.create_task(turn(Session("chat", user="ann")))
    await started.wait()
    second = asyncio.create_task(turn(Session("chat", user="ann")))
    assert [agent.steer("chat", "Blue.", user=user) for user in ("ann", "bob")] == [True, False]
    await asyncio.sleep(0)
    may_end.set()
    with pytest.raises(SessionError, match="Load it again"):
        await second
    assert (await first).output == (await turn(Session.from_json(saved[0]))).output == "Done."
    assert len(sim.requests) == 2 and b"Blue." in sim.requests[1].raw


async def test_a_key_that_comes_again_with_other_words_is_refused(sim):
    agent = agent_on(sim, store="memory")
    await agent.run("Cancel order 8.", session="reused-key", idempotency_key="1")
    with pytest.raises(SessionError, match="another prompt"):
        await agent.run("Cancel order 9.", session="reused-key", idempotency_key="1")
    assert len(sim.requests) == 1


async def test_an_on_save_that_is_no_function_is_refused_before_anything_is_paid(sim):
    with pytest.raises(ConfigError, match="on_save"):
        await agent_on(sim).run("Hi", on_save="sessions.json")
    assert not sim.requests
