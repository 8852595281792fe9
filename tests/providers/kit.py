"""What the providers' tests share."""

import json
import struct
from collections import defaultdict

import httpx2

from symloop import Agent
from symloop.events import RunFinished
from symloop.providers import Anthropic, OpenAI, OpenAIChat, OpenRouter
from symloop.simulator import Simulator
from tests.kit import LONG_INSTRUCTIONS, lookup

PROTOCOLS = {
    "anthropic": (Anthropic, "claude-sonnet-5-6", Simulator.anthropic),
    "bedrock": (Anthropic, "global.anthropic.claude-sonnet-5-6", Simulator.bedrock),
    "vertex": (Anthropic, "claude-sonnet-5-6", Simulator.vertex),
    "openai": (OpenAI, "gpt-6.2-sol", Simulator.openai),
    "openai-chat": (OpenAIChat, "gpt-6-sol", Simulator.openai),
    "openrouter": (OpenRouter, "anthropic/claude-sonnet-5.6", Simulator.openrouter),
}


def provider_on(sim, protocol, model_id=None, **settings):
    """A provider on the real SDK, in process."""
    kind, default_id, client = PROTOCOLS[protocol]
    return kind(model_id or default_id, client(sim), **settings)


def agent_with(model, **settings):
    return Agent(model=model, **{"instructions": LONG_INSTRUCTIONS, "tools": [lookup]} | settings)


def agent_over(sim, protocol, model_id=None, **settings):
    return agent_with(provider_on(sim, protocol, model_id), clock=sim.clock, **settings)


async def ask(agent, prompt, *, streamed, **options):
    if not streamed:
        return await agent.run(prompt, **options)
    (finished,) = [event async for event in agent.stream(prompt, **options) if isinstance(event, RunFinished)]
    return finished.result


def answering(*replies):
    """An OpenAI client whose server gives these replies in turn, and the list of the bodies that it gets.

    A dict is a whole reply, a list is the events of a stream, and bytes are a recorded stream.
    """
    import openai

    bodies, waiting = [], iter(replies)

    def answer(request):
        bodies.append(json.loads(request.content))
        match reply := next(waiting):
            case httpx2.Response():
                return reply
            case dict():
                return httpx2.Response(200, json=reply)
            case list():
                reply = "".join(f"data: {json.dumps(event)}\n\n" for event in reply).encode()
        return httpx2.Response(200, content=reply, headers={"content-type": "text/event-stream"})

    http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    return openai.AsyncOpenAI(api_key="key", base_url="http://server.invalid/v1", http_client=http_client), bodies


def completion(finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 50, "completion_tokens": 5}}


def png(width, height):
    """Enough of a PNG to be recognised and measured."""
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", width, height) + bytes(16)


class Heard:
    """A `Progress` that keeps what it is told."""

    def __init__(self):
        self.words, self.thoughts, self.arguments, self.headers = "", "", defaultdict(str), None

    def answered(self, headers):
        self.headers = headers

    def began(self, prompt_usage=None):
        pass

    def text(self, delta):
        self.words += delta

    def thinking(self, delta):
        self.thoughts += delta

    def tool_arguments(self, number, name, delta):
        self.arguments[number, name] += delta
