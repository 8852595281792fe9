"""Real SDK clients on a simulator or on a function, and a tool loop as an application would write it."""

import json

import anthropic
import httpx2
import openai

from symloop import Meter
from symloop.simulator import Call
from tests.kit import LONG_INSTRUCTIONS, MODEL_ID

GPT = "gpt-6.2-sol"
CHAT_GPT = "gpt-5.6-sol"
SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}}
TOOLS = [{"name": "lookup", "description": "Look a key up.", "input_schema": SCHEMA}]
HELLO = {"model": MODEL_ID, "max_tokens": 1000, "messages": [{"role": "user", "content": "Hello."}]}
CACHE_FIELDS = ("cache_control", "prompt_cache_breakpoint")


def meter_on(sim, **settings):
    return Meter(clock=sim.clock, **settings)


def calls_tool(times):
    return lambda request: Call("lookup", {"key": f"k{request.step}"}) if request.step < times else "Done."


async def tool_loop(client, prompt="Look things up.", *, between=None, messages=None, **options):
    """Run Claude's tool loop to its end, and return the messages."""
    messages = [*(messages or []), {"role": "user", "content": prompt}]
    options = {"model": MODEL_ID, "max_tokens": 1000, "system": LONG_INSTRUCTIONS, "tools": TOOLS} | options
    while True:
        reply = await client.messages.create(messages=messages, **options)
        messages.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
        if reply.stop_reason != "tool_use":
            return messages
        if between:
            await between(messages, options)
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "A long value. " * 100}
        messages.append({"role": "user", "content": [result]})


def claude_reply(**fields):
    usage = {"input_tokens": 20_000, "output_tokens": 5}
    content = [{"type": "text", "text": "Hi."}]
    return {"id": "msg_1", "type": "message", "content": content, "stop_reason": "end_turn", "usage": usage} | fields


def reply_to(request):
    """The least that each API answers, with counts that are believable for a request of this size."""
    tokens = len(request.content) // 4 + 1
    if request.url.path.endswith("/messages"):
        return httpx2.Response(200, json=claude_reply(usage={"input_tokens": tokens, "output_tokens": 5}))
    if request.url.path.endswith("/responses"):
        usage = {"input_tokens": tokens, "output_tokens": 5}
        return httpx2.Response(200, json={"id": "resp_1", "status": "completed", "output": [], "usage": usage})
    if request.url.path.endswith("/chat/completions"):
        choice = {"message": {"role": "assistant", "content": "Hi."}, "finish_reason": "stop"}
        usage = {"prompt_tokens": tokens, "completion_tokens": 5}
        return httpx2.Response(200, json={"choices": [choice], "usage": usage})
    return httpx2.Response(404, json={"error": {"message": "No such path."}})


class Recorder:
    """A provider that keeps what it is sent."""

    def __init__(self, answer=reply_to):
        self.requests = []
        self._answer = answer

    def __call__(self, request):
        self.requests.append(request)
        return self._answer(request)

    @property
    def bodies(self):
        return [json.loads(request.content) for request in self.requests if "tokens" not in request.url.path]

    def http(self, **options):
        return httpx2.Client(transport=httpx2.MockTransport(self), base_url="http://provider.invalid", **options)

    def async_http(self):
        return httpx2.AsyncClient(transport=httpx2.MockTransport(self), base_url="http://provider.invalid")

    def anthropic(self, **options):
        options = options if {"auth_token", "credentials"} & options.keys() else {"api_key": "key"} | options
        return anthropic.Anthropic(base_url="http://provider.invalid", http_client=self.http(), **options)

    def openai(self):
        return openai.OpenAI(base_url="http://provider.invalid/v1", api_key="key", http_client=self.http())


def without_cache_fields(value):
    """A body as JSON text, with no cache fields, and with a lone text part as the string that it stands for."""

    def strip(value):
        if isinstance(value, list):
            parts = [strip(each) for each in value]
            is_text = len(parts) == 1 and isinstance(parts[0], dict) and parts[0].keys() == {"type", "text"}
            return parts[0]["text"] if is_text else parts
        if isinstance(value, dict):
            return {name: strip(each) for name, each in value.items() if name not in CACHE_FIELDS}
        return value

    body = strip(value)
    options = {name: each for name, each in body.pop("prompt_cache_options", {}).items() if name not in ("mode", "ttl")}
    return json.dumps([body, options])
