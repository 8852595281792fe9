"""Real processes that share a store, and die."""

import asyncio
import hashlib
import os
import random
import signal
from decimal import Decimal

import pytest

from symloop import Agent, Budget, tool
from symloop.simulator import Call, Reply
from symloop.store import open_store
from tests.children import CHILDREN
from tests.kit import LONG_INSTRUCTIONS, MODEL, agent_on
from tests.troubled import exit_codes, kill_at_random, start_fleet, troubled_script


async def test_four_processes_on_one_file_never_overspend(served, sqlite):
    served.script, served.miss_rate, served.bytes_per_token = troubled_script(4), 0.3, 1
    fleet = await start_fleet(4, sqlite, "5", 12)
    assert await exit_codes(fleet) == [0] * 4
    (balance,) = await open_store(sqlite).balances(name="fleet")
    assert 1 < served.bill <= balance.spent.usd + balance.uncertain.usd <= Decimal(5)
    assert (await open_store(sqlite).verify()).ok


async def test_eight_processes_on_postgres_never_overspend_through_a_restart(served, postgres_url, postgres_cluster):
    served.script, served.miss_rate = troubled_script(8, fault_rate=0.05), 0.3
    fleet = await start_fleet(8, postgres_url, "4", 50)
    while served.bill < 0.5:
        await asyncio.sleep(0.01)
    await asyncio.to_thread(postgres_cluster.stop)
    await asyncio.sleep(1)
    at_restart = served.bill
    await asyncio.to_thread(postgres_cluster.start)
    assert await exit_codes(fleet) == [0] * 8

    store = open_store(postgres_url)
    (balance,) = await store.balances(name="fleet")
    assert at_restart < served.bill <= balance.spent.usd + balance.uncertain.usd <= Decimal(4)
    assert balance.used > 0.9
    assert balance.held.pico == 0
    assert (await store.verify()).ok
    reserved = {entry.fields.get("request_hash") async for entry in store.export()}
    assert {hashlib.sha256(request.raw).hexdigest() for request in served.requests} <= reserved
    await store.close()


async def test_no_request_leaves_while_postgres_is_down_and_usage_is_settled_afterwards(
    sim, postgres_url, postgres_cluster
):
    async def script(request):
        if not request.step:
            await asyncio.to_thread(postgres_cluster.stop)
        return "Done." if request.step else Call("lookup", {"order": 1})

    sim.script = script
    run = asyncio.create_task(agent_on(sim, store=postgres_url, budget=Budget(usd=1, name="one")).run("Go"))
    while postgres_cluster.running:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.5)
    assert len(sim.requests) == 1
    await asyncio.to_thread(postgres_cluster.start)
    assert (await run).output == "Done."
    (balance,) = await open_store(postgres_url).balances(name="one")
    assert (balance.spent.usd, balance.uncertain.usd) == (sim.bill, 0)
    await open_store(postgres_url).close()


async def test_after_kills_the_ledger_verifies_and_covers_the_bill(served, sqlite):
    served.script = troubled_script(0, fault_rate=0)
    await kill_at_random(sqlite, 3, random.Random(0))
    (balance,) = await open_store(sqlite).balances(name="fleet")
    assert balance.held.pico == 0
    assert 0 < served.bill <= balance.spent.usd + balance.uncertain.usd
    assert (await open_store(sqlite).verify()).ok


async def in_a_new_process(*arguments):
    process = CHILDREN.Process(target=work, args=(dict(os.environ), *arguments))
    process.start()
    await asyncio.to_thread(process.join)
    return process.exitcode


def work(environment, store, trail, prompt, die_at=None):
    os.environ.update(environment)
    happenings = iter(range(1000))

    def maybe_die(event=None):
        if next(happenings) == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    @tool
    async def act(name: str):
        with trail.open("a") as file:
            print(name, file=file)
        maybe_die()
        return f"{name} is done. " * 50

    agent = Agent(model=MODEL, instructions=LONG_INSTRUCTIONS, tools=[act], store=store, subscribers=[maybe_die])
    result = agent.run_sync(prompt, session="s") if prompt else agent.resume_sync("s")
    assert result.output == "Done."


# A step is eight happenings: the call's start and end, then each tool's start, work and end.
@pytest.mark.parametrize("die_at", range(9, 18))
async def test_a_session_killed_at_any_point_of_a_step_resumes_in_a_new_process(served, sqlite, tmp_path, die_at):
    def script(request):
        calls = [Call("act", {"name": f"{request.step}{letter}"}) for letter in "ab"]
        return Reply(calls=calls, thinking="Next.") if request.step < 3 else "Done."

    served.script, trail = script, tmp_path / "trail"
    assert await in_a_new_process(sqlite, trail, "Go", die_at) == -signal.SIGKILL
    last = served.requests[-1]
    first = len(served.requests)
    assert await in_a_new_process(sqlite, trail, None) == 0

    acts = trail.read_text().split()
    assert len(acts) == len(set(acts)) >= 4
    assert {request.status for request in served.requests} == {200}
    assert served.requests[first].read_tokens == last.read_tokens + last.write_tokens
    assert (await open_store(sqlite).verify()).ok
