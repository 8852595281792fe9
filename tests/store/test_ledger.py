"""The ledger's contract, on every store."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from symloop.budget import Budget, Exhausted, Settlement
from symloop.errors import ConfigError
from symloop.money import NOTHING, Amount
from symloop.usage import Usage
from tests.store.helpers import ask, body_hash, cost, in_line, kinds, settled, spend


async def test_a_hold_and_its_settlement_are_signed_entries(store):
    hold = await store.reserve(ask(Budget(usd=1), output=(1, 90)))
    assert (hold.amount, hold.output_tokens, hold.request_hash) == (cost(100), 90, body_hash(90))
    assert [(each.id, each.amount) for each in await store.holds()] == [(hold.id, cost(100))]
    (balance,) = await store.settle(hold, Settlement("settled", cost(25), Usage(10, 15, 4)))
    assert (balance.spent, balance.held, balance.uncertain, balance.used) == (cost(25), NOTHING, NOTHING, 25e-6)
    reserved, ended = (entry.fields for entry in await store.entries())
    assert (reserved["request_hash"], reserved["model"], reserved["amount"]) == (body_hash(90), "model", [10**8, 100])
    assert (ended["hold"], ended["usage"]["cache_read_tokens"]) == (hold.id, 4)
    assert (await store.verify()).ok


async def test_calls_without_a_budget_are_still_entered(store):
    assert await spend(store) == ()
    assert await kinds(store) == ["reserved", "settled"]


async def test_the_output_limit_shrinks_to_fit_every_pot_down_to_its_floor(store):
    dollars, tokens = Budget(usd="0.00008"), Budget(tokens=60)
    hold = await store.reserve(ask(dollars, tokens, output=(20, 1000), keep_free=cost(5)))
    assert (hold.output_tokens, hold.amount) == (45, cost(55))
    await store.settle(hold, settled(31))
    with pytest.raises(Exhausted) as refusal:
        await store.reserve(ask(dollars, tokens, output=(20, 1000)))
    assert refusal.value.balance.limit_tokens == 60
    assert [balance.held for balance in await store.balances()] == [NOTHING, NOTHING]
    tokens.top_up(tokens=1)
    assert (await store.reserve(ask(dollars, tokens, output=(20, 1000)))).output_tokens == 20


async def test_one_pot_named_twice_is_charged_once_under_the_tighter_limit(store):
    loose, tight = Budget(tokens=100, usd=1, per="run"), Budget(tokens=15, per="run")
    (balance,) = await spend(store, loose, tight)
    assert (balance.spent, balance.limit_tokens, balance.limit_pico) == (cost(10), 15, 10**12)
    with pytest.raises(Exhausted):
        await spend(store, tight, loose)


async def test_an_unpriced_call_is_refused_by_dollars_and_unknown_under_tokens(store):
    unpriced = Amount(None, 10)
    with pytest.raises(ConfigError, match=r"symloop\.register_model"):
        await store.reserve(ask(Budget(usd=1), fixed=unpriced))
    hold = await store.reserve(ask(Budget(tokens=50), fixed=unpriced))
    (balance,) = await store.settle(hold, Settlement("settled", unpriced))
    assert (balance.spent, balance.held) == (unpriced, NOTHING)


async def test_balances_past_64_bits_stay_exact(store):
    budget, huge = Budget(usd=10**12), Amount(10**23 + 1, 1)
    for _ in range(2):
        (balance,) = await store.settle(await store.reserve(ask(budget, fixed=huge)), Settlement("settled", huge))
    assert balance.spent.pico == 2 * 10**23 + 2
    assert (await store.verify()).ok


async def test_a_bill_above_the_hold_is_recorded_and_flagged(store):
    (balance,) = await store.settle(await store.reserve(ask(Budget(tokens=10))), settled(12))
    assert balance.used == 1.2
    assert (await store.entries(newest_first=True))[0].fields["overrun"]


async def test_asking_or_settling_twice_counts_once(store):
    request = ask(Budget(tokens=100))
    hold = await store.reserve(request)
    assert await store.reserve(request) == hold
    assert await store.settle(hold, settled(7)) == await store.settle(hold, settled(7))
    assert await kinds(store) == ["reserved", "settled"]


async def test_an_uncertain_charge_counts_until_late_usage_or_a_person_corrects_it(store):
    budget = Budget(tokens=25)
    late, by_hand = await store.reserve(ask(budget)), await store.reserve(ask(budget))
    for hold in (late, by_hand):
        await store.settle(hold, Settlement("uncertain", hold.amount, reason="timeout"))
    assert [hold.reason for hold in await store.holds(uncertain=True)] == ["timeout"] * 2
    with pytest.raises(Exhausted):
        await store.reserve(ask(budget))
    await store.settle(late, settled(3))
    assert await store.reconcile(by_hand.id, usd="0.000004", tokens=4) == cost(4)
    (balance,) = await store.balances()
    assert (balance.spent, balance.uncertain) == (cost(7), NOTHING)
    assert (await kinds(store))[-2:] == ["corrected"] * 2
    with pytest.raises(ConfigError, match="No uncertain hold"):
        await store.reconcile(by_hand.id, usd=0)
    assert (await store.verify()).ok


async def test_waiters_are_served_in_order_and_a_small_one_cannot_pass(store):
    budget, served = Budget(tokens=100), []

    async def call(name, tokens):
        hold = await store.reserve(ask(budget, tokens=tokens, id=name))
        served.append(name)
        await store.settle(hold, settled(1))

    first = await store.reserve(ask(budget, tokens=90))
    tasks = [await in_line(store, call(*each)) for each in (("big", 95), ("small", 6), ("last", 95))]
    with pytest.raises(Exhausted):
        await store.reserve(ask(budget, tokens=1, wait=False))
    await store.settle(first, settled(1))
    await asyncio.gather(*tasks)
    assert served == ["big", "small", "last"]


async def test_a_waiter_decides_afresh_and_those_behind_it_go_on(store):
    budget = Budget(tokens=100)
    first = await store.reserve(ask(budget, tokens=80))
    too_big = await in_line(store, store.reserve(ask(budget, tokens=50)))
    flexible = await in_line(store, store.reserve(ask(budget, output=(5, 60))))
    await store.settle(first, settled(70))
    with pytest.raises(Exhausted):
        await too_big
    assert (await flexible).output_tokens == 20


async def test_a_user_waiting_for_their_own_pot_holds_nobody_else_up(store):
    budgets = Budget(tokens=1000), Budget(tokens=15, per="user")
    first = await store.reserve(ask(*budgets))
    waiter = await in_line(store, store.reserve(ask(*budgets)))
    await store.reserve(ask(*budgets, user="bob", wait=False))
    await store.settle(first, Settlement("voided", NOTHING))
    assert (await waiter).amount == cost(10)


async def test_a_cancelled_waiter_gives_up_its_place(store):
    budget = Budget(tokens=100)
    await store.reserve(ask(budget, tokens=90))
    big = await in_line(store, store.reserve(ask(budget, tokens=50)))
    small = await in_line(store, store.reserve(ask(budget, tokens=5)))
    big.cancel()
    assert (await small).amount == cost(5)


async def test_a_waiter_whose_loop_was_closed_loses_its_place(store):
    budget, loop = Budget(tokens=100), asyncio.new_event_loop()
    await store.reserve(ask(budget, tokens=90))
    stranded = await asyncio.to_thread(loop.run_until_complete, in_line(store, store.reserve(ask(budget, tokens=50))))
    loop.set_exception_handler(lambda *_: None)
    loop.close()
    assert (await store.reserve(ask(budget, tokens=5, wait=False))).amount == cost(5)
    assert not stranded.done()


async def test_cancelling_leaves_no_hold_and_loses_no_settlement(store):
    budget = Budget(tokens=1000)
    hold = await store.reserve(ask(budget))
    settling = asyncio.create_task(store.settle(hold, settled(4)))
    reserving = asyncio.create_task(store.reserve(ask(budget)))
    await asyncio.sleep(0)
    for _ in range(3):
        settling.cancel()
        reserving.cancel()
        await asyncio.sleep(0)
    await asyncio.wait([settling, reserving])
    assert settling.cancelled() == reserving.cancelled() == store.durable  # The memory store never suspends.
    (balance,) = await store.balances()
    assert (balance.spent, balance.held) == (cost(4), NOTHING if store.durable else cost(10))


async def test_many_threads_and_loops_spend_all_of_a_budget_and_no_more(store):
    budgets, billed = (Budget(tokens=2000), Budget(tokens=10**6)), []

    async def run(order):
        with suppress(Exhausted):
            while True:
                hold = await store.reserve(ask(*budgets[::order], output=(1, 40)))
                await asyncio.sleep(0)
                billed.append(tokens := hold.amount.tokens - 1)
                await store.settle(hold, settled(tokens))

    async def runs(order):
        await asyncio.gather(*(run(order) for _ in range(30)))

    with ThreadPoolExecutor() as threads:
        list(threads.map(asyncio.run, [runs(1), runs(-1), runs(1)]))
    assert 1990 <= sum(billed) <= 2000
    assert [balance.spent for balance in await store.balances()] == [cost(sum(billed))] * 2
    assert (await store.verify()).ok


async def test_code_creates_a_named_limit_and_only_the_store_raises_it(store):
    await spend(store, Budget(tokens=15, name="team"))
    with pytest.raises(Exhausted):
        await spend(store, Budget(tokens=1000, name="team"))
    await store.top_up("team", tokens=5)
    assert (await spend(store, Budget(name="team")))[0].used == 1
    limit = await store.set_limit("team", usd="$2")
    assert (limit.limit_pico, limit.limit_tokens) == (2 * 10**12, 20)
    await store.set_limit("team", tokens=None)
    assert (await spend(store, Budget(tokens=1000, name="team")))[0].limit_tokens is None
    assert (await kinds(store)).count("limit") == 4
    assert (await store.verify()).ok


async def test_misuse_of_a_name_is_explained(store):
    with pytest.raises(ConfigError, match="no budget named 'team'"):
        await spend(store, Budget(name="team"))
    with pytest.raises(ConfigError, match="no budget named 'team'"):
        await store.top_up("team", usd=1)
    with pytest.raises(ConfigError, match="would have no limit"):
        await store.set_limit("team")
    await store.set_limit("team", usd=1)
    with pytest.raises(ConfigError, match="has no pot"):
        await store.set_limit("team", user="alice", usd=1)
    with pytest.raises(ConfigError, match="period=None, but the code says"):
        await spend(store, Budget(usd=1, name="team", period="day"))
    await store.set_limit("team", period="day")
    assert await spend(store, Budget(usd=1, name="team", period="day"))


async def test_one_users_limit_can_be_raised_alone(store):
    budget = Budget(tokens=10, name="daily", per="user", period="day")
    for user in ("alice", "alice2"):
        await spend(store, budget, user=user)
    await store.top_up("daily", user="alice", tokens=10)
    assert (await spend(store, budget))[0].limit_tokens == 20
    with pytest.raises(Exhausted):
        await spend(store, budget, user="alice2")
    assert (await spend(store, budget, user="alice2", now=86400))[0].spent == cost(10)
    assert [(limit.user, limit.limit_tokens) for limit in await store.limits("daily")] == [(None, 10), ("alice", 20)]
    (today,) = await store.balances(user="alice")
    assert (today.spent, today.limit_tokens) == (NOTHING, 20)
    assert [balance.spent for balance in await store.balances(user="alice", past=True)] == [cost(20), NOTHING]
    assert (await store.verify()).ok


async def test_balances_and_entries_come_in_pages(store):
    await store.set_limit("unused", usd=1)
    for name in ("a", "ab", "b"):
        await spend(store, Budget(tokens=10, name=name))
    first = await store.balances(limit=2)
    rest = await store.balances(after=first[-1].pot)
    assert [balance.pot for balance in first + rest] == ["name=a", "name=ab", "name=b", "name=unused"]
    assert [balance.pot for balance in await store.balances(name="a")] == ["name=a"]
    entries = [entry async for entry in store.export()]
    assert len(entries) == 10
    assert await store.entries(after=entries[2].position, limit=2) == entries[3:5]
    assert await store.entries(before=entries[5].position, limit=2, newest_first=True) == entries[4:2:-1]


@pytest.mark.parametrize("url", ["memory"], indirect=True)
async def test_the_memory_store_does_not_grow_with_finished_runs(store):
    class Owner:
        pass

    kept, twin = Owner(), Owner()
    store.forget_with(kept, run="kept")
    store.forget_with(twin, run="kept")
    await spend(store, Budget(tokens=99, per="run"), run="kept")
    del twin
    for number in range(1100):
        store.forget_with(owner := Owner(), run=str(number))
        await spend(store, Budget(tokens=10), Budget(tokens=10, per="run"), run=str(number))
        if number == 5:
            assert (await store.verify())[3:] == (None, None, True)
    del owner
    gc.collect()
    assert [balance.pot for balance in await store.balances()] == ["run=kept"]
    report = await store.verify()
    assert (report.ok, report.entries, report.whole) == (True, 2000, False)
