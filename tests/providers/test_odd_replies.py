"""Whatever a model writes, the next request is one that the provider takes."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from symloop import Agent, Media, Session
from symloop.messages import Message, Text, Thinking, ToolCall, ToolResult
from symloop.providers import Anthropic, OpenAIChat, RequestHead, WireRequest
from symloop.providers.think_tags import ThinkTagFilter, split_thinking
from symloop.simulator import Call, Reply
from tests.kit import MODEL_ID
from tests.providers.kit import Heard, agent_over, answering, ask, completion, png, provider_on


@pytest.mark.parametrize("streamed", [False, True])
async def test_invented_names_endless_numbers_and_blank_text_are_sent_back_valid(sim, protocol, streamed):
    calls = [Call("functions.lookup", {"order": 1}), Call("lookup", '{"order": 1e999}'), Call("查找 it", "[1]")]
    sim.script = [Reply("\n\n", calls), "Done."]
    assert (await ask(agent_over(sim, protocol), "Go", streamed=streamed)).output == "Done."
    assert [request.status for request in sim.requests] == [200, 200]
    assert "functions.lookup" in sim.requests[1].results[0]


def test_a_call_with_no_id_or_name_gets_them_and_a_stored_infinity_is_not_sent():
    provider = Anthropic(MODEL_ID)
    content = [{"type": "tool_use", "id": None, "name": None, "input": None}]
    read = provider.read_reply({"content": content, "stop_reason": "tool_use"}, WireRequest(b"", {}, False)).message
    stored = ToolCall("a", "f", '{"x":Infinity}', '{"type":"tool_use","id":"a","name":"f","input":{"x":Infinity}}')
    message = Message("assistant", (*read.blocks, stored), "anthropic")
    first, second = provider.wire(RequestHead((), (), {})).encode(message, None, stale=False)
    assert json.loads(first.data) == {"type": "tool_use", "id": read.calls[0].id, "name": "unnamed", "input": {}}
    assert read.calls[0].id and json.loads(second.data)["input"] == {"x": "Infinity"}


def test_blank_results_and_blank_text_between_thinking_are_made_valid():
    wire, thinking = Anthropic(MODEL_ID).wire(RequestHead((), (), {})), Thinking("", '{"type":"thinking"}')
    reply = Message("assistant", (thinking, Text(""), thinking, Text(" ")), "anthropic")
    assert [json.loads(piece.data).get("text") for piece in wire.encode(reply, None, stale=False)] == [None, ".", None]
    results = Message("user", (ToolResult("a", (Text(" "),)), ToolResult("b", (), is_error=True)))
    contents = [json.loads(piece.data)["content"] for piece in wire.encode(results, reply, stale=False)]
    assert contents == [[], "The tool failed."]


@pytest.mark.parametrize(
    ("content", "thinking", "answer"),
    [
        ("\n<think>\nHmm.\n</think>\n\nYes.", "Hmm.", "Yes."),
        ("Hmm.\n</think>\n\nYes.", "Hmm.", "Yes."),
        ("[THINK]Hmm.[/THINK]Yes.", "Hmm.", "Yes."),
        ("<think>\n\n</think>\n\nYes.", "", "Yes."),
        ("<think>a</think>\n<think>b</think>Yes.", "ab", "Yes."),
        ("Use:\n```\nx\n</think>\ny\n```", "", "Use:\n```\nx\n</think>\ny\n```"),
        ("Strip up to </think>\nThen parse.", "", "Strip up to </think>\nThen parse."),
        ("Close it with </think> as usual.", "", "Close it with </think> as usual."),
        ("Write:\n<think>\nx\n</think>\n", "", "Write:\n<think>\nx\n</think>\n"),
        ([{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}, {"text": "Yes."}], "Hmm.", "Yes."),
        ([{"type": "reasoning", "text": "Hmm."}, {"type": "text", "text": "Yes."}], "Hmm.", "Yes."),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
async def test_reasoning_inside_the_content_is_thinking_and_is_not_sent_back(content, thinking, answer, streamed):
    chunks = [{"choices": [{"delta": {"content": part if isinstance(part, str) else [part]}}]} for part in content]
    first = [*chunks, {"choices": [{"finish_reason": "stop"}]}] if streamed else completion(content=content)
    client, bodies = answering(first, completion(content="Bye."))
    agent = Agent(model=OpenAIChat("qwen3", client))
    result = await ask(agent, "Well?", streamed=streamed)
    assert result.output == answer
    assert "".join(block.text for block in result.session.messages[1].blocks if isinstance(block, Thinking)) == thinking
    await agent.run("Thanks", session=result.session)
    assert bodies[1]["messages"][1] == {"role": "assistant", "content": answer}


async def test_a_reply_whose_reasoning_never_closes_is_asked_for_again():
    client, _ = answering(completion(content="<think>It is 4."), completion(content="4"))
    assert (await Agent(model=OpenAIChat("qwen3", client)).run("2+2?")).output == "4"


@given(st.lists(st.sampled_from(["<think>", "</think>", "<thi", "nk>", "</", "think>", "a", " ", "<"]), max_size=9))
def test_streamed_text_is_split_as_the_whole_text_is(deltas):
    text, heard = "".join(deltas), Heard()
    tags = ThinkTagFilter(heard)
    for delta in deltas:
        tags.text(delta)
    tags.flush()
    expected = split_thinking(text) if text.lstrip().startswith("<think>") else ("", text)
    assert (heard.thoughts.replace(" ", ""), heard.words) == (expected[0].replace(" ", ""), expected[1])


@pytest.mark.parametrize("model_id", ["mistral-small-latest", "some-local-model"])
async def test_a_users_message_never_follows_a_tool_result_on_a_server_that_may_refuse_that(sim, model_id):
    def photograph():
        return Media(png(8, 8), "image/png")

    sim.script = [Call("photograph"), Call("final_answer", {"value": 1})] * 2
    agent = agent_over(sim, "openai-chat", model_id, tools=[photograph], max_steps=2)
    await agent.run("Again", session=(await agent.run("Go")).session)
    roles = [message["role"] for message in sim.requests[-1].body["messages"]]
    assert {request.status for request in sim.requests} == {200}
    assert not {("tool", "user"), ("user", "user")} & set(pairwise(roles))


async def test_deepseek_gets_reasoning_on_every_turn_after_the_tools_change(sim):
    agent = agent_over(sim, "openai-chat", "deepseek-v4-flash")
    sim.script = ["Hello.", Reply(calls=[Call("lookup", {"order": 1})], thinking="Look."), "Done."]
    session = (await agent.run("Hi")).session
    await agent.replace(instructions="Be brief.").run("Order 1?", session=session)
    assert [request.status for request in sim.requests] == [200] * 3


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_refusal_gives_its_category_and_explanation(sim, streamed):
    sim.script, provider = [Reply(stop="refusal", refusal_category="cyber")], provider_on(sim, "anthropic")
    body = {"model": MODEL_ID, "max_tokens": 9, "stream": streamed, "messages": [{"role": "user", "content": "Hi"}]}
    reply = await provider.send(WireRequest(json.dumps(body).encode(), {}, streamed), Heard())
    assert (reply.refusal_category, reply.refusal_explanation) == ("cyber", "Simulated cyber refusal.")
    assert (reply.response_id[:4], reply.response_model) == ("msg_", MODEL_ID)


@pytest.mark.parametrize("protocol", ["anthropic", "openai", "openai-chat"])
async def test_the_arguments_of_each_call_are_heard_as_they_stream(sim, protocol):
    first, second, heard = {"town": "Eastmere", "people": 1200}, {"town": "Westmere"}, Heard()
    sim.script = [Reply("Two towns.", [Call("a", first), Call("b", second)], thinking="Hmm.")]
    provider = provider_on(sim, protocol)
    body = {"model": provider.model.id, "stream": True}
    body |= {"input": "Hi"} if protocol == "openai" else {"messages": [{"role": "user", "content": "Hi"}]}
    body |= {"max_tokens": 500} if protocol == "anthropic" else {}
    await provider.send(WireRequest(json.dumps(body).encode(), {}, streamed=True), heard)
    assert {call: json.loads(text) for call, text in heard.arguments.items()} == {(0, "a"): first, (1, "b"): second}
    assert heard.headers["content-type"] == "text/event-stream"


@pytest.mark.parametrize("instructions", ["", "Be brief."])
async def test_a_history_can_start_with_the_assistant(sim, protocol, instructions):
    session = Session.from_messages([{"role": "assistant", "content": "Welcome."}], "openai-chat")
    assert (await agent_over(sim, protocol, instructions=instructions).run("Hi", session=session)).outcome == "done"
