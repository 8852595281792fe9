"""Who decides a named limit, the code or the operator, and what a refusal says."""

import pytest

from symloop.budget import Budget, Exhausted, Settlement
from symloop.money import Amount
from tests.store.helpers import ask, cost, spend


async def limit_after_deploying(store, **amounts):
    (balance,) = await spend(store, Budget(name="team", **amounts), tokens=1)
    return balance.limit_tokens


async def test_code_lowers_a_limit_at_once_and_an_operators_change_stands_until_the_code_lowers_it(store):
    assert [await limit_after_deploying(store, tokens=tokens) for tokens in (200, 50)] == [200, 50]
    await store.set_limit("team", tokens=500)
    assert await limit_after_deploying(store, tokens=50) == 500
    assert await limit_after_deploying(store, tokens=50, usd=1) == 500
    assert [await limit_after_deploying(store, tokens=tokens) for tokens in (80, 900, 300)] == [500, 500, 300]
    reasons = [entry.fields["reason"] async for entry in store.export() if entry.fields["kind"] == "limit"]
    assert reasons == ["created", "lowered_in_code", "set", "lowered_in_code", "lowered_in_code"]
    assert (await store.verify()).ok


async def test_a_higher_amount_in_code_raises_nothing_and_warns_once(store, caplog):
    assert [await limit_after_deploying(store, tokens=tokens) for tokens in (50, 200, 200)] == [50, 50, 50]
    (warning,) = caplog.messages
    assert "symloop budget set" in warning


async def test_old_code_that_still_runs_does_not_undo_an_operators_change(store):
    old, new = Budget(tokens=200, name="team"), Budget(tokens=50, name="team")
    await spend(store, old)
    await spend(store, new)
    await store.set_limit("team", tokens=100)
    assert [(await spend(store, budget))[0].limit_tokens for budget in (old, new)] == [100, 100]


async def test_without_their_own_limit_a_user_is_under_everyones_again(store):
    budget = Budget(tokens=100, name="each", per="user")
    await store.declare(budget)
    await store.set_limit("each", user="alice", tokens=0)
    assert [await store.remove_limit("each", user="alice") for _ in range(2)] == [True, False]
    assert (await spend(store, budget))[0].limit_tokens == 100
    assert (await store.verify()).ok


async def test_a_refusal_says_which_budget_what_is_left_what_was_needed_and_when_it_resets(store):
    budget = Budget(usd="0.0001", name="daily", per="user", period="day")
    await store.settle(await store.reserve(ask(budget)), Settlement("settled", cost(60), unconfirmed=cost(10)))
    with pytest.raises(Exhausted) as refusal:
        await store.reserve(ask(budget, tokens=25, output=(10, 50)))
    assert (refusal.value.left, refusal.value.needed) == (Amount(30 * 10**6, 0), cost(35))
    assert str(refusal.value) == (
        "The budget 'daily' for user 'alice' on 1970-01-01 has no room for this call: $0.00003 of $0.0001 is left, "
        "and the call needs $0.000035 in case it costs the most that it can. "
        "Uncertain charges take up $0.00001 until they are reconciled. It resets at 1970-01-02 00:00 UTC."
    )
