import json

import pytest

from symloop.cache import CachePolicy, Marker, Pace, WaitBegan, WaitEnded
from symloop_strategies.adaptive import Adaptive
from tests.cache.talk import BOTH, GPT, SONNET, Talk

CLOSED = frozenset({"tool"})
DAY_S = 86_400


def trained(converse, times, refresh=BOTH, apart_s=DAY_S):
    """A new conversation of an agent that has had `times` others."""
    talk = Talk("adaptive", refresh=refresh)
    for number in range(1, times + 1):
        converse(talk)
        talk.wait("user", DAY_S)
        talk = Talk("adaptive", refresh=refresh, learned=json.loads(json.dumps(talk.learned)))
        talk.now = number * apart_s
    return talk


def chat(gap_s, turns=5):
    def converse(talk):
        talk.say()
        for _ in range(turns):
            talk.wait("user", gap_s)
            talk.say()

    return converse


def test_with_nothing_learned_it_writes_for_five_minutes():
    assert Talk("adaptive", refresh=CLOSED).say().plan.ttls == {"5m"}


def test_it_stops_refreshing_for_people_who_never_come_back():
    fresh, wise = Talk("adaptive"), trained(chat(10), 15)
    for talk in (fresh, wise):
        chat(10)(talk)
    assert fresh.wait("user", DAY_S)
    assert not wise.wait("user", DAY_S)


def test_it_keeps_refreshing_for_people_who_do_and_stops_when_they_are_overdue():
    talk = trained(chat(1500), 15)
    talk.say()
    talk.wait("user", 1500)
    assert talk.say().miss is None
    assert len(talk.wait("user", DAY_S)) < 13


@pytest.mark.parametrize(("gap_s", "ttl", "refreshes"), [(9000, "1h", 2), (20_000, "5m", 0)])
def test_it_bridges_hours_with_the_long_ttl_and_leaves_alone_what_it_cannot_bridge(gap_s, ttl, refreshes):
    talk = trained(chat(gap_s), 15)
    assert talk.say().plan.ttls <= {ttl}
    assert len(talk.wait("user", gap_s)) == refreshes


@pytest.mark.parametrize(("refresh", "gap_s", "ttl"), [(CLOSED, 400, "1h"), (BOTH, 400, "5m"), (CLOSED, 10, "5m")])
def test_it_takes_the_long_ttl_only_where_refreshing_cannot_do_better(refresh, gap_s, ttl):
    assert trained(chat(gap_s), 10, refresh).say().plan.ttls == {ttl}


def test_it_never_raises_the_ttl_of_a_warm_conversation():
    talk = Talk("adaptive", refresh=CLOSED)
    talk.say()
    talk.learned = trained(chat(400), 10, CLOSED).learned
    assert talk.call_tools().plan.ttls == {"5m"}
    talk.wait("user", 400)
    assert talk.say().plan.ttls == {"1h"}


def test_the_policys_ttls_bind_it():
    talk = trained(chat(400), 10, CLOSED)
    for policy in (CachePolicy(ttl="5m"), CachePolicy(tools_ttl="5m")):
        talk.cache = policy
        assert talk.say().plan.ttls == {"5m"}


def test_it_stops_writing_a_last_request_that_nobody_reads():
    def look_up(talk):
        talk.say()
        talk.wait("tool", 1)
        return talk.call_tools(tokens=30_000)

    last = look_up(trained(look_up, 40))
    assert (last.read, last.written, last.miss) == (4100, {}, None)


@pytest.mark.parametrize(("apart_s", "written"), [(10, {"5m": 4000}), (DAY_S, {})])
def test_single_calls_write_their_head_only_if_another_comes_in_time(apart_s, written):
    sizes = iter(range(100, 200))
    assert trained(lambda talk: talk.say(next(sizes)), 40, apart_s=apart_s).say(9000).written == written


def test_it_writes_again_once_conversations_go_on():
    talk = trained(Talk.say, 40)
    for _ in range(6):
        talk = Talk("adaptive", learned=talk.learned)
        chat(10, turns=1)(talk)
        talk.wait("user", 0)
    assert Talk("adaptive", learned=talk.learned).say().usage.uncached_tokens == 0


@pytest.mark.parametrize("model", [SONNET, GPT])
def test_one_slot_is_enough_to_read_the_previous_request(model):
    talk = Talk("adaptive", model)
    talk.layers = [(f"layer {number}", "", 1000) for number in (1, 2, 3)]
    pinned = [Marker(2), Marker(3), Marker(4)]
    previous = talk.say(pinned=pinned)
    for _ in range(15):
        sent = talk.call_tools(pinned=pinned)
        assert sent.read == previous.usage.input_tokens
        previous = sent


def test_one_slot_climbs_through_a_turn_wider_than_the_lookback():
    talk, pinned = Talk("adaptive"), [Marker(0), Marker(1), Marker(2)]
    first = talk.say(9000, pinned=pinned)
    assert talk.say(blocks=25, pinned=pinned).read == first.usage.input_tokens
    assert talk.call_tools(pinned=pinned).usage.uncached_tokens == 0


def test_an_edit_of_the_users_last_message_reads_all_before_it():
    talk = Talk("adaptive")
    talk.say(), talk.call_tools(), talk.say()
    asked_at = len(talk.messages) - 1
    for _ in range(12):
        talk.wait("tool", 60)
        talk.call_tools()
    talk.messages[asked_at:] = [("user", "rephrased", 100)]
    sent = talk.send()
    assert sent.read == sent.usage.input_tokens - 100


def test_with_nothing_learned_it_refreshes_for_an_hour_and_a_half_for_a_tool():
    talk = Talk("adaptive")
    talk.say()
    assert len(talk.wait("tool", DAY_S)) == 18


def test_one_late_return_does_not_lengthen_the_refreshing():
    talk = Talk("adaptive")
    talk.say()
    for gap_s in (400, 700, 3000):
        talk.wait("user", gap_s)
        talk.say()
    talk.cache = "adaptive:5m"
    talk.wait("user", DAY_S), talk.say()
    assert len(talk.wait("user", DAY_S)) == 4


def test_old_habits_fade():
    learned = None
    for gap_s in [None] * 10_000 + [400] * 100:
        wait = ("user", 1000, Pace(steps=9))
        learned = Adaptive().learn(learned, WaitBegan(*wait))
        learned = Adaptive().learn(learned, WaitEnded(*wait, gap_s, 1.0)) if gap_s else learned
    talk = Talk("adaptive:5m", learned={"adaptive": learned})
    talk.say()
    assert len(talk.wait("user", 400)) == 1


@pytest.mark.parametrize(("chance_of_next", "written"), [(0, 4000), (1, 4100)])
def test_a_caller_who_knows_that_a_conversation_ends_pays_for_no_write_of_its_prompt(chance_of_next, written):
    assert Talk("adaptive").say(chance_of_next=chance_of_next).written == {"5m": written}
