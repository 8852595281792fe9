import itertools
import json
from dataclasses import dataclass
from importlib.metadata import EntryPoint

import pytest

from symloop.cache import (
    CachePolicy,
    describe_strategy,
    find_strategy,
    register_strategy,
    resolve_policy,
    strategy,
    strategy_names,
)
from symloop.errors import ConfigError
from symloop.models import find_model

LEVELS = ("request", "session", "user", "store", "agent")
CLAUDE, GPT, MANAGED = "anthropic:claude-sonnet-5-6", "openai:gpt-6.2-sol", "openai:gpt-5.5"


@dataclass
class Nothing:
    """Marks nothing.

    At all.
    """

    depth: int = 1

    def place(self, layout, held):
        return ()


def resolve(**levels):
    return resolve_policy(**{name: CachePolicy.of(value) for name, value in levels.items()})


@pytest.fixture
def registry(monkeypatch):
    installed = dict(strategy._installed())
    monkeypatch.setattr(strategy, "_found", {})
    monkeypatch.setattr(strategy, "_installed", lambda: installed)
    return installed


def test_the_first_level_that_is_set_switches_caching_but_only_a_request_overrules_the_author():
    for values in itertools.product((None, True, False), repeat=5):
        levels = dict(zip(LEVELS, values, strict=True))
        deciders = ("request", "agent") if levels["agent"] is False else LEVELS
        decider = next((name for name in deciders if levels[name] is not None), "agent")
        policy = resolve(**levels)
        assert (policy.enabled, policy.source) == (levels[decider] is not False, decider.replace("store", "global"))
        assert policy.name == ("adaptive" if policy.enabled else "off")


def test_strategy_and_ttl_each_come_from_the_first_level_that_sets_them():
    for named, timed in itertools.product(range(5), repeat=2):
        levels = {
            level: CachePolicy(
                None if at < named else "sticky" if at == named else "prefix",
                ttl=None if at < timed else "1h" if at == timed else "5m",
            )
            for at, level in enumerate(LEVELS)
        }
        policy = resolve_policy(**levels)
        assert (policy.name, policy.ttl) == ("sticky", "1h")


def test_naming_a_strategy_turns_caching_on_only_on_the_call():
    assert resolve(request="ladder", agent="off").name == "ladder"
    assert not resolve(session="ladder", user=False).enabled
    assert not resolve(request=CachePolicy(ttl="1h"), store=False).enabled
    assert resolve(request=True, agent="off").name == "adaptive"


def test_off_also_ends_keep_alives():
    assert not resolve(user=False, agent=CachePolicy(keep_alive=True)).refreshes


def test_only_code_and_the_request_make_a_policy_explicit():
    assert [resolve(**{level: "ladder"}).explicit for level in LEVELS] == [True, False, False, False, True]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"strategy": "lader"}, "'lader'.*adaptive, automatic, ladder"),
        ({"strategy": 3}, "3 is not a strategy"),
        ({"ttl": "5 minutes"}, "ttl='5 minutes'"),
        ({"tools_ttl": 300}, "tools_ttl=300"),
        ({"enabled": "no"}, "enabled='no'"),
        ({"strategy": "off", "enabled": True}, "contradicts"),
        ({"colour": "red"}, "not a cache policy"),
    ],
)
def test_a_policy_that_cannot_work_is_refused(fields, complaint):
    with pytest.raises(ConfigError, match=complaint):
        CachePolicy.from_json(fields)


def test_a_stored_policy_keeps_only_what_was_set_and_only_names():
    policy = CachePolicy.of("ladder:1h")
    assert policy.to_json() == {"strategy": "ladder", "ttl": "1h"}
    assert CachePolicy.from_json(json.loads(json.dumps(policy.to_json()))) == policy
    with pytest.raises(ConfigError, match="Register the strategy"):
        CachePolicy(Nothing()).to_json()


@pytest.mark.parametrize(
    ("model", "asked", "way_out", "instead"),
    [
        (GPT, "ladder:1h", "Use 30m or 12h", ("ladder", None)),
        (GPT, CachePolicy(tools_ttl="12h"), "Leave it unset", ("adaptive", None)),
        (MANAGED, "ladder", "or use off", ("off", None)),
        ("bedrock:anthropic.claude-sonnet-4-6", "automatic:1h", "use adaptive, ladder", ("adaptive", "1h")),
        (CLAUDE, CachePolicy(ttl="1h", tools_ttl="5m"), "at least as long", ("adaptive", "1h")),
    ],
)
def test_what_a_model_cannot_honour_is_refused_in_code_and_degrades_otherwise(model, asked, way_out, instead):
    model = find_model(model)
    for level in ("request", "agent"):
        with pytest.raises(ConfigError, match=way_out):
            resolve(**{level: asked}).for_model(model)
    for policy, notices in (
        resolve(user=asked).for_model(model),
        resolve(request=asked).for_model(model, lenient=True),
        resolve(request=asked).for_child(CachePolicy()).for_model(model),
    ):
        assert (policy.name, policy.ttl, policy.tools_ttl) == (*instead, None)
        assert len(notices) == 1


def test_the_default_on_a_managed_cache_places_nothing_and_says_why():
    policy, (notice,) = resolve().for_model(find_model(MANAGED))
    assert (policy.enabled, policy.name) == (True, "off")
    assert "manages its own cache" in notice.message


def test_a_sub_agent_follows_its_parent_unless_its_author_turned_caching_off():
    parent = resolve(request="ladder")
    child = parent.for_child(CachePolicy("sticky", ttl="1h"))
    assert (child.name, child.ttl, child.source) == ("ladder", "1h", "request")
    assert not parent.for_child(CachePolicy("off")).enabled
    assert not resolve(user=False).for_child(CachePolicy("sticky")).enabled
    assert resolve().for_child(CachePolicy("sticky")).name == "sticky"


def test_the_description_changes_with_the_behaviour_alone():
    described = [
        resolve(agent=cache).describe() for cache in (None, False, "ladder", "ladder:1h", Nothing(), Nothing(2))
    ]
    assert len(set(described)) == len(described)
    assert resolve(agent=Nothing()).describe() == resolve(request=Nothing()).describe()


def test_a_registered_strategy_is_found_listed_and_described(registry):
    assert register_strategy("nothing")(Nothing) is Nothing
    assert isinstance(resolve(agent="nothing").strategy, Nothing)
    assert "nothing" in strategy_names()
    assert describe_strategy("nothing") == "Marks nothing."


def test_a_name_can_be_taken_once(registry):
    register_strategy("nothing")(Nothing)
    for name in ("nothing", "ladder"):
        with pytest.raises(ConfigError, match="already"):
            register_strategy(name)(Nothing)
    registry["twice"] = [EntryPoint("twice", f"{module}:S", "symloop.strategies") for module in "ab"]
    with pytest.raises(ConfigError, match="a:S and b:S"):
        find_strategy("twice")


def test_a_plugin_may_use_both_an_entry_point_and_the_decorator(registry, tmp_path, monkeypatch):
    (tmp_path / "their_plugin.py").write_text(
        "from symloop.cache import register_strategy\n"
        "@register_strategy('theirs')\n"
        "class Theirs:\n"
        "    def place(self, layout, held): return ()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry["theirs"] = [EntryPoint("theirs", "their_plugin:Theirs", "symloop.strategies")]
    assert type(find_strategy("theirs")).__name__ == "Theirs"
