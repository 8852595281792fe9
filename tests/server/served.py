"""The agents that the tests serve, and the server as a child process."""

import asyncio
import os
from pathlib import Path

from pydantic import BaseModel

from symloop import Agent, tool
from symloop.cli import main
from tests.kit import LONG_INSTRUCTIONS, MODEL, lookup


class Plain(Agent):
    name = "plain"
    model = MODEL
    instructions = LONG_INSTRUCTIONS
    max_output_tokens = 1000
    max_attempts = 1


class Shop(Plain):
    name = "shop"
    tools = [lookup]

    @tool(approval=True)
    async def refund(self, order: int) -> str:
        """Refund an order."""
        return f"Order {order} is refunded."

    @tool
    async def wait_for(self, path: str) -> str:
        """Wait until a file exists."""
        while not Path(path).exists():
            await asyncio.sleep(0.01)
        return "It is there."


class Status(BaseModel):
    shipped: bool


def run_command(arguments, environment, output):
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(arguments)
