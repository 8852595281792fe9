import json
from decimal import Decimal

import pytest

from symloop.cache import Cause, Miss, Planner
from symloop.usage import Usage
from tests.cache.talk import Talk


def setting(name, value):
    return lambda talk: setattr(talk, name, value)


def edit_result(talk):
    talk.messages[2] = ("tool_result", "trimmed", 500)


CHANGES = [
    (setting("tools", [("search", "", 1000), ("fetch", "v2", 1000)]), Cause.TOOLS_CHANGED, "fetch changed"),
    (setting("tools", [("fetch", "", 1000), ("search", "", 1000)]), Cause.TOOLS_CHANGED, "their order changed"),
    (
        setting("tools", [("search", "", 1000), ("get", "", 1000)]),
        Cause.TOOLS_CHANGED,
        "fetch was removed, get was added",
    ),
    (setting("layers", [("layer 1", "it is noon", 2000)]), Cause.INSTRUCTIONS_CHANGED, "layer 1 changed"),
    (setting("settings", {"thinking": "a"}), Cause.SETTING_CHANGED, "thinking changed"),
    (edit_result, Cause.MESSAGE_CHANGED, "block 3 of the messages (tool_result) differs"),
    (setting("model", "anthropic:claude-opus-5-6"), Cause.MODEL_CHANGED, "to anthropic:claude-opus-5-6"),
    (setting("now", 412), Cause.EXPIRED, "unused for 412 s, with a TTL of 5m"),
    (setting("cache", "ladder:1h"), Cause.TTL_RAISED, "written again for 1h"),
]


def under_way(*args, **options):
    talk = Talk(*args, **options)
    for step in (talk.say, talk.call_tools, talk.call_tools):
        assert step().miss is None
        talk.wait("tool", 0)
    return talk


def reloaded(snapshots):
    return Planner.restore(json.loads(json.dumps(snapshots)))


@pytest.mark.parametrize(("change", "cause", "detail"), CHANGES)
def test_each_cause_is_named_and_a_restored_planner_names_it_too(change, cause, detail):
    talk, restored, from_one = under_way(), under_way(), under_way()
    restored.planner = reloaded(restored.snapshots)
    from_one.planner = reloaded([from_one.planner.snapshot(full=True)])
    sent = []
    for each in (talk, restored, from_one):
        change(each)
        sent.append(each.call_tools())
    assert sent[0].miss.cause == cause
    assert detail in sent[0].miss.detail
    assert len({(each.miss, each.plan.markers) for each in sent}) == 1
    assert talk.call_tools().miss is None


def test_a_miss_is_priced_at_what_the_lost_tokens_cost_over_a_read():
    talk = under_way()
    talk.now += 301
    miss = talk.call_tools().miss
    assert (miss.tokens, miss.cost) == (5200, 5200 * (Decimal("2.50") - Decimal("0.10")) / 10**6)
    assert Miss.from_json(json.loads(json.dumps(miss.to_json()))) == miss


def test_an_unpriced_miss_has_no_cost():
    talk = under_way(model="anthropic:claude-next")
    talk.now += 301
    assert talk.call_tools().miss.cost is None


def test_an_entry_beyond_the_lookback():
    assert under_way("automatic").say(blocks=25).miss.cause == Cause.BEYOND_LOOKBACK


def test_a_miss_on_the_providers_side():
    assert under_way().call_tools(provider_misses=True).miss.cause == Cause.PROVIDER


def test_a_prefix_under_the_minimum_counts_only_what_was_marked():
    talk = Talk("prefix")
    talk.tools, talk.layers = [], [("layer 1", "", 100)]
    talk.say(5000)
    miss = talk.say().miss
    assert (miss.cause, miss.tokens) == (Cause.UNDER_MINIMUM, 100)


def test_drift_is_named_even_while_the_prompt_is_too_short_to_cache():
    talk = Talk()
    talk.tools, talk.layers = [], [("layer 1", "noon", 20)]
    talk.say(10)
    talk.layers = [("layer 1", "one o'clock", 20)]
    assert talk.say(10).miss.cause == Cause.INSTRUCTIONS_CHANGED


def test_compaction_is_not_blamed_on_the_agent():
    talk = under_way()
    talk.say(purpose="summary")
    talk.messages = []
    assert talk.say(800).miss.cause == Cause.COMPACTED


def test_on_a_managed_cache_only_our_own_changes_are_named():
    talk = under_way(None, "openai:gpt-5.5")
    assert talk.call_tools(provider_misses=True).miss is None
    talk.tools = talk.tools[:1]
    assert talk.call_tools().miss.cause == Cause.TOOLS_CHANGED


def test_nothing_is_a_miss_when_caching_is_off_or_reads_are_unreported():
    off = under_way("off")
    off.tools = []
    assert off.call_tools().miss is None
    talk = under_way()
    for usage in (Usage(5200, 1), None):
        assert talk.planner.record(talk.outline(), talk.plan(), usage, started_at=0) is None


def test_a_snapshot_does_not_grow_with_the_history_or_the_tools():
    talk = Talk("adaptive")
    talk.tools = [(f"tool {number}", "", 50) for number in range(200)]
    talk.say()
    for _ in range(60):
        talk.wait("tool", 5)
        talk.call_tools()
    assert max(len(json.dumps(snapshot)) for snapshot in talk.snapshots[1:]) < 900


def test_the_last_snapshot_alone_is_enough_to_go_on_reading():
    talk, twin = under_way(), under_way()
    twin.planner = reloaded(twin.snapshots[-1:])
    assert twin.call_tools().plan.markers == talk.call_tools().plan.markers
