"""Several processes on one database, and what is left when they die."""

import asyncio
import signal
from contextlib import ExitStack

import pytest

from symloop.budget import Budget, Exhausted
from symloop.errors import SessionError, StoreError
from symloop.money import NOTHING
from symloop.store import Append
from tests.store.helpers import KEY, ask, child, cost, in_line, kinds, open_chat, said, settled, spend, sql, until

pytestmark = pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)
TEAM = Budget(tokens=100, name="team")


async def test_processes_that_start_together_spend_all_of_one_budget_and_no_more(store, url):
    with ExitStack() as stack:
        processes = [stack.enter_context(child("drain", url, 4000, 25)) for _ in range(4)]
        billed = sum(int(bill) for process in processes for bill in process.stdout)
        assert [process.wait() for process in processes] == [0] * 4
    assert 3990 <= billed <= 4000
    assert [balance.spent for balance in await store.balances()] == [cost(billed)] * 2
    assert (await store.verify()).problem is None


async def test_a_stopped_process_keeps_what_it_holds_and_a_dead_one_does_not(store, url, short_grace):
    with child("hold", url) as process:
        await said(process)
        process.send_signal(signal.SIGSTOP)
        assert [(balance.held, balance.uncertain) for balance in await store.balances()] == [(cost(60), NOTHING)]
        with pytest.raises(SessionError):
            await open_chat(store, wait_s=0)
        reserving = await in_line(store, store.reserve(ask(TEAM, output=(1, 80))))
        opening = await in_line(store, open_chat(store))
    assert (await reserving).amount == cost(40)
    assert (await opening).records == [b"asked"]
    assert [(hold.amount, hold.reason) for hold in await store.holds(uncertain=True)] == [(cost(60), "process_died")]
    assert (await store.verify()).problem is None


async def test_after_kills_at_any_moment_the_ledger_covers_every_bill(store, url, short_grace):
    billed = 0
    for bills in (1, 17, 60):
        with child("drain", url, 10**8, 10) as process:
            billed += sum([int(await said(process)) for _ in range(bills)])
            process.kill()
            billed += sum(map(int, process.stdout))

    async def all_reaped():
        return not await store.holds()

    await until(all_reaped)
    (balance,) = await store.balances(name="team")
    assert balance.spent.tokens <= billed <= balance.spent.tokens + balance.uncertain.tokens
    assert (await store.verify()).problem is None


async def test_a_writer_that_was_taken_for_dead_corrects_its_charge_and_loses_its_lease(store, other):
    lease = await open_chat(store)
    hold = await store.reserve(ask(TEAM))
    await store.close()
    assert (await other.balances())[0].uncertain == cost(10)
    await open_chat(other, wait_s=0)
    with pytest.raises(SessionError, match="no longer held"):
        await store.settle(hold, settled(4), Append(lease, 0, [b"late"]))
    assert [(balance.spent, balance.uncertain) for balance in await other.balances()] == [(cost(4), NOTHING)]
    assert (await kinds(store))[-2:] == ["uncertain", "corrected"]
    assert await store.read_session(KEY) == []


async def test_a_waiter_in_another_process_is_not_passed(store, other):
    first = await store.reserve(ask(TEAM, tokens=60))
    waiter = await in_line(other, other.reserve(ask(TEAM, tokens=70)))
    with pytest.raises(Exhausted):
        await store.reserve(ask(TEAM, tokens=1, wait=False))
    await store.settle(first, settled(1))
    await waiter
    assert (await store.reserve(ask(TEAM, tokens=1, wait=False))).amount == cost(1)


async def test_a_process_that_reopens_a_session_goes_behind_one_that_waits(store, other):
    lease = await open_chat(store)
    waiter = await in_line(other, open_chat(other))
    await store.close_session(lease)
    with pytest.raises(SessionError):
        await open_chat(store, wait_s=0)
    assert (await waiter).uid == lease.uid


async def test_a_store_works_on_both_sides_of_a_fork(store, url):
    with child("fork", url) as process:
        assert await said(process) == "[0, 0]"
        assert process.wait() == 0
    assert [(balance.spent, balance.uncertain) for balance in await store.balances()] == [(cost(30), NOTHING)]
    assert "corrected" not in await kinds(store)
    assert (await store.verify()).problem is None


async def test_a_store_from_a_newer_version_is_refused_untouched(store, other, url):
    await spend(store)
    await store.close()
    sql(url, "UPDATE symloop_schema SET version = 3")
    for operation in (spend(other), other.verify()):
        with pytest.raises(StoreError, match="schema version 3"):
            await operation
    assert sql(url, "SELECT count(*), max(version) FROM symloop_entries, symloop_schema") == [(2, 3)]


async def test_a_write_that_the_database_refuses_fails_alone_and_loses_no_money(store, url):
    hold, lease = await store.reserve(ask(TEAM)), await open_chat(store)
    sql(url, "DROP TABLE symloop_records")
    log = Append(await open_chat(store, KEY._replace(id="other")), 0, [b"a private reply"])
    results = await asyncio.gather(
        store.settle(hold, settled(4), log),
        store.close_session(lease, log._replace(lease=lease)),
        spend(store, TEAM),
        return_exceptions=True,
    )
    assert [type(result) for result in results] == [StoreError, StoreError, tuple]
    assert "private" not in str(results[0])

    async def charged():
        return (await store.balances())[0].spent == cost(14)

    await until(charged)
    assert (await open_chat(store)).records == []
    assert (await store.verify()).problem is None
