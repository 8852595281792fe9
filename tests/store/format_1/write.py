"""Writes the dumps beside this file. It must run with symloop 0.1.0, from the root of that release:

PYTHONPATH=.:strategies python PATH/TO/write.py
"""

import asyncio
import json
import os
import re
import sqlite3
import subprocess
import tempfile
from pathlib import Path

from symloop import Agent, Budget, Preferences, tool
from symloop.budget import Ending
from symloop.clock import VirtualClock
from symloop.providers import Anthropic
from symloop.simulator import Call, Simulator
from symloop.store import open_store
from tests.postgres import find_programs, private_cluster
from tests.store.helpers import ask, cost

HERE = Path(__file__).parent
INSTRUCTIONS = "Answer questions about orders, briefly and in plain words. " * 100


async def lookup(order: int) -> str:
    """Look up an order."""
    return f"Order {order} has shipped."


@tool(approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    return "Refunded."


def script(request):
    if request.prompt.startswith("Refund"):
        return Call("refund", {"order": 7})
    return Call("lookup", {"order": 7}) if request.step == 0 else "It has shipped."


async def fill(url):
    sim = Simulator(script, clock=VirtualClock())
    store = open_store(url)
    agent = Agent(
        name="support",
        model=Anthropic("claude-sonnet-5-6", sim.anthropic()),
        instructions=INSTRUCTIONS,
        tools=[lookup, refund],
        clock=sim.clock,
        store=store,
        budget=[Budget(usd=200, name="team", period="month"), Budget(usd=2, per="user", period="day")],
    )
    waiting = await agent.run("Refund order 7, s'il vous plaît", session="refund/7", user="bob")
    await agent.run("Where is order 7?", session="chat", user="ann")
    await sim.clock.sleep(20)
    await agent.run("Are you sure?", session="chat", user="ann")
    await store.top_up("team", usd=50)
    await store.set_limit("each", usd=1, per="user")
    await store.set_limit("each", user="ann", usd=3)
    await Preferences(store).set("prefix", user="cy")
    await Preferences(store).set("off", user="bob", session="refund/7")
    await store.update_setting(("durable", "bob", "refund/7"), lambda _: {"run/reason": "private"})
    await store.update_setting(("correction", "anthropic:other"), lambda _: [1.5, 20, 8, 1.0])
    for name in ("reconciled", "uncertain"):
        hold = await store.reserve(ask(Budget(tokens=1000, name="raw", per="user"), id=name))
        await store.settle(hold, Ending("uncertain", cost(10), reason="timeout"))
    await store.reconcile("reconciled", usd="0.000004", tokens=4)
    await store.reserve(ask(Budget(tokens=1000, name="raw", per="user"), id="left-open"))
    report = await store.verify()
    facts = {
        "public_key": store.keys.public(),
        "head": report.head,
        "now": sim.clock.now(),
        "approval": waiting.approvals[0].id,
        "bill_usd": str(sim.bill),
        "last_request": sim.requests[-1].body,
    }
    await store.close()
    return facts


def main(folder):
    os.environ["SYMLOOP_KEY_DIR"] = folder
    facts = {"sqlite": asyncio.run(fill(f"sqlite:///{folder}/old.db"))}
    (HERE / "sqlite.sql").write_text("\n".join(sqlite3.connect(f"{folder}/old.db").iterdump()) + "\n")
    with private_cluster() as cluster:
        url = cluster.url("postgres")
        facts["postgres"] = asyncio.run(fill(url))
        dump = subprocess.check_output([find_programs() / "pg_dump", "--inserts", "--no-owner", url], text=True)
    # Without its schema's name and its session's settings, the dump loads into any schema.
    dump = re.sub(r"(?m)^(--|SET |\\|SELECT pg_catalog.set_config).*\n|^\n", "", dump).replace("public.", "")
    (HERE / "postgres.sql").write_text(dump)
    (HERE / "facts.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
