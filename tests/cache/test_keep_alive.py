import json
from dataclasses import dataclass

import pytest

from symloop.cache import IDLE_LIMIT_S, CachePolicy, Planner, WaitBegan, WaitEnded
from symloop_strategies.ladder import Ladder
from tests.cache.talk import GPT, SONNET, Talk

FOREVER_S = 10**6


@dataclass
class Eager(Ladder):
    def refresh(self, wait):
        return True


def started(cache, **options):
    talk = Talk(cache, **options)
    talk.first = talk.say(20_000)
    return talk


@pytest.mark.parametrize("model", [SONNET, "anthropic:claude-sonnet-4-6", "anthropic:claude-next", GPT])
@pytest.mark.parametrize(
    "cache", ["adaptive", *(CachePolicy(name, keep_alive=True) for name in ("ladder", "automatic"))]
)
def test_the_whole_prefix_is_read_after_a_35_minute_tool(cache, model):
    talk = started(cache, model=model)
    refreshes = talk.wait("tool", 2100)
    assert refreshes
    for refresh in refreshes:
        assert (refresh.plan.markers, refresh.plan.automatic) == (talk.first.plan.markers, talk.first.plan.automatic)
        assert (refresh.read, refresh.written) == (24_000, {})
    assert talk.call_tools().read == 24_000


def test_a_refresh_is_due_15_seconds_before_the_ttl_counted_from_the_requests_start():
    talk = started("adaptive")
    assert talk.planner.refresh_at() is None
    talk.planner.wait_began("tool", 100)
    assert talk.planner.refresh_at() == 285
    assert not talk.planner.wants_refresh(talk.policy, now=300)


@pytest.mark.parametrize("cache", ["ladder", "off", CachePolicy("adaptive", keep_alive=False)])
def test_nothing_is_refreshed_unless_the_policy_says_so(cache):
    talk = started(cache)
    assert talk.wait("tool", 1200) == []
    assert talk.planner.refresh_at() is None


def test_a_fixed_strategy_gives_up_on_a_person_sooner_than_on_a_tool():
    cache = CachePolicy("ladder", keep_alive=True)
    assert [len(started(cache).wait(kind, FOREVER_S)) for kind in ("user", "tool")] == [4, 24]


def test_one_waits_refreshes_cost_at_most_the_rewrite():
    talk = started(Eager(), model="anthropic:claude-sonnet-4-6")
    assert len(talk.wait("user", FOREVER_S)) == 11  # (1.25 - 0.1) / 0.1


def test_the_uncached_end_of_the_request_counts_in_a_refreshs_price():
    talk = started(CachePolicy("sticky", keep_alive=True))
    talk.call_tools(tokens=50_000)
    assert talk.wait("tool", 1200) == []


def test_refreshes_end_at_the_idle_limit():
    assert len(started(CachePolicy(Eager(), ttl="1h")).wait("user", FOREVER_S)) == IDLE_LIMIT_S // 3585


def test_a_refresh_that_misses_is_the_last():
    talk = started(Eager())
    talk.wait("tool", 285)
    assert talk.send(purpose="refresh", provider_misses=True).miss.cause == "provider"
    assert talk.planner.refresh_at() is None


def test_a_refresh_with_a_placeholder_marks_the_block_that_the_provider_had_marked():
    talk = started("automatic")
    refresh = talk.say(5, purpose="refresh", lasting=4)
    assert (refresh.indexes, refresh.plan.automatic, refresh.written) == ([2, 3], None, {})


def test_a_restored_planner_continues_the_wait():
    talk = started("adaptive")
    talk.wait("user", 100)
    talk.planner = Planner.restore(json.loads(json.dumps(talk.snapshots)))
    assert talk.planner.refresh_at() == 285
    talk.say()
    (ended,) = talk.planner.take_observations()
    assert (type(ended), ended.kind, ended.gap_s, ended.shared) == (WaitEnded, "user", 100, 1)


def test_an_approval_and_the_tool_after_it_are_one_wait_on_a_person():
    talk = started("adaptive")
    talk.planner.take_observations()
    for kind in ("user", "user", "tool"):
        talk.planner.wait_began(kind, 0)
    talk.call_tools()
    assert [(type(seen), seen.kind) for seen in talk.planner.take_observations()] == [
        (WaitBegan, "user"),
        (WaitEnded, "user"),
    ]
