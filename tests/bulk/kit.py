"""What the tests of jobs share."""

from decimal import Decimal

from symloop import Agent
from symloop.clock import VirtualClock
from symloop.providers import Anthropic, OpenAI, OpenAIChat
from symloop.simulator import Simulator, Tiers
from tests.kit import LONG_INSTRUCTIONS

DAY = 86_400
PROVIDERS = {
    "claude": lambda sim: Anthropic("claude-sonnet-5-6", sim.anthropic()),
    "responses": lambda sim: OpenAI("gpt-6.2-sol", sim.openai()),
    "chat": lambda sim: OpenAIChat("gpt-4.1", sim.openai()),
    "flex": lambda sim: OpenAI("gpt-6.1-terra", sim.openai()),
}


def echo(request):
    return f"Read {request.prompt.split('.')[0]}"


def simulator(script=echo, rate_limit=None, **tiers):
    return Simulator(script, VirtualClock(), tiers=Tiers(**tiers), rate_limit=rate_limit)


def extractor(sim, provider="claude", **settings):
    return Agent(model=PROVIDERS[provider](sim), clock=sim.clock, **{"instructions": LONG_INSTRUCTIONS} | settings)


def documents(count, words=300):
    return [f"Document {number}. " + f"Line {number} of the invoice. " * words for number in range(count)]


def answers(count):
    return [f"Read Document {number}" for number in range(count)]


def outputs(results):
    return [getattr(result, "output", result) for result in results]


def tiers_used(sim):
    return [request.tier for request in sim.requests if request.status == 200]


async def charged(store):
    """What the ledger has as spent, and as uncertain."""
    rows = await store.spend(by="model")
    return sum((row.spent.usd for row in rows), Decimal()), sum((row.uncertain.usd for row in rows), Decimal())
