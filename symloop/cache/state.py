"""What a planner remembers about one conversation."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from symloop.cache.digests import RequestDigests
from symloop.cache.entries import Entry
from symloop.cache.last_request import LastRequest
from symloop.cache.markers import Markers
from symloop.cache.waits import Pace, WaitKind


class CurrentWait(NamedTuple):
    """The wait since the last reply, and the refreshes sent during it."""

    kind: WaitKind
    refreshes: int = 0
    spent_pico: int = 0
    involved_user: bool = False
    """Whether a person was waited for at any point, as when a tool runs after its approval."""


@dataclass(slots=True, kw_only=True)
class PlannerState:
    """All of it is a hint. With none, the next request is planned as a first one."""

    digests: RequestDigests = field(default_factory=RequestDigests)
    last: LastRequest = field(default_factory=LastRequest)
    chosen: Markers = ()
    """The strategy's markers on the last request, as it gave them."""
    placed: Markers = ()
    """Our markers on the last request, as they were sent."""
    entries: tuple[Entry, ...] = ()
    pace: Pace = field(default_factory=Pace)
    wait: CurrentWait | None = None
    may_refresh: bool = False
    """Whether the last request's policy allows refreshes, and none has missed since."""
    cleared_turns: int = 0
    """How many leading turns of tool calls trimming is done with."""
    was_cleared: bool = False
    """Whether blocks were cleared since the last request. It is not stored."""
