"""Recorded streams, decoded by us and by the SDK's own helper."""

import json

import anthropic
import httpx2
import pytest

from symloop import Usage
from symloop.messages import Opaque, Text, Thinking, ToolCall
from symloop.providers import Anthropic
from symloop.providers.base import WireRequest
from tests.kit import MODEL_ID


class Deltas:
    def __init__(self):
        self.texts = []

    def began(self, prompt_usage=None): ...
    def tool_arguments(self, number, name, delta):
        pass

    def thinking(self, delta): ...
    def text(self, delta):
        self.texts.append(delta)


def client_replaying(body):
    response = lambda request: httpx2.Response(200, content=body, headers={"content-type": "text/event-stream"})  # noqa: E731
    http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(response))
    return anthropic.AsyncAnthropic(api_key="key", base_url="http://recorded.invalid", http_client=http_client)


async def decode(body, deltas=None):
    return await Anthropic(MODEL_ID, client_replaying(body)).send(WireRequest(b"{}", {}, True), deltas or Deltas())


async def test_every_recorded_stream_decodes_as_the_sdk_decodes_it(shared_data):
    paths = sorted((shared_data / "streams" / "anthropic").glob("*.sse"))
    assert len(paths) >= 8
    for path in paths:
        deltas = Deltas()
        reply = await decode(path.read_bytes(), deltas)
        async with client_replaying(path.read_bytes()).beta.messages.stream(
            model="m", max_tokens=1, messages=[]
        ) as sdk:
            expected = await sdk.get_final_message()

        assert reply.usage.counts() == Usage.from_anthropic(expected.usage).counts()
        assert "".join(deltas.texts) == reply.message.text
        for ours, theirs in zip(reply.message.blocks, expected.content, strict=True):
            match ours:
                case Text():
                    assert ours.text == theirs.text
                case ToolCall():
                    assert (ours.id, ours.name, ours.arguments) == (theirs.id, theirs.name, theirs.input)
                case Thinking() | Opaque():
                    assert json.loads(ours.native) == theirs.model_dump(exclude_none=True)


@pytest.mark.parametrize("first", [{"input_tokens": 100, "output_tokens": 7}, {"input_tokens": 0, "output_tokens": 0}])
async def test_counts_are_cumulative_and_the_last_value_present_wins(first):
    stream = [
        {"type": "message_start", "message": {"content": [], "usage": first}},
        {"type": "message_delta", "delta": {}, "usage": {"input_tokens": 100, "output_tokens": 7}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"input_tokens": None, "output_tokens": 9},
        },
        {"type": "message_stop"},
    ]
    reply = await decode("".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in stream).encode())
    assert reply.usage == Usage(100, 9)
