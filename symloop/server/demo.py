"""What `symloop serve --demo` serves: the demo's agent, on a simulated model."""

from __future__ import annotations

from symloop.agent import Agent
from symloop.demo import MODEL_ID, Reader
from symloop.messages import Text
from symloop.providers import Anthropic
from symloop.server.client_request import ClientRequest, NewInput
from symloop.server.credentials import User
from symloop.server.service import Service
from symloop.simulator import Call, Request, Simulator

DEMO_USER = "demo"

_NAME = "demo"
_STEPS_PER_TURN = 4
_CONVERSATIONS = {
    "budgets": ("Where is a hold taken?", "And where does it end?"),
    "the-loop": ("How does the loop work?", "What happens when a tool fails?", "Can a run be resumed?"),
}


def demo_agent() -> Agent:
    """An agent that reads symloop's own source, played by the simulator."""
    simulator = Simulator(_play, keep_requests=False)
    return Reader(name=_NAME, model=Anthropic(MODEL_ID, simulator.anthropic()))


async def seed_conversations(service: Service) -> None:
    """Run a few conversations, so that the page has something to show."""
    for session_id, questions in _CONVERSATIONS.items():
        for question in questions:
            request = ClientRequest(agent=_NAME, new_input=NewInput(blocks=[Text(question)]))
            await service.start(request, user=User.of(DEMO_USER), session_id=session_id)


def _play(request: Request) -> Call | str:
    if request.step % _STEPS_PER_TURN == _STEPS_PER_TURN - 1:
        return "This is a simulated answer. The loop, the tools, the cache markers and the budget were real."
    return Call("read_file", {"path": "agent.py", "page": 1 + request.step % _STEPS_PER_TURN})
