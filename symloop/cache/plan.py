"""Where one request's markers go, once the caller's and the strategy's are joined and checked."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from symloop.cache.entries import Entry
from symloop.cache.markers import AUTOMATIC, Marker, Markers, Notice
from symloop.cache.outline import Outline
from symloop.cache.policy import Policy
from symloop.messages import Purpose


@dataclass(slots=True)
class Plan:
    """The markers to send, and what the planner needs back once the request has succeeded."""

    markers: Markers
    """The caller's and ours, ascending, each with its TTL."""
    automatic: str | None
    """The TTL of the provider's own marker, when the request asks for one."""
    notices: tuple[Notice, ...]
    cold_prefixes: Mapping[Hashable, int]
    """The prefixes that it would write from cold, with their TTLs in seconds. Equal prefixes have equal keys."""
    purpose: Purpose
    policy: Policy
    chosen: Markers
    """Ours, as the strategy gave them."""
    ours: Markers
    """Ours, as they are sent."""
    entries: tuple[Entry, ...]
    """The live entries that the request starts with."""
    shared: int
    """How many leading blocks the last request had too."""
    lasting: int
    """How many leading blocks will be sent again."""

    @property
    def ttls(self) -> set[str]:
        """The TTLs at which the request can write."""
        return {ttl for _, ttl in (*self.markers, (AUTOMATIC, self.automatic)) if ttl}

    def marked(self, outline: Outline) -> Markers:
        """Every marker by its block, the automatic one included."""
        return (*self.markers, Marker(outline.automatic_index, self.automatic)) if self.automatic else self.markers
