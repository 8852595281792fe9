from dataclasses import replace
from itertools import pairwise

from hypothesis import assume, given, settings

from symloop.models import find_model
from symloop.testing import MODELS, Request, Scenario, growing, play, rewound, scenarios

MARKED = [name for name in MODELS if "tool_result" in find_model(name).rules.markable]
BRISK = growing(notes=False).map(lambda requests: (tuple(request._replace(gap_s=1) for request in requests),))
examples = settings(max_examples=40)


def rungs(played):
    return [index for index, _ in played.markers if played.blocks[index].kind not in ("tool", "instructions")]


def slots_left(scenario):
    """Counted as the ladder counts them: a marker of ours that falls on the caller's has still been spent."""
    alone = play("prefix", replace(scenario, pinned=()))[0]
    return 4 - len(scenario.pinned) - len(alone.markers)


@examples
@given(scenarios(BRISK, models=MARKED))
def test_rungs_never_move_and_only_the_newest_is_added(scenario):
    free = slots_left(scenario)
    assume(free >= 2)
    for before, after in pairwise(play("ladder", scenario)):
        newest = max(block.index for block in after.blocks if block.markable)
        assert rungs(after) == sorted({*rungs(before), newest})[-free:]


@examples
@given(scenarios(BRISK, models=MARKED))
def test_reads_cover_the_previous_write(scenario):
    assume(4 - len(scenario.pinned) >= 2)
    for name in ("adaptive", "ladder") if slots_left(scenario) >= 2 else ("adaptive",):
        for before, after in pairwise(each for each in play(name, scenario) if each.purpose == "step"):
            assert after.usage.cache_read_tokens >= before.usage.input_tokens - before.usage.uncached_tokens


@examples
@given(scenarios(rewound().map(lambda requests: (requests,)), models=MARKED))
def test_with_one_slot_it_is_sticky_and_with_none_it_is_prefix(scenario):
    free = slots_left(scenario)
    assume(free < 2)
    for ours, theirs in zip(play("ladder", scenario), play("sticky" if free == 1 else "prefix", scenario), strict=True):
        assert ours.markers == theirs.markers
        assert {"one_slot", "no_slots"} & {notice.code for notice in ours.notices}


@examples
@given(scenarios(models=MARKED))
def test_interleaved_conversations_get_the_markers_that_each_gets_alone(scenario):
    together = play("ladder", scenario)
    for number, requests in enumerate(scenario.conversations):
        alone = play("ladder", replace(scenario, conversations=(requests,)))
        assert [each.markers for each in alone] == [each.markers for each in together if each.conversation == number]


@examples
@given(scenarios(models=MARKED))
def test_the_final_markers_are_legal_with_the_callers_among_them(scenario):
    for played in play("ladder", scenario):
        ttls = [ttl for _, ttl in played.markers]
        assert set(scenario.pinned) <= set(played.markers)
        assert len({index for index, _ in played.markers}) == len(ttls) <= 4
        assert ("5m", "1h") not in pairwise(ttls)


def test_input_that_is_not_read_grows_linearly_where_stickys_grows_with_the_square():
    def unread(name, steps):
        loop = (Request((("user", 1000),)), *[Request((("tool_use", 50), ("tool_result", 950)))] * (steps - 1))
        played = play(name, Scenario((loop,), layers=(0,)))
        return sum(each.usage.input_tokens - each.usage.cache_read_tokens for each in played)

    assert [unread("ladder", steps) for steps in (16, 64)] == [16_000, 64_000]
    assert unread("sticky", 64) > 15 * unread("sticky", 16)
