"""What callers see while the database cannot be written, and what is saved afterwards."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager

import pytest

from symloop.budget import Budget
from symloop.errors import StoreError
from symloop.money import NOTHING
from symloop.store import Append
from tests.store.helpers import KEY, ask, child, cost, open_chat, said, settled, until

durable = pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)
TEAM = Budget(tokens=100, name="team")


@pytest.fixture
def outage(url, request, monkeypatch):
    """SQLite is locked by another program, or PostgreSQL is down."""
    monkeypatch.setattr("symloop.store.backends.sqlite.LOCK_WAIT_S", 0.02)
    monkeypatch.setattr("symloop.store.backends.durable.CANCEL_GRACE_S", 0.02)

    @contextmanager
    def during():
        if url.startswith("sqlite"):
            with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as db:
                db.execute("BEGIN IMMEDIATE")
                yield
        else:
            cluster = request.getfixturevalue("postgres_cluster")
            cluster.stop("fast")
            yield
            cluster.start()

    return during


@durable
async def test_cancelled_callers_are_released_and_their_writes_finish_later_in_order(store, outage):
    lease, hold = await open_chat(store), await store.reserve(ask(TEAM))

    async def step():
        try:
            await store.settle(hold, settled(4), Append(lease, 0, [b"reply"]))
        finally:
            await store.close_session(lease, Append(lease, 1, [b"result"]))

    with outage():
        for work in (step(), store.reserve(ask(TEAM)), open_chat(store, KEY._replace(id="other"))):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(work, 0.05)
    assert (await open_chat(store)).records == [b"reply", b"result"]
    await open_chat(store, KEY._replace(id="other"))
    assert [(balance.spent, balance.held) for balance in await store.balances()] == [(cost(4), NOTHING)]
    assert (await store.verify()).problem is None


@durable
async def test_a_process_exits_during_an_outage_and_leaves_its_hold_to_be_recovered(store, url, outage, short_grace):
    with child("settle_and_exit", url) as process:
        await said(process)
        with outage():
            process.terminate()
            assert await asyncio.to_thread(process.wait, 30) == 0

    async def recovered():
        return [hold.reason for hold in await store.holds(uncertain=True)] == ["process_died"]

    await until(recovered)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_a_paid_reply_is_kept_until_the_disk_has_room(store, url):
    with child("fill_the_disk", url) as process:
        assert [await said(process) for _ in range(2)] == [StoreError.__name__, "still waiting"]
        assert process.wait() == 0
    assert await store.read_session(KEY) == [b"reply" * 100_000]
    assert [(balance.spent, balance.uncertain) for balance in await store.balances()] == [(cost(4), NOTHING)]
