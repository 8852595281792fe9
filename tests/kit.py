"""What the tests of whole runs share."""

import json

from symloop import Agent
from symloop.providers import Anthropic
from symloop.simulator import Call

MODEL_ID = "claude-sonnet-5-6"
MODEL = f"anthropic:{MODEL_ID}"
LONG_INSTRUCTIONS = "Answer questions about orders, briefly and in plain words. " * 100


async def lookup(order: int) -> str:
    """Look up an order."""
    return f"Order {order} has shipped. " * 40


def agent_on(sim, model_id=MODEL_ID, cls=Agent, **settings):
    """An agent on the real SDK, in process, with a prefix that is long enough to cache."""
    defaults = {"instructions": LONG_INSTRUCTIONS, "tools": [lookup], "clock": sim.clock}
    return cls(model=Anthropic(model_id, sim.anthropic()), **defaults | settings)


def looks_up(times):
    """A script: so many lookups in each user turn, then an answer."""

    def script(request):
        return Call("lookup", {"order": request.step}) if request.step % (times + 1) < times else "All shipped."

    return script


def of_type(events, kind):
    return [event for event in events if isinstance(event, kind)]


def last_results(request):
    return [block for block in request.body["messages"][-1]["content"] if block["type"] == "tool_result"]


def unmarked(request):
    """The request's messages without their cache markers."""
    drop = lambda fields: {name: value for name, value in fields.items() if name != "cache_control"}  # noqa: E731
    return json.loads(request.raw, object_hook=drop)["messages"]


def assert_each_reads_the_last(requests):
    assert len(requests) > 1
    assert [request.read_tokens for request in requests[1:]] == [
        request.read_tokens + request.write_tokens for request in requests[:-1]
    ]
    assert requests[1].read_tokens > 0
