import gc
import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from symloop.budget import Balance, Budget, Scope
from symloop.errors import ConfigError

SCOPE = Scope("run", "session", "alice", durable=True)
any_text = st.text(st.characters() | st.sampled_from("/=%#\0\ud800"), min_size=1, max_size=100)


def key(budget, now=0, **changes):
    return budget.pot(SCOPE._replace(**changes), now).key


@pytest.mark.parametrize("usd", [0.5, "0.50", "$0.5", Decimal("0.5")])
def test_amounts_as_people_write_them_are_exact(usd):
    assert Budget(usd=usd).pot(SCOPE, 0).limit_pico == 500_000_000_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a limit"),
        ({"usd": -1}, "usd=-1"),
        ({"usd": float("nan")}, "usd=nan"),
        ({"usd": "1,000"}, "usd='1,000'"),
        ({"tokens": -1}, "tokens=-1"),
        ({"tokens": 1.5}, "tokens=1.5"),
        ({"tokens": True}, "tokens=True"),
        ({"usd": 1, "name": " "}, "cannot name"),
        ({"usd": 1, "per": "day"}, "per='day'"),
        ({"usd": 1, "period": "week"}, "period='week'"),
    ],
)
def test_a_bad_budget_names_the_value(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Budget(**arguments)


def test_a_plain_budget_is_its_own_pot_in_every_run():
    budget = Budget(usd=1)
    assert key(budget) == key(budget, run="other", user="bob") != key(Budget(usd=1))


@pytest.mark.parametrize("per", ["run", "session"])
def test_a_resumed_run_finds_its_pot_with_any_object(per):
    assert key(Budget(usd=1, per=per), durable=False) == key(Budget(usd=2, per=per), durable=False)
    assert key(Budget(usd=1, per=per)) != key(Budget(usd=1, per=per), **{per: "other"})


@pytest.mark.parametrize("shape", [{"per": "user"}, {"period": "day"}])
def test_user_and_periodic_pots_outlive_the_object_only_on_a_durable_store(shape):
    first, second = Budget(usd=1, **shape), Budget(usd=1, **shape)
    assert key(first) == key(second)
    assert key(first, durable=False) != key(second, durable=False)


@pytest.mark.parametrize("user", [None, ""])
def test_a_per_user_budget_needs_a_user(user):
    with pytest.raises(ConfigError, match="Pass user="):
        key(Budget(usd=1, per="user"), user=user)


@pytest.mark.parametrize(("period", "before", "after"), [("day", "01-31", "02-01"), ("month", "01", "02")])
def test_periods_roll_over_at_midnight_utc(period, before, after):
    midnight, budget = datetime(2027, 2, 1, tzinfo=UTC).timestamp(), Budget(usd=1, period=period)
    assert key(budget, midnight - 0.001) == f"{period}=2027-{before}"
    assert key(budget, midnight) == f"{period}=2027-{after}"


@given(any_text, any_text, any_text.filter(str.strip), any_text.filter(str.strip))
def test_no_user_or_name_can_pose_as_another(user, other_user, name, other_name):
    one = key(Budget(usd=1, name=name, per="user"), user=user)
    other = key(Budget(usd=1, name=other_name, per="user"), user=other_user)
    assert (one == other) == ((user, name) == (other_user, other_name))
    assert one.count("/") == 1
    assert Balance(one, 1, 1).label.isprintable()


def test_long_user_ids_stay_apart_in_short_keys():
    first, second = (key(Budget(usd=1, per="user"), user="語" * 5000 + last) for last in "ab")
    assert first != second
    assert len(first) < 200


def test_a_label_says_which_pot():
    pot = key(Budget(usd=1, name="help desk", per="user", period="day"))
    assert Balance(pot, 1, None).label == "budget 'help desk' for user 'alice' on 1970-01-01"


def test_a_top_up_raises_only_a_limit_that_exists_in_code():
    budget = Budget(usd="0.10")
    budget.top_up(usd=0.2)
    assert budget.usd == Decimal("0.3")
    with pytest.raises(ConfigError, match="no limit in tokens"):
        budget.top_up(usd=1, tokens=5)
    assert budget.usd == Decimal("0.3")
    with pytest.raises(ConfigError, match="lives in the store"):
        Budget(usd=1, name="team").top_up(usd=1)


def test_a_saved_budget_is_the_live_object_or_else_the_same_pot():
    budget = Budget(usd="0.0000001", tokens=7)
    saved, pot = json.loads(json.dumps(budget.to_json())), key(budget)
    assert Budget.from_json(saved) is budget
    del budget
    gc.collect()
    restored = Budget.from_json(saved)
    assert (key(restored), restored.usd, restored.tokens) == (pot, Decimal("0.0000001"), 7)
