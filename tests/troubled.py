"""Runs that go wrong at random, for the tests and benchmarks that show a budget holding."""

import asyncio
import os
import random

from symloop import Agent, Budget, ProviderError, StoreError, events, finish_abandoned_calls
from symloop.clock import Clock
from symloop.simulator import Call, Fault, Reply
from tests.children import CHILDREN
from tests.kit import LONG_INSTRUCTIONS, MODEL, lookup

FAULTS = [Fault.status(429, 0), Fault.status(529), Fault.gateway(), Fault.disconnect(), Fault.cut(), Fault.garbage()]


class Impatient(Clock):
    async def sleep(self, seconds):
        await asyncio.sleep(seconds / 100)


def troubled_script(seed, fault_rate=0.15):
    """Never finishes, fails now and then, and at times writes all the output that it may."""
    chance = random.Random(seed)

    def script(request):
        if chance.random() < fault_rate:
            return chance.choice(FAULTS)
        tokens = chance.choice([None, None, 500, request.body["max_tokens"]])
        return Reply(calls=[Call("lookup", {"order": request.step})], output_tokens=tokens)

    return script


async def run_many(agent, runs, chance):
    """Half of the runs stream, and one call in thirty is cancelled in flight."""

    def cancel_sometimes(event):
        if isinstance(event, events.CallStarted) and chance.random() < 1 / 30:
            asyncio.get_running_loop().call_later(chance.random() / 500, asyncio.current_task().cancel)

    async def one(number):
        if number % 2:
            return await agent.run(f"Run {number}")
        async for _ in agent.stream(f"Run {number}"):
            pass
        return None

    agent = agent.replace(subscribers=[cancel_sometimes])
    for result in await asyncio.gather(*map(one, range(runs)), return_exceptions=True):
        if isinstance(result, Exception) and not isinstance(result, ProviderError | StoreError):
            raise result
    await finish_abandoned_calls(within_s=60)


def _spend(environment, barrier, store, usd, runs, seed):
    os.environ.update(environment)
    settings = {"max_output_tokens": 2000, "clock": Impatient(), "store": store, "budget": Budget(usd, name="fleet")}
    agent = Agent(model=MODEL, instructions=LONG_INSTRUCTIONS, tools=[lookup], **settings)

    async def main():
        await agent.compiled.providers[0].prepare()
        barrier.wait()
        await run_many(agent, runs, random.Random(seed))

    asyncio.run(main())


async def start_fleet(processes, store, usd, runs_each, seed=0):
    """Processes that share one budget, and start spending together as this returns."""
    barrier = CHILDREN.Barrier(processes + 1, timeout=120)
    arguments = (dict(os.environ), barrier, store, usd, runs_each)
    fleet = [CHILDREN.Process(target=_spend, args=(*arguments, f"{seed}-{number}")) for number in range(processes)]
    for process in fleet:
        process.start()
    await asyncio.to_thread(barrier.wait)
    return fleet


async def exit_codes(fleet):
    for process in fleet:
        await asyncio.to_thread(process.join)
    return [process.exitcode for process in fleet]


async def kill_at_random(store, kills, chance):
    """Start a process, let it work for a moment and kill it, so many times over."""
    for number in range(kills):
        (process,) = await start_fleet(1, store, "100000", 8, number)
        await asyncio.sleep(chance.uniform(0.02, 0.4))
        process.kill()
        await exit_codes([process])
