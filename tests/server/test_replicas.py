"""Two servers on one PostgreSQL store, with no sticky routing."""

import asyncio
import itertools
from contextlib import AsyncExitStack, asynccontextmanager
from decimal import Decimal

import pytest

from symloop import CachePolicy
from symloop.simulator import Call
from tests.kit import assert_each_reads_the_last, looks_up
from tests.server.kit import (
    AGENTS,
    ORDER_TOOL,
    SETTINGS,
    as_user,
    in_process,
    on,
    result_for,
    serving,
    simulator_for_today,
)
from tests.server.served import Plain, Shop
from tests.store.helpers import new_store


@asynccontextmanager
async def replicas(count, sim, url, **settings):
    """They share only the database: what a process remembers, it keeps by store and by agent."""
    async with AsyncExitStack() as stack:
        sites = []
        for _ in range(count):
            store = new_store(url)
            stack.push_async_callback(store.close)
            agents = on(sim, Plain, **settings), on(sim, Shop, **settings)
            sites.append(await stack.enter_async_context(in_process(sim, *agents, store=store)))
        yield itertools.cycle(sites)


async def stored_session(sim, sites):
    sim.script = looks_up(2)
    for wait_s in (10, 400, 20, 700, 30, 10):
        (await next(sites).ask("Where are they?", model="shop", session="talk")).raise_for_status()
        await sim.clock.sleep(wait_s)


async def clients_own_loop(sim, sites):
    sim.script = lambda request: Call("order", {"id": request.step})
    contents = ["Where are they?"]
    for wait_s in (10, 400, 20, 700, 30, 10):
        calls = (await next(sites).ask(*contents, tools=[ORDER_TOOL])).json()["content"]
        contents += [calls, result_for(calls[0])]
        await sim.clock.sleep(wait_s)


@pytest.mark.parametrize("converse", [stored_session, clients_own_loop])
async def test_alternating_replicas_send_what_one_would(postgres_url, postgres_cluster, converse):
    sent = []
    for count, url in ((1, postgres_url), (2, postgres_cluster.new_store_url())):
        sim = simulator_for_today()
        async with replicas(count, sim, url) as sites:
            await converse(sim, sites)
            assert await next(sites).pot() == {"spent": sim.bill, "held": 0, "uncertain": 0}
        sent.append([(each.started_at, each.markers, each.read_tokens, each.cost) for each in sim.requests])
    assert sent[0] == sent[1]


async def test_only_the_replica_that_ran_the_last_turn_keeps_a_session_warm(sim, postgres_url):
    async with replicas(2, sim, postgres_url, cache=CachePolicy("ladder", keep_alive=True)) as sites:
        for _ in range(2):
            await sim.clock.sleep(100)
            await next(sites).ask("Hello", session="talk")
        last_turn = sim.clock.now()
        await sim.clock.sleep(900)
        assert [request.started_at - last_turn for request in sim.requests[2:]] == [285, 570, 855]
        await next(sites).ask("Hello", session="talk")
        assert_each_reads_the_last(sim.requests)
        await next(sites).put(SETTINGS, json={"enabled": False}, headers=as_user())
        await sim.clock.sleep(900)
        assert len(sim.requests) == 6


async def test_a_session_deleted_through_one_replica_is_gone_from_the_other(sim, postgres_url):
    async with replicas(2, sim, postgres_url) as sites:
        first, second = next(sites), next(sites)
        sim.script = ["A.", "B."]
        await first.ask("One?", session="talk")
        await second.delete("/api/sessions/talk", headers=as_user())
        await second.ask("Two?", session="talk")
        (await first.ask("Two?", "B.", "Three?", session="talk")).raise_for_status()
    assert b"One?" not in sim.requests[-1].raw


async def test_a_replica_is_not_ready_and_spends_nothing_while_the_database_is_down(
    sim, postgres_url, postgres_cluster, monkeypatch
):
    monkeypatch.setattr("symloop.store.backends.postgres.DOWN_PATIENCE_S", 0.01)
    async with replicas(1, sim, postgres_url) as sites:
        site = next(sites)
        postgres_cluster.stop()
        responses = await asyncio.gather(site.get("/healthz"), site.get("/readyz"), site.ask("Hello"))
        postgres_cluster.start()
        assert ([response.status_code for response in responses], sim.requests) == ([200, 503, 503], [])
        assert (await site.get("/readyz")).status_code == 200


def test_two_processes_alternate_the_turns_of_a_session_for_the_bill_of_one(
    tmp_path, environment, provider, postgres_url
):
    provider.script = looks_up(2)
    arguments = (*AGENTS, "--store", postgres_url)
    with serving(tmp_path, *arguments, **environment) as first, serving(tmp_path, *arguments, **environment) as second:
        bills = []
        # The first conversation leaves the agent's prefix cached, for both of the others alike.
        for name, servers in (("0", [first]), ("1", [first] * 4), ("2", [first, second] * 2)):
            replies = [server.ask(f"Order {name}?", model="shop", session=name).json() for server in servers]
            bills.append(sum(Decimal(reply["symloop"]["cost_usd"]) for reply in replies))
        assert bills[1] == bills[2]
        assert second.pot()["spent"] == sum(request.cost for request in provider.requests)
    assert_each_reads_the_last(provider.requests[-12:])


async def test_a_double_submit_on_two_replicas_runs_once(sim, postgres_url):
    sim.script = lambda request: (
        Call("lookup", {"order": 7}) if request.prompt == "Go." and not request.results else "A."
    )
    async with replicas(2, sim, postgres_url) as sites:
        pair = next(sites), next(sites)
        for session in ("a", "b", "c"):
            await pair[0].ask("One?", model="shop", session=session)
            both = await asyncio.gather(
                *(site.ask("One?", "A.", "Go.", model="shop", session=session) for site in pair)
            )
            assert sorted(response.status_code for response in both) == [200, 409]
    assert sum(bool(request.results) for request in sim.requests) == 3
