"""The demo: an agent that reads symloop's own source, a page at each step."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from symloop.agent import Agent
from symloop.budget import Budget
from symloop.clock import VirtualClock
from symloop.errors import ToolError
from symloop.providers import Anthropic
from symloop.results import Result
from symloop.simulator import Call, Request, Simulator
from symloop.store import MemoryStore, Report
from symloop.tools import tool

MODEL_ID = "claude-sonnet-5-6"
ITERATIONS = 64
STRATEGIES = ("off", "prefix", "sticky", "automatic", "ladder", "adaptive")
TASK = f"Read up to {ITERATIONS - 1} pages, one at a time, starting with agent.py. Then say briefly how the loop works."

_PAGE_LINES = 40
_MAX_MATCHES = 20
_SIMULATED_CALL_S = 3


@functools.cache
def _sources() -> dict[str, list[str]]:
    """The only files that the tools can reach, so no path from a model is ever opened."""
    package = Path(__file__).parent
    return {
        path.relative_to(package).as_posix(): path.read_text("utf-8").splitlines()
        for path in sorted(package.rglob("*.py"))
    }


def _pages(path: str) -> range:
    return range(1, 1 + -(-len(_sources()[path]) // _PAGE_LINES))


class Reader(Agent):
    """The demo's agent, whose tools read symloop's own source."""

    instructions = [
        "You are reading the source of symloop, a Python framework for LLM agents. Make one tool call at a time.",
        "The files:\n" + "\n".join(f"{path}: {len(_pages(path))} pages" for path in _sources()),
    ]
    max_steps = ITERATIONS
    max_output_tokens = 2048

    @tool
    async def read_file(self, path: str, page: int = 1) -> str:
        """Read one page of a source file."""
        if path not in _sources() or page not in _pages(path):
            raise ToolError(f"There is no page {page} of {path!r}. The instructions list the files.")
        return "\n".join(_sources()[path][(page - 1) * _PAGE_LINES : page * _PAGE_LINES])

    @tool
    async def search(self, text: str) -> str:
        """Find the lines of source that contain a text."""
        found = [f"{path}: {line.strip()}" for path, lines in _sources().items() for line in lines if text in line]
        return "\n".join(found[:_MAX_MATCHES]) or "No line contains that."


def play(request: Request) -> Call | str:
    """The simulated model's part."""
    if request.step == 0:
        return Call("search", {"text": "async def loop"})
    if request.step < ITERATIONS - 1:
        path, page = [(path, page) for path in _sources() for page in _pages(path)][request.step - 1]
        return Call("read_file", {"path": path, "page": page})
    return "Each iteration places cache markers, reserves the worst case, calls the model and settles."


@dataclass(frozen=True, slots=True)
class Trial:
    """One run of the demo, and the audit of its ledger."""

    result: Result
    ledger: Report
    bill: Decimal | None = None
    """What the simulator charged, by its own arithmetic."""
    input_bill: Decimal | None = None


async def simulated(strategy: str) -> Trial:
    """Through the real SDK, against a simulator whose cache starts cold."""
    clock = VirtualClock()
    simulator = Simulator(play, clock, latency_s=_SIMULATED_CALL_S, keep_requests=False)
    async with simulator.anthropic() as client:
        trial = await audited(Reader(model=Anthropic(MODEL_ID, client), clock=clock, cache=strategy), Budget(usd=20))
    return Trial(trial.result, trial.ledger, simulator.bill, simulator.input_bill)


async def audited(reader: Reader, budget: Budget) -> Trial:
    """The ledger is in memory and has a throw-away key, so the demo leaves nothing behind."""
    store = MemoryStore()
    result = await reader.replace(store=store).run(TASK, budget=budget)
    return Trial(result, await store.verify())
