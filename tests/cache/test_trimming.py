"""The trimming decision, on a conversation driven by hand."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from symloop.cache import AUTOMATIC, STUB_TOKENS, Cause, ClearWhenItPays, Marker, Outline, Planner, as_trim_policy
from symloop.cache.markers import broken_rule
from symloop.errors import ConfigError
from symloop.models import find_model
from symloop.testing import check_trim_policy, interleaved, play, scenarios, tool_loop
from tests.cache.talk import GPT, SONNET, Talk


def step(talk, tokens=1500, gap_s=5, policy=ClearWhenItPays()):  # noqa: B008
    """One more turn of a trimmed run: what was cleared before it, and how it was billed."""
    talk.wait("tool", gap_s)
    talk.messages += [("tool_use", "", 50), ("tool_result", "", tokens)]
    cleared = talk.planner.clear(talk.outline(), policy, now=talk.now)
    for each in cleared:
        talk.messages[each.index - 3] = (each.kind, "stub", STUB_TOKENS)
    return cleared, talk.send(is_trimmed=True)


def started(cache="adaptive", model=SONNET):
    talk = Talk(cache, model, refresh=frozenset())
    talk.say(5000)
    return talk


@pytest.mark.parametrize(("cache", "model"), [("adaptive", SONNET), ("ladder:1h", SONNET), ("adaptive", GPT)])
def test_clearings_are_rare_spare_ten_turns_and_read_all_that_was_cleared_before(cache, model):
    talk, read_at_least, clearings = started(cache, model), 9000, 0
    for _ in range(120):
        cleared, sent = step(talk)
        assert [size for kind, _, size in talk.messages if kind == "tool_result"][-10:].count(STUB_TOKENS) == 0
        assert (sent.miss and sent.miss.cause) == (Cause.CLEARED if cleared else None)
        if cleared:
            assert sent.read == read_at_least
            read_at_least, clearings = talk.prefixes[cleared[-1].index].tokens, clearings + 1
    assert 2 <= clearings <= 6


def test_a_cold_cache_is_cleared_for_nothing_and_a_warm_one_is_left_alone():
    for gap_s, count in ((5, 0), (400, 3)):
        talk = started()
        for _ in range(12):
            step(talk)
        assert len(step(talk, gap_s=gap_s)[0]) == count


def test_a_provider_that_caches_unasked_is_not_taken_for_cold():
    talk = started("off", "openai:gpt-5.5")
    assert not any(step(talk)[0] for _ in range(15))


def test_a_restored_planner_does_not_offer_again_what_was_passed_over():
    class NewestOnly:
        def clear(self, history):
            return history.clearable[2:]

    talk = started()
    assert [len(step(talk, policy=NewestOnly())[0]) for _ in range(4)] == [0, 0, 0, 1]
    talk.planner = Planner.restore([json.loads(json.dumps(talk.planner.snapshot(full=True)))])
    assert [len(step(talk, policy=NewestOnly())[0]) for _ in range(3)] == [0, 0, 1]


@pytest.mark.parametrize("answer", [None, [3], [[]]])
def test_a_policy_may_clear_only_what_it_was_offered(answer):
    talk, policy = started(), type("Wrong", (), {"clear": lambda self, history: answer})()
    step(talk)
    with pytest.raises(ConfigError, match="must return items of history"):
        step(talk, policy=policy)


@pytest.mark.parametrize("value", ["yes", 10, [], {}])
def test_what_is_no_policy_is_refused(value):
    with pytest.raises(ConfigError, match="not a trimming policy"):
        as_trim_policy(value)


def test_the_built_in_policy_keeps_the_rules():
    check_trim_policy(ClearWhenItPays, keep_turns=10, examples=30)


class Forgetful:
    def __init__(self):
        self.calls = 0

    def clear(self, history):
        self.calls += 1
        return history.clearable[: self.calls % 2]


@pytest.mark.parametrize(
    ("policy", "keep_turns", "complaint"), [(Forgetful, 1, "not pure"), (ClearWhenItPays(1), 2, "last 2 turns")]
)
def test_a_planted_bug_is_caught(policy, keep_turns, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_trim_policy(policy, keep_turns=keep_turns, models=[SONNET], examples=30)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(scenarios(interleaved(tool_loop(max_requests=20))), st.sampled_from(["adaptive", "ladder", "sticky", "prefix"]))
def test_markers_stay_legal_beside_the_anchor(scenario, strategy):
    model = find_model(scenario.model)
    for request in play(strategy if model.rules.slots else "off", scenario, trim=ClearWhenItPays(2)):
        markers = [*request.markers, *([Marker(AUTOMATIC, request.automatic)] if request.automatic else [])]
        outline = Outline(model, {})
        for block in request.blocks:
            outline.add(block.kind, block.tokens, b"", block.markable)
        assert broken_rule(markers, outline) is None
