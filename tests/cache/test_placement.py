from types import SimpleNamespace

import pytest

from symloop.cache import AUTOMATIC, CachePolicy, Marker
from symloop.errors import PlacementError
from tests.cache.talk import GPT, Talk


def placing(place):
    return SimpleNamespace(place=lambda layout, held: place(layout))


def layout_of(talk, **options):
    seen = []
    talk.cache = placing(lambda layout: seen.append(layout) or ())
    talk.plan(**options)
    return seen[0]


def codes(sent):
    return [notice.code for notice in sent.plan.notices]


def test_prefix_marks_the_first_and_last_layers_or_else_the_last_tool():
    talk = Talk("prefix")
    talk.layers = [(f"layer {n}", "", 500) for n in (1, 2, 3)]
    assert talk.say().indexes == [2, 4]
    talk.layers = []
    assert talk.say().indexes == [1]


def test_tools_with_a_ttl_of_their_own_get_a_marker():
    assert Talk(CachePolicy("prefix", tools_ttl="1h")).say().plan.markers == (Marker(1, "1h"), Marker(2, "5m"))


def test_automatic_adds_the_top_level_marker():
    plan = Talk("automatic:1h").say().plan
    assert (plan.markers, plan.automatic, plan.ttls) == ((Marker(2, "1h"),), "1h", {"1h"})


def test_the_sticky_anchor_moves_only_with_the_users_turn():
    talk = Talk("sticky")
    assert [sent.indexes for sent in (talk.say(), talk.call_tools(), talk.call_tools(), talk.say())] == [
        [2, 3],
        [2, 3],
        [2, 3],
        [2, 9],
    ]


@pytest.mark.parametrize("estimate", [0.5, 1, 2])
def test_sticky_anchors_where_the_minimum_is_really_reached_whatever_the_estimates(estimate):
    talk = Talk("sticky", estimate=estimate)
    talk.tools = talk.layers = []
    talk.say(400)
    assert talk.call_tools(tokens=100).written == {"5m": 550}
    assert talk.call_tools().read == 550


def test_sticky_finds_the_anchor_of_a_history_that_it_has_not_followed():
    talk = Talk("sticky")
    talk.tools = talk.layers = []
    talk.messages = [("user", "", 10)] + [("tool_use", "", 600)] * 2 + [("tool_result", "", 10)] * 2
    assert talk.call_tools().indexes == [4]


def test_closed_boundaries_are_never_inside_a_run_or_before_a_result():
    talk = Talk()
    kinds = ["user", "user", "thinking", "text", "tool_use", "tool_use", "tool_result", "tool_result", "text", "user"]
    talk.messages = [(kind, "", 10) for kind in kinds]
    layout = layout_of(talk)
    assert [block.index - 3 for block in layout.boundaries()] == [1, 3, 7, 8, 9]
    assert [block.index - 3 for block in layout.turns] == [0, 9]
    assert [block.index for block in layout.markable[-2:]] == [11, 12]


def test_a_truncated_outline_is_as_if_the_rest_had_never_been_added():
    talk = Talk()
    talk.messages = [(kind, "", 10) for kind in ("user", "tool_use", "tool_result", "text", "user", "user")]
    whole = talk.outline()
    while talk.messages:
        talk.messages.pop()
        cut = whole.copy()
        cut.truncate(3 + len(talk.messages))
        assert vars(cut) == vars(talk.outline())
    assert len(whole) == 9


def test_thinking_and_empty_text_are_never_offered():
    talk = Talk()
    talk.messages = [("user", "", 10), ("thinking", "", 10), ("text", "", 0)]
    layout = layout_of(talk)
    assert layout.markable[-1] == layout.tail == layout.blocks[3]


@pytest.mark.parametrize("name", ["automatic", "sticky", "ladder", "adaptive"])
def test_the_newest_marker_goes_before_a_throw_away_note(name):
    sent = Talk(name).say(blocks=2, lasting=4)
    assert (sent.indexes[-1], sent.plan.automatic) == (3, None)


@pytest.mark.parametrize("name", ["ladder", "adaptive"])
def test_the_read_survives_a_turn_of_25_blocks(name):
    talk = Talk(name)
    first = talk.say()
    assert talk.say(blocks=25).read == first.usage.input_tokens


@pytest.mark.parametrize("name", ["ladder", "adaptive"])
def test_tool_results_that_cannot_be_marked_are_reached_by_the_providers_marker(name):
    talk = Talk(name, "openrouter:anthropic/claude-sonnet-5.5")
    previous = talk.say()
    for step in (*[talk.call_tools] * 12, lambda: talk.say(purpose="summary")):
        sent = step()
        assert sent.read == previous.usage.input_tokens
        previous = sent


