"""The trimming decision, on a conversation driven by hand."""

import json

import pytest

from symloop.cache import STUB_TOKENS, Cause, ClearWhenItPays, Planner, as_trim_policy
from symloop.errors import ConfigError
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
