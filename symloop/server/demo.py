"""What `symloop serve --demo` serves: the demo's agent, on a simulated model."""

from __future__ import annotations

from contextlib import suppress

from symloop.agent import Agent
from symloop.demo import MODEL_ID, Reader
from symloop.messages import Text
from symloop.providers import Anthropic
from symloop.server.client_request import ClientRequest, NewInput
from symloop.server.credentials import User
from symloop.server.problems import Problem
from symloop.server.service import Service
from symloop.simulator import Call, Fault, Request, Simulator
from symloop.tools import tool

DEMO_USER = "demo"

_NAME = "demo"
_STEPS_PER_TURN = 4
_SEEDED_KEY = ("demo", "seeded")
_NEEDS_APPROVAL = "File a report about the loop's docstrings."
_BREAKS_OFF = "What if the connection breaks?"

# For each user and session: the questions, each with the system text that its client sends.
_CONVERSATIONS = {
    (DEMO_USER, "budgets"): [("Where is a hold taken?", ""), ("And where does it end?", "")],
    (DEMO_USER, "the-loop"): [("How does the loop work?", ""), ("Can a run be resumed?", "")],
    (DEMO_USER, "a-report"): [(_NEEDS_APPROVAL, "")],
    ("demo-2", "changing-system-text"): [("What is a marker?", "It is 9:00."), ("And a pot?", "It is 9:05.")],
    ("demo-3", "broken-connection"): [(_BREAKS_OFF, "")],
}


class _Demo(Reader):
    max_attempts = 1

    @tool(approval=True)
    async def file_report(self, title: str) -> str:
        """File a report for the maintainers."""
        return "This is a demo, so nothing was filed."


def demo_agent() -> Agent:
    """An agent that reads symloop's own source, played by the simulator."""
    simulator = Simulator(_play, keep_requests=False)
    return _Demo(name=_NAME, model=Anthropic(MODEL_ID, simulator.anthropic()))


async def seed_once(service: Service) -> None:
    """Run a few conversations in a new store, so that each screen of the page has something to show."""
    starts = await service.store.update_document(
        _SEEDED_KEY, lambda seen: {"starts": seen["starts"] + 1 if seen else 1}
    )
    if starts != {"starts": 1}:
        return
    for (user, session_id), turns in _CONVERSATIONS.items():
        for question, system in turns:
            new_input = NewInput(blocks=[Text(question)])
            request = ClientRequest(agent=_NAME, system=(system,) if system else (), new_input=new_input)
            with suppress(Problem):  # One call is meant to fail, and a budget may be spent.
                await service.start(request, user=User.of(user), session_id=session_id)


def _play(request: Request) -> Call | Fault | str:
    if request.prompt == _BREAKS_OFF:
        return Fault.disconnect()
    if request.prompt == _NEEDS_APPROVAL:
        return "Done." if request.results else Call("file_report", {"title": "The loop's docstrings could say more"})
    if request.step % _STEPS_PER_TURN == _STEPS_PER_TURN - 1:
        return "This is a simulated answer. The loop, the tools, the cache markers and the budget were real."
    return Call("read_file", {"path": "agent.py", "page": 1 + request.step % _STEPS_PER_TURN})