def test_the_callers_markers_come_first_and_the_ladder_says_what_it_lost():
    talk = Talk("ladder")
    one_left = talk.say(pinned=[Marker(0), Marker(1)])
    assert (one_left.indexes, codes(one_left)) == ([0, 1, 2, 3], ["one_slot"])
    full = talk.say(pinned=[Marker(0), Marker(1), Marker(3)], pinned_automatic="5m")
    assert (full.indexes, full.plan.automatic, codes(full)) == ([0, 1, 3], "5m", ["no_slots"])


def test_the_callers_markers_are_sent_when_caching_is_off():
    assert Talk("off").say(pinned=[Marker(1, "1h")]).plan.markers == (Marker(1, "1h"),)


def test_our_ttls_give_way_to_the_callers():
    assert Talk("ladder").say(pinned_automatic="1h").plan.markers == (Marker(2, "1h"),)
    sent = Talk("ladder:1h").say(pinned=[Marker(0, "5m")])
    assert (sent.plan.ttls, codes(sent)) == ({"5m"}, ["ttl_shortened"])


@pytest.mark.parametrize(
    ("markers", "rule"),
    [
        ([Marker(index) for index in range(5)], "5 markers are too many"),
        ([Marker(0, "5m"), Marker(2, "1h")], "1h marker must not come after the 5m"),
        ([Marker(4)], r"block 4 \(thinking\) cannot carry"),
        ([Marker(99)], "no block 99"),
        ([Marker(1), Marker(1)], "marked twice"),
        ([Marker(1, "12h")], "'12h' is not one of 5m, 1h"),
        ([Marker(5, "1h"), Marker(AUTOMATIC, "5m")], "by the automatic marker"),
    ],
)
def test_an_illegal_placement_names_who_made_it_and_the_rule(markers, rule):
    talk = Talk(placing(lambda layout: markers))
    talk.messages = [("user", "", 10), ("thinking", "", 10), ("user", "", 10)]
    with pytest.raises(PlacementError, match=f"'SimpleNamespace'.*{rule}"):
        talk.plan()
    talk.cache = "off"
    with pytest.raises(PlacementError, match=f"caller's own.*{rule}"):
        talk.plan(pinned=markers)


def test_a_short_prompt_or_an_unknown_model_is_marked_all_the_same_and_explained():
    talk = Talk()
    talk.tools = talk.layers = []
    sent = talk.say(100)
    assert (sent.indexes, codes(sent)) == ([0], ["under_minimum"])
    assert codes(Talk(model="anthropic:claude-next").say()) == ["unknown_model"]


def test_a_failed_attempt_leaves_no_trace():
    talk = Talk()
    talk.say()
    before = talk.planner.snapshot(full=True)
    talk.messages += [("text", "", 10), ("user", "", 10)]
    assert talk.plan().markers == talk.plan().markers
    assert talk.planner.snapshot(full=True) == before


def test_held_markers_fall_with_their_prefix_or_model():
    talk = Talk()
    talk.say(), talk.call_tools(), talk.call_tools()
    talk.messages[3] = ("tool_use", "edited", 50)
    assert talk.call_tools().indexes == [2, 3, 5, 9]
    talk.model = GPT
    assert talk.call_tools().indexes == [2, 11]


@pytest.mark.parametrize("name", ["automatic", "ladder:1h", "adaptive"])
def test_a_summary_reads_what_is_live_and_writes_nothing(name):
    talk = Talk(name)
    last = talk.say()
    summary = talk.say(purpose="summary")
    assert (summary.read, summary.written, summary.miss) == (last.usage.input_tokens, {}, None)
    talk.now += 4000
    assert talk.say(purpose="summary").written == {}


def test_conversations_name_a_cold_prefix_alike_until_they_hold_it():
    first, second, other = Talk(), Talk(), Talk()
    other.layers = [("layer 1", "other", 2000)]
    cold = first.say(10).plan
    assert list(cold.cold_prefixes.values()) == [300, 300]
    assert len(cold.cold_prefixes.keys() & second.say(20).plan.cold_prefixes.keys()) == 1
    assert not cold.cold_prefixes.keys() & other.say(10).plan.cold_prefixes.keys()
    assert not first.say().plan.cold_prefixes
    first.now += 301
    assert cold.cold_prefixes.keys() & first.say().plan.cold_prefixes.keys()
    assert not Talk("off").say().plan.cold_prefixes
