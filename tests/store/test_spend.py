"""The spend report and reconciling, on every store."""

import random
import time
from datetime import UTC, datetime, timedelta

import pytest

from symloop.budget import Budget, Settlement
from symloop.budget.balance import NO_TOTALS, effect
from symloop.errors import ConfigError
from symloop.money import NOTHING, Amount
from symloop.store import MemoryStore
from symloop.usage import Usage
from tests.store.helpers import ask, cost, kinds, settled


async def call(store, settlement, *budgets, user="ann", **labels):
    hold = await store.reserve(ask(*budgets, tokens=100, **labels)._replace(user=user))
    await store.settle(hold, settlement)
    return hold


def uncertain(tokens):
    return Settlement("uncertain", cost(tokens), reason="timeout")


async def test_calls_are_reported_by_each_of_their_labels(store):
    first = Settlement("settled", cost(30), Usage(20, 10, 15, 5), saved_pico=-7)
    await call(store, first, agent="faq", session="s", tags={"tenant": "ä/\0"})
    await call(store, uncertain(20), user="bob", session="s", model="other")
    await call(store, Settlement("voided", NOTHING))

    async def report(by, **options):
        return [(line.value, line.spent.tokens, line.uncertain.tokens) for line in await store.spend(by, **options)]

    assert await report("model") == [("model", 30, 0), ("other", 0, 20)]
    assert await report("user") == [("ann", 30, 0), ("bob", 0, 20)]
    assert await report("session") == [("ann/s", 30, 0), ("bob/s", 0, 20)]
    assert await report("tenant") == [("ä/\0", 30, 0), (None, 0, 20)]
    assert await report("session", user="bob") == [("s", 0, 20)]
    assert await report("user", user="ann") == [("ann", 30, 0)]
    (line,) = await store.spend("agent", user="ann")
    assert (line.calls, line.saved_pico, line.input_tokens, line.cache_read_tokens) == (1, -7, 20, 15)
    assert await store.tag_names() == ["tenant"]
    labels = {name: (await store.entries())[1].fields[name] for name in ("agent", "user", "session", "tags")}
    assert labels == {"agent": "faq", "user": "ann", "session": "s", "tags": {"tenant": "ä/\0"}}


async def test_every_report_adds_up_to_the_ledger_whatever_happens_to_the_calls(store, monkeypatch):
    monkeypatch.setattr("symloop.store.ledger.spend.COUNTED_PER_COMMIT", 7)
    chance, holds = random.Random(5), []
    for _ in range(60):
        amount = Amount(chance.randrange(10**20), chance.randrange(100))
        kind, unconfirmed = chance.choice(["settled", "uncertain", "voided"]), chance.choice([NOTHING, cost(3)])
        settlement = Settlement(kind, amount, unconfirmed=unconfirmed)
        if holds and chance.random() < 0.3:
            await store.settle(chance.choice(holds), settlement)
        else:
            tags = chance.choice([{}, {"tenant": "a"}, {"tenant": "b"}])
            holds.append(await call(store, settlement, user=chance.choice(["ann", "bob", None]), tags=tags))
    for hold in (await store.holds(uncertain=True))[::2]:
        await store.reconcile(hold.id, usd="0.01")
    ledger = NO_TOTALS
    async for entry in store.export():
        ledger = ledger.plus(effect(entry.fields))
    for by in ("model", "user", "agent", "day", "tenant"):
        lines = await store.spend(by)
        assert sum(line.spent_pico for line in lines) == ledger.spent.pico > 2**64
        assert sum(line.uncertain_pico for line in lines) == ledger.uncertain.pico > 0
    assert (await store.verify()).problem is None


@pytest.mark.parametrize("url", ["memory", "sqlite"], indirect=True)
async def test_a_correction_counts_on_the_day_of_its_call(store, monkeypatch):
    today, now = datetime.now(UTC).date(), time.time()
    hold = await call(store, uncertain(50))
    monkeypatch.setattr(time, "time", lambda: now + 86400)
    await call(store, settled(1))
    await store.reconcile(hold.id, usd="0.000005", tokens=5)
    tomorrow = today + timedelta(days=1)
    days = [(line.value, line.spent, line.uncertain) for line in await store.spend("day")]
    assert days == [(str(today), cost(5), NOTHING), (str(tomorrow), cost(1), NOTHING)]
    assert [line.spent for line in await store.spend(since=tomorrow)] == [cost(1)]
    assert [line.spent for line in await store.spend(until=str(today))] == [cost(5)]


async def test_an_unconfirmed_part_stays_uncertain_through_a_repeat_until_it_is_reconciled(store):
    partly = Settlement("settled", cost(30), reason="hosted_tool", unconfirmed=cost(50))
    hold = await call(store, partly, Budget(tokens=100))
    (balance,) = await store.settle(hold, partly)
    assert (balance.spent, balance.uncertain, balance.held) == (cost(30), cost(50), NOTHING)
    assert (await store.verify()).ok
    await store.reconcile(hold.id, usd="0.000002", tokens=2)
    assert [(balance.spent, balance.uncertain) for balance in await store.balances()] == [(cost(32), NOTHING)]
    assert await kinds(store) == ["reserved", "settled", "corrected"]
    assert [(line.calls, line.spent) for line in await store.spend()] == [(1, cost(32))]


async def test_an_invoice_is_shared_among_the_uncertain_charges_of_its_model(store):
    budget = Budget(usd=1, per="run")
    await call(store, settled(40), model="acme:big")
    for run, tokens in (("a", 10), ("b", 20), ("c", 70)):
        await call(store, uncertain(tokens), budget, run=run, model="acme:big")
    await call(store, uncertain(5), model="acme:small")
    for usd, problem in (("0.00003", "is less than"), ("0.00015", "is more than")):
        with pytest.raises(ConfigError, match=problem):
            await store.reconcile_all(usd=usd, model="big")
    with pytest.raises(ConfigError, match="No uncertain charge"):
        await store.reconcile_all(usd=0, until="2020-01-01")
    outcome = await store.reconcile_all(usd="0.000050000001", model="big")
    assert (outcome.charges, outcome.settled_pico, outcome.billed_pico) == (3, 40 * 10**6, 10**7 + 1)
    assert [round(balance.spent.pico, -1) for balance in await store.balances()] == [10**6, 2 * 10**6, 7 * 10**6]
    report = [(line.value, line.spent_pico, line.uncertain_pico) for line in await store.spend()]
    assert report == [("acme:big", 50 * 10**6 + 1, 0), ("acme:small", 0, 5 * 10**6)]
    assert (await store.verify()).ok


async def test_the_memory_store_still_adds_up_when_it_has_dropped_old_lines(monkeypatch):
    monkeypatch.setattr("symloop.store.backends.memory_tables.SPEND_LINES_KEPT", 10)
    store = MemoryStore()
    for number in range(30):
        await call(store, settled(1), user=None, session=str(number))
    lines = await store.spend("session")
    assert (len(lines), lines[0].value, sum(line.calls for line in lines)) == (11, None, 30)
