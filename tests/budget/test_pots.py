import gc
import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from symloop.budget import Balance, Budget, Scope, check_tags, job_budget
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
def test_with_no_agents_name_user_and_periodic_pots_outlive_the_object_only_on_a_durable_store(shape):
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


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize("shape", [{"per": "user"}, {"period": "day"}, {"per": "tenant", "period": "month"}])
def test_an_unnamed_divided_budget_belongs_to_its_agents_name_on_every_store(shape, durable):
    def of(agent, declared=True):
        return key(Budget(usd=1, **shape), agent=agent, declared=declared, durable=durable, tags={"tenant": "acme"})

    assert of("faq") == of("faq") == of("faq", declared=False) != of("research")


def test_a_plain_budget_belongs_to_the_agents_name_only_if_it_is_declared_there_and_there_is_a_database():
    assert key(Budget(usd=1), agent="faq", declared=True) == "agent=faq"
    for scope in ({"declared": False}, {"declared": True, "durable": False}):
        assert key(Budget(usd=1), agent="faq", **scope) != key(Budget(usd=1), agent="faq", **scope)


def test_one_object_on_two_agents_stays_one_pot():
    shared = Budget(usd=1)
    assert key(shared, agent="faq", declared=True) == key(shared, agent="research", declared=True)


def test_a_budget_per_tag_needs_the_tag_and_says_whose_pot_it_is():
    budget = Budget(usd=1, name="plan", per="tenant", period="month")
    with pytest.raises(ConfigError, match=r'Pass tags=\{"tenant"'):
        key(budget, tags={"team": "a"})
    balance = Balance(key(budget, tags={"tenant": "a/b"}), 1, None)
    assert balance.label == "budget 'plan' for tenant 'a/b' in 1970-01"
    assert (balance.parts.owner, balance.parts.resets_at) == ("a/b", 31 * 86400)


@pytest.mark.parametrize(
    "tags",
    [["a"], {"user": "a"}, {"a=b": "c"}, {"a": 7}, {"a": " "}, {"a": "x" * 201}, {f"t{n}": "a" for n in range(17)}],
)
def test_bad_tags_are_refused(tags):
    with pytest.raises(ConfigError, match="tag"):
        check_tags(tags)


def test_a_jobs_pot_is_found_by_its_name_under_the_limit_that_the_code_gives_now():
    first, again = job_budget("nightly/7", usd=1), Budget.from_json(job_budget("nightly/7").to_json())
    assert (key(first), again.usd) == (key(again), None)
    assert Balance(key(first), 1, None).label == "budget of job 'nightly/7'"
