"""Chat traffic in which people press Stop and streams break: how much more is charged than is billed?"""

import argparse
import asyncio
import random

from symloop import Agent, Budget, ProviderError, events, finish_abandoned_calls
from symloop.clock import VirtualClock
from symloop.providers import Anthropic, OpenAI, OpenAIChat
from symloop.simulator import Fault, Reply, Simulator
from symloop.store import MemoryStore

STOP_RATE, STREAM_ERROR_RATE = 0.10, 0.05
TURNS = 8
TOKENS_PER_S = 60
PROVIDERS = {
    "Messages": lambda sim: Anthropic("claude-sonnet-5-6", sim.anthropic()),
    "Responses": lambda sim: OpenAI("gpt-6.2-sol", sim.openai()),
    "Chat Completions": lambda sim: OpenAIChat("gpt-6.2-sol", sim.openai()),
}


async def charged_and_billed(provider_on, chats, seed):
    chance, store = random.Random(seed), MemoryStore()

    def script(request):
        words = chance.randint(50, 600)
        is_broken = chance.random() < STREAM_ERROR_RATE
        reply = Reply("word " * (chance.randint(1, words) if is_broken else words))
        sim.clock.advance(1 + len(reply.text) / 4 / TOKENS_PER_S)
        return Fault.stream_error(reply=reply) if is_broken else reply

    sim = Simulator(script, VirtualClock(), keep_requests=False)
    agent = Agent(
        model=provider_on(sim),
        instructions="Help the customers of a bookshop, in plain words. " * 150,
        store=store,
        budget=Budget(usd=1000, name="chat"),
        clock=sim.clock,
    )
    for chat in range(chats):
        for _ in range(TURNS):
            stream, stops = agent.stream("Tell me more. " * 10, session=str(chat)), chance.random() < STOP_RATE
            try:
                async for event in stream:
                    if stops and isinstance(event, events.CallStarted):
                        await stream.aclose()
            except ProviderError:
                pass
            await finish_abandoned_calls(within_s=60)
            sim.clock.advance(30)
    (balance,) = await store.balances(name="chat")
    return balance.spent.usd + balance.uncertain.usd, sim.bill


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Protocol | Charged | Simulated bill | Ratio |\n| --- | --- | --- | --- |")
    for name, provider_on in PROVIDERS.items():
        charged, billed = asyncio.run(charged_and_billed(provider_on, arguments.chats, arguments.seed))
        print(f"| {name} | ${charged:.2f} | ${billed:.2f} | {charged / billed:.2f} |")
