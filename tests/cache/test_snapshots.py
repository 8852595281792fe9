"""Stored hints: those of store format 1 carry over, and damaged ones cost money and nothing else."""

import copy
import json
from pathlib import Path

import pytest

from symloop.cache import Planner
from symloop.cache.upgrade import upgrade_learned, upgrade_snapshot
from tests.cache.test_adaptive import CLOSED, chat, trained

# What version 0.1 stored for the conversation that `under_way` has.
FORMAT_1 = json.loads(Path(__file__).with_name("format_1.json").read_text())
JUNK = (None, "junk", -7, 0.5, 10**12, [], ["junk"], {}, {"junk": []})


def stored(value):
    return json.loads(json.dumps(value))


def under_way():
    talk = trained(chat(400), 3, CLOSED)
    talk.say(), talk.wait("user", 400), talk.say(), talk.wait("tool", 5)
    return talk


def damaged(value):
    """The value with each of its parts in turn replaced by junk, or left out."""
    yield from JUNK
    keys = list(value) if isinstance(value, dict) else range(len(value))[:1] if isinstance(value, list) else ()
    for key in keys:
        for part in damaged(value[key]):
            changed = value.copy()
            changed[key] = part
            yield changed
        changed = value.copy()
        del changed[key]
        yield changed


def test_a_conversation_stored_in_format_1_goes_on_as_if_it_had_never_stopped():
    talk, upgraded = under_way(), under_way()
    upgraded.planner = Planner.restore(stored([upgrade_snapshot(each) for each in FORMAT_1["snapshots"]]))
    upgraded.learned = stored(upgrade_learned(FORMAT_1["learned"]))
    assert upgraded.learned == stored(talk.learned)
    assert upgraded.planner.snapshot() == talk.planner.snapshot()
    assert upgraded.call_tools().read == talk.call_tools().read > 0


def test_an_upgrade_leaves_alone_what_is_new_or_a_users_own_and_drops_what_is_damaged():
    talk = under_way()
    assert upgrade_snapshot(stored(talk.snapshots[0])) == stored(talk.snapshots[0])
    assert upgrade_learned(stored(talk.learned) | {"mine": [1]}) == stored(talk.learned) | {"mine": [1]}
    assert all(isinstance(upgrade_snapshot(each), dict) for each in damaged(FORMAT_1["snapshots"][0]))
    assert all(isinstance(upgrade_learned(each), dict) for each in damaged(FORMAT_1["learned"]))


@pytest.mark.parametrize("snapshot", [{}, {"version": 3}, FORMAT_1["snapshots"][-1]])
def test_a_snapshot_of_another_version_gives_a_new_planner(snapshot):
    assert Planner.restore([*under_way().snapshots, snapshot]).snapshot() == Planner().snapshot()


def test_no_damage_to_a_snapshot_or_to_what_was_learned_stops_a_conversation():
    start = under_way()
    snapshot, learned = stored(start.planner.snapshot(full=True)), stored(start.learned["adaptive"])
    cases = [(each, learned) for each in damaged(snapshot)] + [(snapshot, each) for each in damaged(learned)]
    for each_snapshot, each_learned in cases:
        talk = copy.copy(start)
        talk.messages, talk.caches, talk.snapshots = start.messages.copy(), {}, []
        talk.planner, talk.learned = Planner.restore([each_snapshot]), {"adaptive": each_learned}
        talk.wait("tool", 300)
        assert talk.call_tools().usage.input_tokens == 4800
