"""What only PostgreSQL has to get through: restarts, lost answers and locks held elsewhere."""

import asyncio
import select
from contextlib import ExitStack

import psycopg
import pytest

from symloop.budget import Budget
from symloop.errors import StoreError
from symloop.money import NOTHING
from symloop.store import Append
from symloop.store.backends import postgres
from tests.store.helpers import KEY, ask, child, cost, kinds, open_chat, settled, spend, until

pytestmark = pytest.mark.parametrize("url", ["postgres"], indirect=True)
TEAM = Budget(tokens=100, name="team")


@pytest.fixture
def lose_answer(monkeypatch):
    """Call it to have the next commit go through, and then look as if the connection had dropped."""
    query, losses = postgres._PostgresConnection.query, []

    def lossy(self, *statements):
        rows = query(self, *statements)
        if losses and len(statements) > 1 and statements[-1][0] == "COMMIT":
            raise losses.pop()
        return rows

    monkeypatch.setattr(postgres._PostgresConnection, "query", lossy)
    return lambda: losses.append(psycopg.OperationalError("the connection is lost"))


async def test_while_it_is_down_nothing_is_reserved_and_usage_is_settled_after(
    store, other, postgres_cluster, monkeypatch
):
    monkeypatch.setattr(postgres, "DOWN_PATIENCE_S", 0.2)
    lease = await open_chat(store)
    hold, _ = await store.reserve(ask(TEAM)), await store.reserve(ask(TEAM))
    postgres_cluster.stop("fast")
    settling = asyncio.create_task(store.settle(hold, settled(4), Append(lease, 0, [b"reply"])))
    with pytest.raises(StoreError, match="server is up"):
        await store.reserve(ask(TEAM))
    assert not settling.done()
    await asyncio.to_thread(postgres_cluster.start)
    await settling
    (balance,) = await other.balances()
    assert (balance.spent, balance.held, balance.uncertain) == (cost(4), cost(10), NOTHING)
    assert await other.read_session(KEY) == [b"reply"]


async def test_eight_processes_overspend_by_nothing_through_a_crash_of_the_database(store, url, postgres_cluster):
    with ExitStack() as stack:
        processes = [stack.enter_context(child("drain", url, 20_000, 50)) for _ in range(8)]
        assert select.select([process.stdout for process in processes], [], [], 60)[0]  # Whichever starts first.
        postgres_cluster.stop("immediate")
        postgres_cluster.start()
        billed = sum(int(bill) for process in processes for bill in process.stdout)
        assert [process.wait() for process in processes] == [0] * 8
    (balance,) = await store.balances(name="team")
    assert 19_000 < billed <= 20_000
    assert balance.spent == cost(billed)
    assert (await store.verify()).problem is None


async def test_a_commit_whose_answer_is_lost_counts_once(store, lose_answer):
    await spend(store, TEAM)
    lose_answer()
    hold = await store.reserve(ask(TEAM))
    lose_answer()
    assert (await store.settle(hold, settled(4)))[0].spent == cost(14)
    lose_answer()
    with pytest.raises(StoreError, match="may or may not"):
        await store.top_up("team", tokens=1)
    assert (await store.limits())[0].limit_tokens == 101
    assert (await store.verify())[:1] == (6,)
    assert (await store.verify()).ok


async def test_a_hold_that_its_caller_never_heard_of_is_voided(store, lose_answer, monkeypatch):
    await spend(store, TEAM)
    monkeypatch.setattr(postgres, "DOWN_PATIENCE_S", 1e-9)
    lose_answer()
    with pytest.raises(StoreError):
        await store.reserve(ask(TEAM))

    async def voided():
        return (await kinds(store))[-2:] == ["reserved", "voided"]

    await until(voided)
    assert (await store.balances())[0].held == NOTHING


async def test_a_locked_budget_does_not_hold_up_an_unrelated_one(store, url):
    await spend(store, TEAM)
    with psycopg.connect(url) as db:
        db.execute("SELECT pg_advisory_xact_lock(%s)", [postgres._lock_id("name=team")])
        stuck = asyncio.gather(*(spend(store, TEAM) for _ in range(5)))
        assert (await spend(store, Budget(tokens=10)))[0].used == 1
        assert not stuck.done()
    assert len(await stuck) == 5
