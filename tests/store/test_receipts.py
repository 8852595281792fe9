"""Holds that outlive their process."""

import pytest

from symloop.budget import Budget
from symloop.money import NOTHING
from tests.store.helpers import ask, cost, settled

durable = pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)
TEAM = Budget(tokens=100, name="team")
KEY = ("job", "nightly", "1")


async def totals(store):
    (balance,) = await store.balances()
    return balance.held, balance.spent, balance.uncertain


@durable
async def test_another_process_collects_the_holds_on_a_receipt_once_their_own_has_ended(store, other):
    first, second, _queued = [await store.reserve(ask(TEAM, is_queued=True)) for _ in range(3)]
    await store.reserve(ask(TEAM, tokens=7))
    await store.attach_receipt(KEY, [first, second], {"batch": None}, expires_in_s=60)
    await store.attach_receipt(KEY, [], {"batch": "b1"}, expires_in_s=60)
    await store.settle(first, settled(4))
    assert await other.adopt_receipts(KEY[:2]) == []
    await store.close()
    assert await totals(other) == (cost(10), cost(4), cost(7))  # The queued hold was never sent, and costs nothing.
    assert [hold.id for hold in await other.holds()] == [second.id]
    assert (await other.verify()).problem is None
    (receipt,) = await other.adopt_receipts(KEY[:2])
    assert (receipt.key, receipt.value, receipt.holds) == (KEY, {"batch": "b1"}, (second,))
    assert await store.adopt_receipts(KEY[:2]) == []
    (balance,) = await other.settle(receipt.holds[0], settled(5))
    assert (balance.held, balance.spent, balance.limit_tokens) == (NOTHING, cost(9), 100)
    await other.drop_receipt(KEY)
    assert await other.adopt_receipts(()) == []


async def test_holds_become_uncertain_when_their_receipt_expires_and_a_late_result_corrects_them(store):
    hold = await store.reserve(ask(TEAM, is_queued=True))
    await store.attach_receipt(KEY, [hold], "b1", expires_in_s=0)
    assert [each.reason for each in await store.holds(uncertain=True)] == ["receipt_expired"]
    await store.settle(hold, settled(3))
    assert await totals(store) == (NOTHING, cost(3), NOTHING)
    assert (await store.verify()).problem is None


@durable
async def test_a_hold_whose_receipt_is_dropped_is_an_ordinary_one_again(store, other):
    await store.attach_receipt(KEY, [await store.reserve(ask(TEAM, is_queued=True))], "b1", expires_in_s=60)
    await store.drop_receipt(KEY)
    await store.close()
    assert await totals(other) == (NOTHING, NOTHING, cost(10))
