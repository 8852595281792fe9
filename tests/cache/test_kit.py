import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

from symloop import Session
from symloop.cache import AUTOMATIC, Cause, Marker, Miss
from symloop.testing import assert_stable_prefix, check_strategy


class Tail:
    def place(self, layout, held):
        return (Marker(layout.markable[-1].index),) if layout.slots and layout.markable else ()


class IgnoresTheCaller(Tail):
    def place(self, layout, held):
        return tuple(Marker(block.index) for block in layout.markable[-4:])


class MarksAnyBlock(Tail):
    def place(self, layout, held):
        return (Marker(max(0, len(layout.blocks) - 2)),)[: layout.slots]


class LongAfterShort(Tail):
    def place(self, layout, held):
        ends = layout.markable[-2:]
        return tuple(Marker(block.index, ttl) for block, ttl in zip(ends, layout.rules.ttls, strict=False))[
            : layout.slots
        ]


class KnowsOnlyClaude(Tail):
    def place(self, layout, held):
        return tuple(Marker(marker.index, "1h") for marker in super().place(layout, held))


class AlwaysAutomatic(Tail):
    def place(self, layout, held):
        return (Marker(AUTOMATIC),)[: layout.slots]


class NeedsInstructions(Tail):
    def place(self, layout, held):
        return (Marker(layout.instructions[-1].index),)[: layout.slots]


class ReturnsIndexes(Tail):
    def place(self, layout, held):
        return (0,)


class TossesACoin(Tail):
    def place(self, layout, held):
        return super().place(layout, held) if random.random() < 0.5 else ()


class KeepsItsOwnAnchor(Tail):
    anchor = 0

    def place(self, layout, held):
        markers = [Marker(block.index) for block in layout.markable if block.index >= self.anchor][:1]
        self.anchor = len(layout.blocks) - 1
        return tuple(markers[: layout.slots])


class CountsItsRefreshes(Tail):
    sent = 0

    def refresh(self, wait):
        self.sent += 1
        return self.sent % 3 != 0


class ForgetsToAnswer(Tail):
    def refresh(self, wait):
        pass


class LearnsInPlace(Tail):
    def learn(self, learned, observation):
        learned = learned or {"seen": 0}
        learned["seen"] += 1
        return learned


class LearnsASet(Tail):
    def learn(self, learned, observation):
        return {type(observation).__name__}


class NeverForgets(Tail):
    def learn(self, learned, observation):
        return (learned or "") + "."


@pytest.mark.parametrize("strategy", ["off", "prefix", "automatic", "sticky", "ladder", Tail()])
def test_sound_strategies_pass(strategy):
    check_strategy(strategy, examples=30)


def test_adaptive_passes():
    check_strategy("adaptive", examples=120)


@pytest.mark.parametrize(
    ("strategy", "rule"),
    [
        (IgnoresTheCaller, "too many for layout.slots"),
        (MarksAnyBlock, "cannot carry a marker"),
        (LongAfterShort, "1h marker must not come after the 5m"),
        (KnowsOnlyClaude, "'1h' is not one of 30m"),
        (AlwaysAutomatic, "has no automatic marker"),
        (NeedsInstructions, "it raised IndexError"),
        (ReturnsIndexes, "must return a tuple of Marker"),
        (TossesACoin, r"place\(\) is not pure"),
        (KeepsItsOwnAnchor, r"place\(\) is not pure"),
        (CountsItsRefreshes, r"refresh\(\) is not pure"),
        (ForgetsToAnswer, "True or False, not None"),
        (LearnsInPlace, "changed the learned state"),
        (LearnsASet, "must return JSON"),
        (NeverForgets, "must stop growing"),
    ],
)
def test_a_planted_bug_is_caught(strategy, rule):
    with pytest.raises(AssertionError, match=f"'{strategy.__name__}' breaks a rule: .*{rule}"):
        check_strategy(strategy, examples=60)


def test_a_failure_is_shrunk_to_a_readable_case():
    with pytest.raises(AssertionError) as failure:
        check_strategy(LongAfterShort())
    assert str(failure.value).splitlines()[2:] == [
        "The smallest case found:",
        "model: anthropic:claude-sonnet-5-6",
        "conversation 1, as index:kind(tokens)",
        "  at 1 s: 0:instructions(2000) 1:user(2000)",
    ]


def test_a_stable_prefix_allows_only_the_misses_that_the_agent_did_not_cause():
    def run(*causes):
        misses = tuple(Miss(cause, "layer 2 changed", 900, 10**9) for cause in causes)
        return SimpleNamespace(misses=misses, session=Session("s"))

    assert_stable_prefix(run(), run(Cause.EXPIRED, Cause.COMPACTED, Cause.PROVIDER, Cause.UNDER_MINIMUM))
    with pytest.raises(AssertionError, match=r"run 2: instructions_changed: layer 2 changed \(900 tokens, \$0.0010\)"):
        assert_stable_prefix(run(), run(Cause.INSTRUCTIONS_CHANGED))


def test_without_hypothesis_the_import_names_the_extra():
    program = "import sys; sys.modules['hypothesis'] = None; import symloop.testing"
    assert "symloop[testing]" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


def test_a_notice_of_the_wrong_type_is_caught():
    class Chatty(Tail):
        def notice(self, layout):
            return "Hello"

    with pytest.raises(AssertionError, match="must return a Notice"):
        check_strategy(Chatty())
