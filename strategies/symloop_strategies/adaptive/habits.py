"""What `adaptive` has learned about an agent, and the JSON in which that is stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from symloop.cache import Observation, Opened, WaitBegan, WaitKind
from symloop_strategies.adaptive.starts import Starts
from symloop_strategies.adaptive.wait_histogram import EDGES_S, WaitHistogram

_VERSION = 2
_NOTHING: Mapping[str, Any] = {"version": _VERSION}
# A conversation's stage is whether it has made one, two, three or more requests. Short agents stop at a fixed one.
_STAGES = 4
# Writes are presumed to be read this many times before any evidence: a needless one costs less than a lost one.
_PRESUMED_READS = 8
# Whatever the averages say, one request that is promptly repeated makes it write again, until this many are not.
_UNREAD_IN_A_ROW = 3


class Habits:
    """A view of the learned JSON: a histogram for each kind of wait and stage, and what conversations start with."""

    def __init__(self, learned: Any) -> None:
        self._learned = learned if isinstance(learned, dict) and learned.get("version") == _VERSION else _NOTHING
        self._waits: Mapping[str, Any] = waits if isinstance(waits := self._learned.get("waits"), dict) else {}

    def with_observation(self, seen: Observation) -> dict[str, Any]:
        """The JSON to keep once this has been seen too."""
        if isinstance(seen, Opened):
            return {**self._learned, "starts": self.starts.with_start(seen)}
        waits, unread, stage = self._waits, list(self._unread()), _stage(seen.pace.steps)
        key = f"{seen.kind} {stage}"
        # A person may never answer, so that wait counts from its start. A tool that is still running says nothing.
        if isinstance(seen, WaitBegan):
            unread[stage] = min(unread[stage] + 1, _UNREAD_IN_A_ROW)
            if seen.kind == "user":
                waits = {**waits, key: self._at_stage("user", stage).with_wait()._asdict()}
        else:
            histogram = self._at_stage(seen.kind, stage)
            histogram = histogram if seen.kind == "user" else histogram.with_wait()
            waits = {**waits, key: histogram.with_end(seen.gap_s, seen.shared)._asdict()}
            if seen.gap_s < EDGES_S[1] and seen.shared > 0.5:
                unread[stage] = 0
        return {**self._learned, "waits": waits, "unread": unread}

    @property
    def starts(self) -> Starts:
        """What conversations start with."""
        return Starts(self._learned.get("starts"))

    def waits(self, kind: WaitKind) -> WaitHistogram:
        """All the agent's waits of one kind."""
        return reduce(WaitHistogram.plus, [self._at_stage(kind, stage) for stage in range(_STAGES)])

    def has_seen_long_wait_end(self) -> bool:
        """Whether any conversation has come back from one."""
        return any(any(WaitHistogram.from_json(saved).reused[1:]) for saved in self._waits.values())

    def was_read_lately(self, steps: int) -> bool:
        """Whether one of the last few requests that had come this far was promptly repeated."""
        return self._unread()[_stage(steps)] < _UNREAD_IN_A_ROW

    def chance_of_read(self, steps: int, lifetimes_s: Mapping[WaitKind, float]) -> float:
        """That the request after number `steps` comes in time and repeats it."""
        reads = waits = float(_PRESUMED_READS)
        for kind, lifetime_s in lifetimes_s.items():
            histogram = self._at_stage(kind, _stage(steps))
            reads, waits = reads + histogram.reads(lifetime_s), waits + histogram.waits
        return reads / waits

    def _at_stage(self, kind: WaitKind, stage: int) -> WaitHistogram:
        saved = self._waits.get(f"{kind} {stage}")
        return WaitHistogram.from_json(saved) if saved else WaitHistogram()

    def _unread(self) -> Sequence[int]:
        """For each stage, how many requests in a row were not promptly repeated."""
        counts = self._learned.get("unread")
        if isinstance(counts, list) and len(counts) == _STAGES and set(map(type, counts)) == {int}:
            return counts
        return (0,) * _STAGES


def _stage(steps: int) -> int:
    return min(max(steps, 1), _STAGES) - 1
