"""The agent that workers run in the tests. It knows nothing of Temporal. Files in $FOLDER record and steer it."""

import asyncio
import os
from pathlib import Path

from symloop import Agent, Context, tool
from symloop.cli import main
from symloop.store.backends import postgres
from tests.kit import LONG_INSTRUCTIONS, MODEL, lookup


async def work(context):
    folder = Path(os.environ["FOLDER"])
    with (folder / context.session_id).open("a") as file:
        print(os.getpid(), file=file)
    while (folder / "slow").exists():
        await asyncio.sleep(0.02)
    return "Worked."


class Clerk(Agent):
    model = MODEL
    instructions = LONG_INSTRUCTIONS
    tools = [lookup]

    @tool
    async def ship(self, context: Context) -> str:
        return await work(context)

    @tool(idempotent=True)
    async def track(self, context: Context) -> str:
        return await work(context)

    @tool(approval=True)
    async def refund(self, context: Context) -> str:
        return await work(context)


def run_worker(arguments, environment, log):
    """`symloop worker`, in a child of the fork server."""
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    postgres.GRACE_S = 1.0
    main(["worker", *arguments])
