"""Runs that go wrong at random, for the tests and benchmarks that show a budget holding.

As a program it is one process of a fleet: `python -m tests.troubled STORE USD RUNS SEED`.
"""

import asyncio
import random
import sys
from pathlib import Path

from symloop import Agent, Budget, ProviderError, events
from symloop.clock import Clock
from symloop.simulator import Call, Fault, Reply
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
        if isinstance(result, Exception) and not isinstance(result, ProviderError):
            raise result


def fleet_agent(store, usd):
    budget = Budget(usd=usd, name="fleet")
    settings = {"max_output_tokens": 2000, "clock": Impatient(), "store": store, "budget": budget}
    return Agent(model=MODEL, instructions=LONG_INSTRUCTIONS, tools=[lookup], **settings)


async def start_fleet(processes, store, usd, runs_each, seed=0):
    """Processes that share one budget, all under way by the time that this returns."""
    fleet = [
        await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.troubled", store, usd, str(runs_each), f"{seed}-{number}"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            cwd=Path(__file__).parents[1],
        )
        for number in range(processes)
    ]
    for process in fleet:
        assert await process.stdout.readline() == b"ready\n"
    for process in fleet:
        process.stdin.close()
    return fleet


async def kill_at_random(store, kills, chance):
    """Start a process, let it work for a moment and kill it, so many times over."""
    for number in range(kills):
        (process,) = await start_fleet(1, store, "100000", 8, number)
        await asyncio.sleep(chance.uniform(0.02, 0.4))
        process.kill()
        await process.wait()


async def main(store, usd, runs, seed):
    agent = fleet_agent(store, usd)
    await agent.setup.providers[0].prepare()
    print("ready", flush=True)
    sys.stdin.readline()  # So that the processes start together.
    await run_many(agent, int(runs), random.Random(seed))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
