"""What `adaptive` has learned about an agent, and what it expects of one conversation."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from symloop.cache import Observation, Opened, Pace, WaitBegan, WaitKind
from symloop_strategies.adaptive.starts import Starts
from symloop_strategies.adaptive.wait_histogram import WaitHistogram

_VERSION = 2
_NOTHING: Mapping[str, Any] = {"version": _VERSION}
# Waits are told apart by the requests made so far. Short agents stop at a fixed step, and long sessions tend to go on.
_STAGES = (1, 2, 3, 24, 96)
# What a wait at any stage says about this one.
_OTHER_STAGES = 0.2
# All of an agent's waits weigh as much as this many of the conversation's own.
_AGENT_WAITS = 15
# Writes are presumed to be read this many times before any evidence: a needless one costs less than a lost one.
_PRESUMED_READS = 8
# Whatever the averages say, writing starts again after one prompt read, until this many in a row have gone unread.
_UNREAD_IN_A_ROW, _PROMPT_S = 3, 300


class Habits:
    """A view of the learned JSON: a histogram for each kind of wait and stage, and what conversations start with."""

    def __init__(self, learned: Mapping[str, Any] | None) -> None:
        self._learned = learned if isinstance(learned, dict) and learned.get("version") == _VERSION else _NOTHING
        self._waits: Mapping[str, Any] = waits if isinstance(waits := self._learned.get("waits"), dict) else {}

    def with_observation(self, seen: Observation) -> dict[str, Any]:
        if isinstance(seen, Opened):
            return {**self._learned, "starts": self.starts.with_start(seen)}
        waits, key = dict(self._waits), _key(seen.kind, seen.pace.steps)
        unread, stage = list(self._unread), bisect_left(_STAGES, seen.pace.steps)
        # A person may never answer, so that wait counts from its start. A tool that is still running says nothing.
        if isinstance(seen, WaitBegan):
            unread[stage] = min(unread[stage] + 1, _UNREAD_IN_A_ROW)
            if seen.kind == "user":
                waits[key] = self._histogram(key).with_wait()._asdict()
        else:
            histogram = self._histogram(key) if seen.kind == "user" else self._histogram(key).with_wait()
            waits[key] = histogram.with_end(seen.gap_s, seen.shared)._asdict()
            if seen.gap_s < _PROMPT_S and seen.shared > 0.5:
                unread[stage] = 0
        return {**self._learned, "waits": waits, "unread": unread}

    @property
    def starts(self) -> Starts:
        return Starts(self._learned.get("starts"))

    def of_agent(self, kind: WaitKind) -> WaitHistogram:
        return reduce(
            WaitHistogram.plus, (self._histogram(key) for key in self._waits if key.startswith(kind)), WaitHistogram()
        )

    def expected(self, kind: WaitKind, steps: int) -> WaitHistogram:
        """The waits of any conversation that has come this far."""
        seen = self._histogram(_key(kind, steps)).plus(self.of_agent(kind), _OTHER_STAGES)
        return seen.smoothed().plus(WaitHistogram.guess(unended=kind == "user"))

    def expected_of(self, kind: WaitKind, pace: Pace) -> WaitHistogram:
        """The waits of this conversation."""
        others = self.expected(kind, pace.steps)
        return own_waits(kind, pace).plus(others, min(1.0, _AGENT_WAITS / others.long_waits))

    def pauses_are_known(self) -> bool:
        """Whether any conversation has come back from a long wait."""
        return any(any(self._histogram(key).reused[1:]) for key in self._waits)

    def was_read_lately(self, steps: int) -> bool:
        """Whether one of the last few requests that had come this far was promptly repeated."""
        return self._unread[bisect_left(_STAGES, steps)] < _UNREAD_IN_A_ROW

    def chance_of_read(self, steps: int, lifetimes_s: Mapping[WaitKind, float]) -> float:
        """That the request after number `steps` comes in time and repeats it."""
        reads = waits = float(_PRESUMED_READS)
        for kind, lifetime_s in lifetimes_s.items():
            histogram = self._histogram(_key(kind, steps))
            reads, waits = reads + histogram.reads(lifetime_s), waits + histogram.waits
        return reads / waits

    def _histogram(self, key: str) -> WaitHistogram:
        return WaitHistogram.from_json(self._waits.get(key))

    @property
    def _unread(self) -> Sequence[int]:
        """For each stage, how many requests in a row."""
        counts, stages = self._learned.get("unread"), len(_STAGES) + 1
        is_readable = isinstance(counts, list) and len(counts) == stages and set(map(type, counts)) == {int}
        return counts if counts and is_readable else (0,) * stages


def own_waits(kind: WaitKind, pace: Pace) -> WaitHistogram:
    histogram = WaitHistogram()
    for pause in pace.pauses:
        if pause.kind == kind:
            histogram = histogram.with_wait().with_end(pause.gap_s, pause.shared)
    return histogram


def _key(kind: WaitKind, steps: int) -> str:
    return f"{kind} {bisect_left(_STAGES, steps)}"
