"""What a meter saves, whether its cap holds, and the CPU that it and the gateway add. All bills are simulated.

python -m benchmarks.meter [bill] [cap] [cpu] [gateway] [--litellm PATH_TO_ITS_COMMAND]

With no part named, all four run. `gateway` reads the servers' CPU time from /proc, so it needs Linux.
"""

from __future__ import annotations

import argparse
import asyncio
from decimal import Decimal

from pydantic_ai import Agent, RunUsage, UsageLimits
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from benchmarks.meter_cpu import MODEL_ID, gateway_cpu, meter_cpu
from symloop import Budget, Meter
from symloop.clock import VirtualClock
from symloop.simulator import Call, Simulator

SENTENCE = "Answer questions about orders, briefly and in plain words. "
RUNS, CAP_TOKENS, CAP_USD = 50, 100_000, Decimal(1)


def its_own_caching(ttl):
    return dict.fromkeys(("anthropic_cache", "anthropic_cache_instructions", "anthropic_cache_tool_definitions"), ttl)


def simulator(steps):
    def play(request):
        return Call("lookup", {"key": f"k{request.step}"}) if request.step < steps - 1 else "Done."

    return Simulator(play, clock=VirtualClock(), keep_requests=False)


def agent_on(sim, meter, *, prompt_tokens, tool_s=1, settings=None):
    async def lookup(key: str) -> str:
        """Look a key up."""
        await sim.clock.sleep(tool_s)
        return f"The value of {key} is this. " * 80

    client = meter.wrap(sim.anthropic()) if meter else sim.anthropic()
    model = AnthropicModel(MODEL_ID, provider=AnthropicProvider(anthropic_client=client))
    instructions = SENTENCE * (prompt_tokens * 4 // len(SENTENCE))
    return Agent(model, instructions=instructions, tools=[lookup], model_settings=settings)


async def bill_of(*, steps, prompt_tokens, metered=False, settings=None, tool_s=1, person_s=0):
    """The bill of one conversation, with every keep-alive that follows its end."""
    sim = simulator(steps)
    meter = Meter(clock=sim.clock) if metered else None
    agent = agent_on(sim, meter, prompt_tokens=prompt_tokens, tool_s=tool_s, settings=settings)
    result = await agent.run("Look things up.", usage_limits=UsageLimits(request_limit=None))
    if person_s:
        await sim.clock.sleep(person_s)
        await agent.run("Thank you.", message_history=result.all_messages())
    at_the_end = sim.bill
    await sim.clock.sleep(24 * 3600)
    assert meter is None or meter.cost == sim.bill
    return at_the_end, sim.bill


async def bill():
    print(f"{'pydantic-ai, USD':<44}{'default':>9}{'5m':>9}{'1h':>9}{'meter':>9}{'a day on':>10}")
    for name, shape in {
        "64 steps, 2,000-token prompt": {"steps": 64, "prompt_tokens": 2000},
        "50,000-token prompt, a tool takes 10 min": {"steps": 2, "prompt_tokens": 50_000, "tool_s": 600},
        "50,000-token prompt, a person takes 10 min": {"steps": 2, "prompt_tokens": 50_000, "person_s": 600},
    }.items():
        own = [await bill_of(**shape, settings=each) for each in (None, its_own_caching("5m"), its_own_caching("1h"))]
        metered, a_day_on = await bill_of(**shape, metered=True)
        print(f"{name:<44}" + "".join(f"{usd:>9.4f}" for usd, _ in own) + f"{metered:>9.4f}{a_day_on:>10.4f}")


async def cap():
    async def spend(budget=None, **options):
        sim = simulator(steps=1000)
        agent = agent_on(sim, budget and Meter(budget=budget, clock=sim.clock), prompt_tokens=2000, tool_s=0)
        await asyncio.gather(*(agent.run(f"Task {n}.", **options) for n in range(RUNS)), return_exceptions=True)
        return sim

    unlimited = UsageLimits(request_limit=None)
    own = await spend(usage=RunUsage(), usage_limits=UsageLimits(request_limit=None, total_tokens_limit=CAP_TOKENS))
    in_tokens = await spend(Budget(tokens=CAP_TOKENS), usage_limits=unlimited)
    in_dollars = await spend(Budget(usd=CAP_USD), usage_limits=unlimited)
    print(f"{RUNS} pydantic-ai runs under one cap, billed as a share of it")
    print(f"  its own limit of {CAP_TOKENS:,} tokens: {own.billed_tokens / CAP_TOKENS:.1%}")
    print(f"  a meter of {CAP_TOKENS:,} tokens: {in_tokens.billed_tokens / CAP_TOKENS:.1%}")
    print(f"  a meter of ${CAP_USD}: {in_dollars.bill / CAP_USD:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--litellm", help="LiteLLM's command, installed with its proxy extra.")
    arguments = parser.parse_args()
    parts = {
        "bill": lambda: asyncio.run(bill()),
        "cap": lambda: asyncio.run(cap()),
        "cpu": meter_cpu,
        "gateway": lambda: gateway_cpu(arguments.litellm),
    }
    for name in arguments.parts or parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
