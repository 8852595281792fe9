import base64
import json
from dataclasses import replace

import pytest
from anthropic.types import TextBlock

from symloop import ConfigError, Media, SessionError, ToolError
from symloop.clock import VirtualClock
from symloop.messages import Text, Thinking, ToolResult
from symloop.session import Session
from symloop.session.formats import messages_in_format
from symloop.simulator import Call, Reply, Simulator
from tests.kit import lookup
from tests.providers.kit import agent_over

FORMATS = ["anthropic", "openai", "openai-chat"]
PNG, PDF = Media(b"\x89PNG\r\n\x1a\n"), Media(b"%PDF-1.4 /Type /Page")
ENCODED = base64.b64encode(PNG.data).decode()
HELLO = {"role": "user", "content": "Hello"}
USE = {"type": "tool_use", "id": "a", "name": "lookup", "input": {"order": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "Shipped."}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


@pytest.fixture
def sim():
    return Simulator(clock=VirtualClock())


def photo():
    return ["The parcel:", PNG]


def broken():
    raise ToolError("No such parcel.")


async def rich_conversation(sim, protocol):
    calls = [Call("lookup", {"order": 1}), Call("photo"), Call("broken")]
    sim.script = [Reply("Let me see.", calls, thinking="I should look."), "It has shipped.", "You are welcome."]
    agent = agent_over(sim, protocol, tools=[lookup, photo, broken])
    return agent, (await agent.run(["Where is it?", PNG, PDF])).session


@pytest.mark.parametrize("written_by", FORMATS)
@pytest.mark.parametrize("format", FORMATS)
async def test_a_conversation_goes_on_in_any_format(sim, written_by, format):
    _, session = await rich_conversation(sim, written_by)
    messages = json.loads(json.dumps(session.to_messages(format)))
    imported = Session.from_messages(messages, format)
    assert imported.to_messages(format) == messages
    assert imported.messages[0].blocks == (Text("Where is it?"), PNG, PDF)
    assert [call.name for call in imported.messages[1].calls] == ["lookup", "photo", "broken"]
    assert (
        json.dumps(messages).count(ENCODED) == 2 and imported.messages[2].results[2] == session.messages[2].results[2]
    )
    has_thinking = [any(isinstance(block, Thinking) for block in one.messages[1].blocks) for one in (session, imported)]
    assert has_thinking[1] == (has_thinking[0] and format == written_by)

    result = await agent_over(sim, format, tools=[lookup, photo, broken]).run("Thanks.", session=imported)
    assert result.output == "You are welcome."
    assert result.session.to_messages(format)[: len(messages)] == messages


@pytest.mark.parametrize("format", FORMATS)
async def test_the_same_agent_reads_its_cache_after_an_export_and_import(sim, format):
    agent, session = await rich_conversation(sim, format)
    last = sim.requests[-1]
    await agent.run("Thanks.", session=Session.from_messages(session.to_messages(format), format))
    assert sim.requests[-1].read_tokens >= last.read_tokens + last.write_tokens > 0


async def test_thinking_that_another_agent_cannot_use_does_not_end_the_conversation(sim):
    _, session = await rich_conversation(sim, "anthropic")
    imported = Session.from_messages(session.to_messages("anthropic"), "anthropic")
    result = await agent_over(sim, "anthropic").run("Thanks.", session=imported)
    assert result.output == "You are welcome." and b"I should look." not in sim.requests[-1].raw


@pytest.mark.parametrize("format", FORMATS)
async def test_a_history_may_open_with_a_greeting_and_hold_empty_turns(sim, format):
    empty = [{"role": role, "content": ""} for role in ("assistant", "user")]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Hi!"}, HELLO, *empty]
    for given in (messages, messages[1:], [*empty, HELLO]):
        session = Session.from_messages(given, format)
        assert session.to_messages(format) == given
        assert (await agent_over(sim, format).run("Go on.", session=session)).outcome == "done"
    assert b"Be brief." in sim.requests[0].raw


async def test_calls_at_the_end_stay_open_for_their_results(sim):
    messages = [HELLO, assistant(USE, USE | {"id": "b"}), user(RESULT | {"tool_use_id": "b"})]
    session = Session.from_messages(messages, "anthropic")
    assert ([call.id for call in session.open_calls], session.to_messages("anthropic")) == (["a"], messages)
    agent = agent_over(sim, "anthropic", tools=[{"name": "lookup", "input_schema": {"type": "object"}}])
    await agent.run(ToolResult("a", (Text("Lost."),)), session=session)
    assert sim.requests[0].results == ["Lost.", "Shipped."]


async def test_old_markers_are_exported_but_never_sent(sim):
    marked = {"cache_control": {"type": "ephemeral"}}
    messages = [HELLO]
    for name in "abcde":
        messages += assistant(USE | {"id": name} | marked), user(RESULT | {"tool_use_id": name} | marked)
    session = Session.from_messages(messages, "anthropic")
    await agent_over(sim, "anthropic", cache="off").run("Go on.", session=session)
    assert b"cache_control" not in sim.requests[0].raw and session.to_messages("anthropic")[:11] == messages


def test_an_edited_message_is_exported_as_it_now_is():
    first, second, third = Session.from_messages(
        [HELLO, assistant(USE), user(RESULT | {"is_error": False})], "anthropic"
    ).messages
    edited = replace(third, blocks=(ToolResult("a", (Text("Cleared."),)),))
    assert messages_in_format([first, second, edited], "anthropic")[2] == user(RESULT | {"content": "Cleared."})


def test_the_sdks_own_objects_are_accepted_and_the_callers_list_is_not_shared():
    messages = [dict(HELLO), assistant(TextBlock(type="text", text="Hi \ud83d"))]
    session = Session.from_messages(messages, "anthropic")
    messages[0]["content"] = "Changed"
    assert session.to_messages("anthropic") == [HELLO, assistant({"type": "text", "text": "Hi \ufffd"})]


@pytest.mark.parametrize(
    ("format", "later", "problem"),
    [
        ("anthropic", [user(RESULT)], r"messages\[1\].*no such call"),
        ("anthropic", [assistant(USE), HELLO], r"messages\[2\].*the call 'a' in messages\[1\]"),
        ("anthropic", [assistant(USE), user(RESULT, RESULT)], r"messages\[2\].*second result"),
        ("anthropic", [assistant(USE, USE)], r"messages\[1\].*an id of its own"),
        ("anthropic", [assistant(USE | {"input": "{}"})], r"messages\[1\].*'input'.*must be an object"),
        ("anthropic", [assistant(USE | {"input": {"a": float("inf")}})], r"messages\[1\].*not plain JSON"),
        ("anthropic", [user({"type": "image", "source": {"type": "url", "url": "https://a.invalid"}})], "by URL or id"),
        ("anthropic", [{"role": "tool", "content": "a"}], r"messages\[1\].*role is 'tool'"),
        ("anthropic", ["Hello"], r"messages\[1\].*must be an object"),
        ("openai-chat", [assistant(USE)], r"messages\[1\].*type 'tool_use'"),
        ("openai-chat", [{"role": "user", "content": None}], r"messages\[1\].*string or a list"),
        (
            "openai-chat",
            [user({"type": "image_url", "image_url": {"url": "data:image/png;base64,?"}})],
            "cannot be read",
        ),
        ("openai", [{"role": "assistant", "tool_calls": []}], r"messages\[1\].*openai-chat"),
        ("openai", [{"type": "item_reference", "id": "a"}], r"messages\[1\].*only OpenAI"),
        ("openai", [{"type": ["message"]}], r"messages\[1\].*cannot be imported"),
    ],
)
def test_a_history_that_is_not_valid_gets_an_error_that_names_the_message(format, later, problem):
    with pytest.raises(SessionError, match=problem):
        Session.from_messages([HELLO, *later], format)


def test_an_unknown_format_or_a_whole_request_is_refused():
    with pytest.raises(ConfigError, match="'openai-chat'"):
        Session.from_messages([HELLO], "chat")
    with pytest.raises(SessionError, match="must be a list"):
        Session.from_messages({"messages": [HELLO]}, "anthropic")


async def test_every_recorded_clients_history_goes_on_or_is_refused_with_the_reason(sim, shared_data):
    refused = set()
    for path in sorted((shared_data / "clients").glob("*.jsonl")):
        sessions = []
        for request in map(json.loads, path.read_text().splitlines()):
            body = request.get("body") or {}
            format = "openai" if "input" in body else "openai-chat" if "/chat/" in request["path"] else "anthropic"
            if messages := body.get("messages") or body.get("input"):
                try:
                    sessions.append((Session.from_messages(messages, format), format))
                except SessionError as error:
                    assert "give the whole history" in str(error)
                    assert "previous_response_id" in body or "thread" in body
                    refused.add(path.stem)
                else:
                    assert sessions[-1][0].to_messages(format) == messages
        session, format = max(sessions, key=lambda pair: len(pair[0].messages))
        assert (await agent_over(sim, format).run("Go on.", session=session)).outcome == "done"
    assert {"agents-prev", "codex-builtin"} <= refused
