"""Whatever goes wrong, the bill is at most what was charged, and that is at most the limit."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from symloop import Agent, Allowance, Budget, SymloopError, events, finish_abandoned_calls
from symloop.simulator import Call, Fault, Reply
from symloop.store import MemoryStore
from tests.kit import LONG_INSTRUCTIONS, lookup
from tests.troubled import Impatient

WEB_SEARCH = {
    "anthropic:claude-sonnet-5-6": {"type": "web_search_20250305", "name": "web_search"},
    "openai:gpt-6.2-sol": {"type": "web_search"},
    "openai-chat:gpt-5.6-sol": None,
}
FAULTS = [
    *(Fault.status(status, 0) for status in (429, 500, 504, 529)),
    *(Fault.gateway(), Fault.disconnect(), Fault.stream_error(), Fault.cut(), Fault.silence(), Fault.garbage()),
    *(Fault.no_credit(), Fault.safety_stop(), Fault.safety_stop(in_stream=True)),
]
FALSE_USAGE = [{"usage": None}, *({"usage_factors": each} for each in [(0, 1), (1, 0), (0.01, 1), (1, 0.01), (0, 0)])]


def misbehaving_script(chance):
    def script(request):
        if chance.random() < 0.2:
            return chance.choice(FAULTS)
        can_delegate = "on_a_thread" in request.tools
        name = chance.choice(["lookup", "helper", "on_a_thread"] if can_delegate else ["lookup", None])
        arguments = {"order": request.step} if name == "lookup" else {"task": "Look into it."}
        reply = Reply("word " * chance.choice([1, 1, 600]), calls=[Call(name, arguments)] if name else [])
        if chance.random() < 0.2:  # Only a report that the text contradicts can be found out.
            return replace(reply, text="word " * 600, **chance.choice(FALSE_USAGE))
        if can_delegate and request.protocol != "openai-chat" and chance.random() < 0.3:
            return replace(reply, hosted=["web_search"] * 2, reports_tool_usage=request.protocol == "anthropic")
        return reply

    return script


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("model", WEB_SEARCH)
async def test_the_bill_is_within_the_charges_and_the_charges_within_the_limit(served, model, seed):
    chance, store, budget = random.Random(f"{model} {seed}"), MemoryStore(), Budget(usd=2, name="cap")
    served.script, served.miss_rate = misbehaving_script(chance), 0.2

    def cancel_sometimes(event):
        if isinstance(event, events.CallStarted) and chance.random() < 0.1:
            asyncio.get_running_loop().call_later(chance.random() / 100, asyncio.current_task().cancel)

    shared = {"model": model, "instructions": LONG_INSTRUCTIONS, "max_output_tokens": 1500, "clock": Impatient()}
    child = Agent(name="helper", tools=[lookup], max_steps=3, **shared)

    def on_a_thread(task: str):
        with ThreadPoolExecutor(2) as pool:
            return [str(result.outcome) for result in pool.map(child.run_sync, [task, task])]

    agent = Agent(
        tools=[lookup, child.as_tool(), on_a_thread, *filter(None, [WEB_SEARCH[model]])],
        allowance=Allowance(usd="0.06", tokens=50_000),
        store=store,
        budget=budget,
        subscribers=[cancel_sometimes],
        max_steps=6,
        **shared,
    )

    async def user(number):
        async with asyncio.timeout(1):  # A person gives up on a reply that has gone silent.
            return [event async for event in agent.stream("Go")] if number % 2 else await agent.run("Go")

    ended = await asyncio.gather(*map(user, range(16)), return_exceptions=True)
    await finish_abandoned_calls(within_s=0.2)
    expected = list | SymloopError | TimeoutError | asyncio.CancelledError
    assert [each for each in ended if isinstance(each, BaseException) and not isinstance(each, expected)] == []
    (balance,) = await store.balances(name="cap")
    assert 0 < served.bill <= balance.spent.usd + balance.uncertain.usd <= budget.usd
    assert balance.held.pico == 0
    assert (await store.verify()).ok
