"""What `adaptive` has learned about an agent, and what it expects of one conversation."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from functools import reduce
from typing import Any

from symloop.cache import Observation, Opened, Pace, WaitBegan, WaitEnded, WaitKind
from symloop_strategies.starts import Starts
from symloop_strategies.tally import Tally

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
    """A view of the learned JSON: a tally for each kind of wait and stage, and what conversations start with."""

    def __init__(self, learned: Mapping[str, Any] | None) -> None:
        self._learned = learned or {}

    def with_observation(self, seen: Observation) -> dict[str, Any]:
        if isinstance(seen, Opened):
            return {**self._learned, "starts": self.starts.with_start(seen)}
        key = _key(seen.kind, seen.pace.steps)
        tally = self._tally(key)
        # A person may never answer, so that wait counts from its start. A tool that is still running says nothing.
        if isinstance(seen, WaitBegan if seen.kind == "user" else WaitEnded):
            tally = tally.with_wait()
        if isinstance(seen, WaitEnded):
            tally = tally.with_end(seen.gap_s, seen.shared)
        unread = self._unread(key) + 1 if isinstance(seen, WaitBegan) else self._unread(key)
        if isinstance(seen, WaitEnded) and seen.gap_s < _PROMPT_S and seen.shared > 0.5:
            unread = 0
        return {**self._learned, key: [tally.unended, list(tally.ended), list(tally.reused), min(unread, 99)]}

    @property
    def starts(self) -> Starts:
        return Starts(self._learned.get("starts"))

    def of_agent(self, kind: WaitKind) -> Tally:
        return reduce(Tally.plus, (self._tally(key) for key in self._learned if key.startswith(kind)), Tally())

    def expected(self, kind: WaitKind, steps: int) -> Tally:
        """The waits of any conversation that has come this far."""
        seen = self._tally(_key(kind, steps)).plus(self.of_agent(kind), _OTHER_STAGES)
        return seen.smoothed().plus(Tally.guess(unended=kind == "user"))

    def expected_of(self, kind: WaitKind, pace: Pace) -> Tally:
        """The waits of this conversation."""
        others = self.expected(kind, pace.steps)
        return own_waits(kind, pace).plus(others, min(1.0, _AGENT_WAITS / others.long_waits))

    def pauses_are_known(self) -> bool:
        """Whether any conversation has come back from a long wait."""
        return any(any(row[2][1:]) for key, row in self._learned.items() if key != "starts")

    def chance_of_read(self, steps: int, lifetimes_s: Mapping[WaitKind, float]) -> float:
        """That the request after number `steps` comes in time and repeats it."""
        reads = waits = float(_PRESUMED_READS)
        for kind, lifetime_s in lifetimes_s.items():
            if (key := _key(kind, steps)) in self._learned and self._unread(key) < _UNREAD_IN_A_ROW:
                return 1.0
            tally = self._tally(key)
            reads, waits = reads + tally.reads(lifetime_s), waits + tally.waits
        return reads / waits

    def _tally(self, key: str) -> Tally:
        return Tally(*self._learned.get(key, ())[:3])

    def _unread(self, key: str) -> int:
        return int(self._learned[key][3]) if key in self._learned else 0


def own_waits(kind: WaitKind, pace: Pace) -> Tally:
    tally = Tally()
    for pause in pace.pauses:
        if pause.kind == kind:
            tally = tally.with_wait().with_end(pause.gap_s, pause.shared)
    return tally


def _key(kind: WaitKind, steps: int) -> str:
    return f"{kind} {bisect_left(_STAGES, steps)}"
