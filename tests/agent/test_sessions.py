import asyncio
import gc
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from symloop import Budget, ConfigError, SessionError, events
from symloop.conversation.encoded import EncodedRequest
from symloop.messages import Media, Message, Opaque, Text, Thinking, ToolCall, ToolResult, to_json
from symloop.providers import Anthropic
from symloop.providers.wire import RequestHead
from symloop.session import Session, decode, encode
from symloop.simulator import Call, Reply
from symloop.store import MemoryStore
from tests.kit import LONG_INSTRUCTIONS, MODEL_ID, agent_on, assert_each_reads_the_last, looks_up, lookup, of_type
from tests.store.helpers import new_store

THINKING = {"thinking": {"type": "adaptive"}}


def texts(messages):
    return [message.text for message in messages]


async def test_without_a_store_no_file_is_written_and_names_are_refused(sim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = agent_on(sim)
    await agent.run("Hi", budget=Budget(usd=1))
    assert not list(tmp_path.rglob("*"))
    for arguments in (
        {"session": "s"},
        {"budget": Budget(usd=1, name="team")},
        {"budget": Budget(usd=1, period="day")},
    ):
        with pytest.raises(ConfigError, match="sqlite:///"):
            await agent.run("Hi", **arguments)


async def test_the_store_can_come_from_the_environment(sim, sqlite, monkeypatch):
    monkeypatch.setenv("SYMLOOP_STORE", sqlite)
    await agent_on(sim).run("Hi", session="s")
    assert [info.key.id for info in await agent_on(sim, store=sqlite).sessions.list()] == ["s"]


@pytest.mark.parametrize("store", [None, "memory"])
async def test_a_finished_run_is_freed_with_its_result(sim, store):
    agent = agent_on(sim, store=store)
    result = await agent.run("Hi", budget=Budget(usd=1, per="run"))
    session, session_id = weakref.ref(result.session), result.session.id
    if store:
        await agent.run("By its id", session=session_id)
        assert len(result.session.messages) == 4
    del result
    gc.collect()
    assert session() is None
    with pytest.raises((SessionError, ConfigError)):
        await agent.run("Gone", session=session_id)


async def test_two_users_ids_never_collide(sim, sqlite):
    agent = agent_on(sim, store=sqlite)
    of_a = await agent.run("I am a", session="s", user="a")
    await agent.run("I am b", session="s", user="b")
    await agent.run("I am nobody", session="s")
    assert [len(request.body["messages"]) for request in sim.requests] == [1, 1, 1]
    with pytest.raises(SessionError, match="another user"):
        await agent.run("Mine now", session=of_a.session, user="b")


@pytest.mark.parametrize("kind", ["object", "stored"])
async def test_writers_on_one_session_take_turns(sim, sqlite, kind):
    sim.script = looks_up(1)
    agent = agent_on(sim, store=sqlite if kind == "stored" else None)
    session = (await agent.run("0")).session
    await asyncio.gather(*(agent.run(str(number), session=session) for number in range(1, 6)))
    transcript = await agent.sessions.transcript(session)
    assert texts(transcript) == [text for number in range(6) for text in (str(number), "", "", "All shipped.")]
    assert_each_reads_the_last(sim.requests)


async def test_a_fork_starts_at_an_earlier_point_and_reads_its_cache(sim, sqlite):
    sim.script = looks_up(1)
    agent = agent_on(sim, store=sqlite)
    await agent.run("First", session="s")
    await agent.run("Second", session="s")
    fork = await agent.sessions.fork("s", at=4, id="other")
    await agent.run("Another second", session=fork)
    assert sim.requests[4].read_tokens >= sim.requests[1].read_tokens + sim.requests[1].write_tokens > 0
    assert texts(await agent.sessions.transcript("s"))[4] == "Second"
    assert texts(await agent.sessions.transcript("other"))[4] == "Another second"
    for arguments, message in (({"at": 2}, "tool calls"), ({"at": 99}, "0 to 8"), ({"id": "other"}, "exists")):
        with pytest.raises(SessionError, match=message):
            await agent.sessions.fork("s", **arguments)


async def test_a_deleted_session_is_gone(sim, sqlite):
    agent = agent_on(sim, store=sqlite)
    old = await agent.run("Secret", session="s")
    assert [await agent.sessions.delete("s"), await agent.sessions.delete("s")] == [True, False]
    with pytest.raises(SessionError):
        await agent.run("Still there?", session=old.session)
    await agent.run("New", session="s")
    assert b"Secret" not in sim.requests[-1].raw


async def test_resuming_a_session_that_does_not_exist_creates_nothing(sim, sqlite):
    agent = agent_on(sim, store=sqlite)
    with pytest.raises(SessionError, match="typo"):
        await agent.resume("typo")
    assert not await agent.sessions.list()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"instructions": f"It is Tuesday. {LONG_INSTRUCTIONS}"}, "instructions_changed"),
        ({"tools": []}, "tools_changed"),
    ],
)
async def test_a_changed_agent_goes_on_in_a_new_epoch_and_the_miss_is_named(sim, change, cause):
    sim.script = lambda request: Reply("Fine.", thinking="Hm.")
    seen = []
    agent = agent_on(sim, "claude-sonnet-5", options=THINKING, store=MemoryStore(), subscribers=[seen.append])
    await agent.run("One", session="s")
    result = await agent.replace(**change).run("Two", session="s")
    await agent.replace(**change).run("Three", session="s")
    await agent.run("Back again", session="s")
    assert [request.raw.count(b'"signature"') for request in sim.requests] == [0, 0, 1, 0]
    assert [miss.cause for miss in result.misses] == [cause]
    assert [(epoch.reason, epoch.cost > 0) for epoch in of_type(seen, events.EpochStarted)] == [("prefix", True)] * 2


