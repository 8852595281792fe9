"""Kill a spending process at a random moment, 100 times, then check the ledger against the simulator's bill."""

import asyncio
import os
import random
import tempfile

from symloop.simulator import Simulator
from symloop.store import open_store
from tests.troubled import kill_at_random, troubled_script

KILLS = 100


async def main(folder):
    sim, url = Simulator(troubled_script(0, fault_rate=0), keep_requests=False), f"sqlite:///{folder}/crashes.db"
    with sim.serve() as address:
        os.environ.update(sim.environ(address), XDG_DATA_HOME=folder, XDG_CONFIG_HOME=folder)
        await kill_at_random(url, KILLS, random.Random(0))
    store = open_store(url)
    (balance,) = await store.balances(name="fleet")
    report = await store.verify()
    print(f"{KILLS} kills. The ledger verifies: {report.ok}. Simulated bill ${sim.bill:.2f}.")
    print(f"Spent ${balance.spent.usd:.2f}, uncertain ${balance.uncertain.usd:.2f}, held ${balance.held.usd:.2f}.")
    assert report.ok
    assert sim.bill <= balance.spent.usd + balance.uncertain.usd
    await store.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(scratch))
