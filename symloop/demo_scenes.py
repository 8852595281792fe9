"""The parts of the demo in which symloop differs from plain caching: waits, a long run, and a shared cap."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Unpack

from symloop.agent import Agent
from symloop.budget import Budget
from symloop.clock import VirtualClock
from symloop.config import AgentKeywords
from symloop.demo import MODEL_ID
from symloop.messages import Reply
from symloop.providers import Anthropic
from symloop.results import Outcome
from symloop.runtime import Run
from symloop.simulator import Call, Request, Simulator
from symloop.simulator import Reply as ScriptedReply

STEPS_WITH_BUILDS, STEPS_PER_BUILD, BUILD_MINUTES = 24, 6, 8
LONG_RUN_STEPS = 160
CONCURRENT_RUNS, SHARED_LIMIT_USD = 50, Decimal(1)

_HANDBOOK = "Follow the team's handbook when you change the code, and say what you did. "


@dataclass(frozen=True, slots=True)
class Scene:
    """One task, and what the simulator billed for each way of doing it. The last way is symloop's."""

    title: str
    bills: dict[str, Decimal]
    lesson: str


async def waits() -> Scene:
    """A tool that outlasts the cache's five minutes."""

    async def bill(cache: str | None) -> Decimal:
        simulator = _simulator(STEPS_WITH_BUILDS)

        async def work(step: int) -> str:
            """Edit a file, or build the project."""
            await simulator.clock.sleep(60 * BUILD_MINUTES if step % STEPS_PER_BUILD == STEPS_PER_BUILD // 2 else 2)
            return _output(step)

        return await _billed(simulator, Agent, instructions=_HANDBOOK * 2000, tools=[work], cache=cache)

    return Scene(
        f"A coding agent makes {STEPS_WITH_BUILDS} steps, and some wait {BUILD_MINUTES} minutes for a build.",
        {
            "automatic caching, 5 minutes": await bill("automatic:5m"),
            "automatic caching, 1 hour": await bill("automatic:1h"),
            "symloop": await bill(None),
        },
        "symloop keeps the cache alive through each wait, which costs less than writing it again or for longer.",
    )


async def long_run() -> Scene:
    """A history of tool results that the model has long finished with."""

    async def work(step: int) -> str:
        """Read a file."""
        return _output(step)

    async def bill(cache: str | None, trim: bool) -> Decimal:
        simulator = _simulator(LONG_RUN_STEPS)
        return await _billed(simulator, Agent, instructions=_HANDBOOK * 100, tools=[work], cache=cache, trim=trim)

    return Scene(
        f"An agent reads {LONG_RUN_STEPS} files of 6 KB in one run.",
        {"automatic caching": await bill("automatic", trim=False), "symloop, trim=True": await bill(None, trim=True)},
        "symloop clears old results, but only when that saves more than the rewrite of the cache costs.",
    )


async def shared_cap() -> Scene:
    """Runs that all see money left at the same moment."""

    async def work(step: int) -> str:
        """Look something up."""
        return "Nothing yet."

    async def bill(budget: Budget | None) -> Decimal:
        simulator = _simulator(steps=100, output_tokens=4000)

        class ChecksAfterSpending(Agent):
            def conclude(self, run: Run[Any, str], reply: Reply) -> Outcome | None:
                is_spent = simulator.bill >= SHARED_LIMIT_USD
                return Outcome.BUDGET_EXHAUSTED if is_spent else super().conclude(run, reply)

        kind: type[Agent] = Agent if budget else ChecksAfterSpending
        return await _billed(simulator, kind, CONCURRENT_RUNS, tools=[work], budget=budget, max_output_tokens=4000)

    return Scene(
        f"{CONCURRENT_RUNS} runs start together under one limit of ${SHARED_LIMIT_USD}.",
        {"a limit checked after each call": await bill(None), "symloop": await bill(Budget(usd=SHARED_LIMIT_USD))},
        "symloop reserves each call's worst case before it sends the request, so the limit holds.",
    )


SCENES: dict[str, Callable[[], Awaitable[Scene]]] = {"waits": waits, "long_run": long_run, "shared_cap": shared_cap}


def _simulator(steps: int, output_tokens: int | None = None) -> Simulator:
    def script(request: Request) -> ScriptedReply:
        calls = [Call("work", {"step": request.step})] if request.step < steps else []
        return ScriptedReply("" if calls else "Done.", calls, output_tokens=output_tokens)

    return Simulator(script, VirtualClock(), keep_requests=False)


def _output(step: int) -> str:
    return f"Line of file {step:03}.\n" * 333


async def _billed(simulator: Simulator, kind: type[Agent], runs: int = 1, **settings: Unpack[AgentKeywords]) -> Decimal:
    async with simulator.anthropic() as client:
        agent = kind(**settings).replace(model=Anthropic(MODEL_ID, client), clock=simulator.clock, max_steps=1000)
        await asyncio.gather(*(agent.run(f"Do task {number}.") for number in range(runs)))
    return simulator.bill