async def test_a_cancel_keeps_finished_results_and_never_repeats_a_call(sim, sqlite):
    started, finished = [], asyncio.Event()

    async def hang():
        started.append(1)
        await asyncio.Future()

    sim.script = [Reply(calls=[Call("hang"), Call("lookup", {"order": 1})]), "Done."]
    agent = agent_on(sim, tools=[hang, lookup], store=sqlite)
    agent.subscribers = [lambda event: isinstance(event, events.ToolFinished) and finished.set()]
    task = asyncio.create_task(agent.run("Go", session="s"))
    await finished.wait()
    task.cancel()
    await asyncio.wait([task])

    assert (await agent.resume("s")).output == "Done."
    unknown, kept = sim.requests[1].results
    assert "unknown" in unknown
    assert "has shipped" in kept
    assert started == [1]


any_text = st.text(st.characters(), max_size=20)
json_values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | any_text,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.just("$") | any_text, values, max_size=3),
    max_leaves=6,
)
natives = st.dictionaries(any_text, json_values, min_size=1, max_size=3).map(to_json)
parts = st.builds(Text, any_text) | st.builds(Media, st.binary(min_size=1), st.just("image/png"))


@st.composite
def logs(draw):
    log = []
    for _ in range(draw(st.integers(1, 3))):
        log.append(Message("user", tuple(draw(st.lists(parts, min_size=1, max_size=2)))))
        blocks = (
            st.builds(Text, any_text, st.none() | natives)
            | st.builds(Thinking, any_text, natives)
            | st.builds(Opaque, natives)
        )
        calls = [
            ToolCall(f"c{n}", "tool", draw(natives), draw(st.none() | natives)) for n in range(draw(st.integers(0, 2)))
        ]
        origin = draw(st.sampled_from(["anthropic", "openai"]))
        log.append(Message("assistant", (*draw(st.lists(blocks, max_size=3)), *calls), origin))
        log += [ToolResult(call.id, (draw(parts),), draw(st.booleans())) for call in draw(st.permutations(calls))]
    return log


@given(logs())
def test_saving_and_loading_gives_the_same_request_bytes(log):
    def render(records):
        session = Session("s")
        session.extend(records)
        prompt = EncodedRequest(Anthropic(MODEL_ID).wire(RequestHead([], [], {})))
        prompt.follow(session.messages, len(session.messages))
        return prompt.body((), b"")

    loaded = [decode(encode(record)) for record in log]
    assert render(loaded) == render(log)
    assert [encode(record) for record in loaded] == [encode(record) for record in log]


@pytest.mark.parametrize("name", [None, "trip"])
@pytest.mark.parametrize("is_durable", [False, True])
async def test_a_session_held_open_before_its_first_turn_starts_with_that_turn(sim, sqlite, name, is_durable):
    agent = agent_on(sim, store=sqlite if is_durable else MemoryStore())
    async with agent.session(name) as session:
        await agent.run("One", session=session)
        await agent.run("Two", session=session)
    assert texts(await agent.sessions.transcript(session))[::2] == ["One", "Two"]
    if session.stored:
        await agent.sessions.delete(session)
        with pytest.raises(SessionError, match="no session"):
            await agent.run("Three", session=session)


async def test_a_session_held_open_shows_what_the_store_has(sim, sqlite):
    await agent_on(sim, store=sqlite).run("One", session="s")
    other_process = new_store(sqlite)
    async with agent_on(sim, store=other_process).session("s") as session:
        assert (len(session.messages), session.cost) == (2, sim.bill)
    await other_process.close()
