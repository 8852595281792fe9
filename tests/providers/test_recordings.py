"""Our decoders and our bound, against what real providers sent. `pytest -s` prints the tightest bound."""

import json
from dataclasses import replace

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from symloop import Usage
from symloop.conversation.encoded import EncodedRequest
from symloop.messages import Message, Stop, Text, Thinking, ToolCall, ToolResult, ToolSpec
from symloop.providers import Anthropic, OpenAI, OpenAIChat, OpenRouter
from symloop.providers.base import WireRequest
from symloop.providers.wire import RequestHead, RequestTail
from symloop.session.visible import VisibleMessages
from tests.agent.test_stream_decoding import Deltas
from tests.providers.kit import answering


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def decoded_streams(shared_data, protocol, kind):
    """Each recording's reply as we read it, and its events."""
    folder = shared_data / "streams"
    listed = [entry for entry in lines(folder / "index.jsonl") if entry["protocol"] == protocol]
    assert len(listed) == len(list((folder / protocol).glob("*.sse"))) > 5
    for entry in listed:
        body, deltas = (folder / entry["file"]).read_bytes(), Deltas()
        reply = await kind(entry["model"], answering(body)[0]).send(WireRequest(b"{}", {}, True), deltas)
        assert (reply.stop, len(reply.message.calls)) == (Stop.TOOL_USE, entry["tool_calls"]), entry["file"]
        assert isinstance(reply.message.blocks[0], Thinking) == entry["thinking"], entry["file"]
        assert "".join(deltas.texts) == reply.message.text
        yield reply, [json.loads(line[5:]) for line in body.splitlines() if line.startswith(b"data: {")]


async def test_every_chat_stream_decodes_as_the_sdk_decodes_it(shared_data):
    async for reply, events in decoded_streams(shared_data, "openai-chat", OpenAIChat):
        state = ChatCompletionStreamState()
        for event in events:
            state.handle_chunk(ChatCompletionChunk.construct(**event))
        message = state.current_completion_snapshot.choices[0].message
        assert reply.message.text == (message.content or "")
        assert [(call.name, call.arguments) for call in reply.message.calls] == [
            (call.function.name, json.loads(call.function.arguments or "{}") or {}) for call in message.tool_calls
        ]
        assert len({call.id for call in reply.message.calls}) == len(message.tool_calls)
        assert replace(reply.usage, surcharges=()) == Usage.from_chat_completions(
            [event["usage"] for event in events if event.get("usage")][-1]
        )
        if details := getattr(message, "reasoning_details", None):
            (ours,) = json.loads(reply.message.blocks[0].native)["reasoning_details"]
            assert (ours["text"], ours["signature"]) == (details[0]["text"], details[0]["signature"])


async def test_every_responses_stream_keeps_its_items_as_they_came(shared_data):
    async for reply, events in decoded_streams(shared_data, "openai-responses", OpenAI):
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert [json.loads(block.native) for block in reply.message.blocks] == done
        assert reply.usage.counts() == Usage.from_responses(events[-1]["response"]["usage"]).counts()


def parts(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def block_of(part):
    match part["type"]:
        case "tool_use":
            return ToolCall(part["id"], part["name"], json.dumps(part["input"]))
        case "tool_result":
            return ToolResult(part["tool_use_id"], tuple(map(block_of, parts(part["content"]))))
    return Text(part["text"])


def neutral(body):
    """A recorded request, of the Messages API or of OpenRouter, in our own terms."""
    turns = [turn for turn in body["messages"] if turn["role"] != "system"]
    system = [body.get("system"), *(turn["content"] for turn in body["messages"] if turn["role"] == "system")]
    tools = [
        ToolSpec(tool["name"], tool.get("description", ""), tool.get("input_schema") or tool["parameters"])
        for tool in (tool.get("function", tool) for tool in body.get("tools") or ())
    ]
    options = {"output_config": {"format": body["output_format"]}} if "output_format" in body else {}
    briefing = RequestHead([part["text"] for content in system for part in parts(content)], tools, options)
    return briefing, [Message(turn["role"], tuple(map(block_of, parts(turn["content"])))) for turn in turns]


@pytest.mark.parametrize("kind", [Anthropic, OpenAI, OpenAIChat, OpenRouter])
def test_the_bound_covers_every_recorded_request_on_every_wire(shared_data, kind):
    cold, warm = [], []
    for exchange in lines(shared_data / "exchanges.jsonl"):
        parse = Usage.from_anthropic if exchange["protocol"] == "anthropic" else Usage.from_chat_completions
        before = None
        for request in [] if exchange["server_tools"] else exchange["requests"]:
            briefing, messages = neutral(request["body"])
            prompt = EncodedRequest(kind(request["body"]["model"]).wire(briefing))
            prompt.follow(VisibleMessages(messages), len(messages))
            tail = prompt.wire.tail(RequestTail(messages[-1], 16, False, None, False, "c", None))
            json.loads(prompt.body((), tail))
            real, bound = parse(request["usage"]).input_tokens, prompt.totals[-1].bound_tokens
            cold.append(bound / real)
            # A request that extends the last is held at the size reported for that one, plus a bound on the rest.
            if before and before[0] < len(messages) and prompt.fingerprint(before[0]) == before[1]:
                warm.append((before[2] + bound - prompt.totals[before[0]].bound_tokens) / real)
            before = len(messages), prompt.fingerprint(len(messages)), real
    print(f"\n{kind.__name__}: {min(cold):.3f} of {len(cold)} from bytes, {min(warm):.3f} of {len(warm)} extending")
    assert min(cold) >= 1
    assert min(warm) >= 1


def test_openrouters_recorded_charges_are_what_our_prices_give(shared_data):
    requests = [
        request
        for exchange in lines(shared_data / "exchanges.jsonl")
        if exchange["provider"] == "openrouter" and "claude" in exchange["model"]
        for request in exchange["requests"]
    ]
    assert requests
    for request in requests:
        model, usage = OpenRouter(request["body"]["model"]).model, Usage.from_chat_completions(request["usage"])
        assert model.prices.cost(usage) == model.cost(usage)
