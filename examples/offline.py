"""Lets each example run with no key: without one, a scripted simulator stands in for the model."""

import os

from symloop.providers import Anthropic
from symloop.simulator import Simulator

MODEL_ID = "claude-sonnet-5-6"


def live_or_scripted(script):
    if os.environ.get("ANTHROPIC_API_KEY"):
        return f"anthropic:{MODEL_ID}"
    print("No ANTHROPIC_API_KEY, so the model is simulated, and so are the costs.")
    return Anthropic(MODEL_ID, Simulator(script).anthropic())
