"""The entries that a conversation is believed to have in the provider's cache, and what a request does to them."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from symloop.cache.markers import Markers
from symloop.cache.outline import Outline
from symloop.models import Rules, ttl_seconds

_MAX_ENTRIES = 8
_BY_LAST_USE = attrgetter("used_at", "index")


class Entry(NamedTuple):
    """A prefix that this conversation has put in the provider's cache."""

    index: int  # type: ignore[assignment]
    """The prefix's last block."""
    ttl: str
    used_at: float
    """The start of the last request that wrote or read it."""

    @property
    def expires_at(self) -> float:
        """When the provider may drop it, unless it is read again first."""
        return self.used_at + ttl_seconds(self.ttl)


def can_read(rules: Rules, marker_ttl: str | None, entry: Entry) -> bool:
    """Whether a marker's TTL lets it read the entry. A longer one is counted on only where the rules say so."""
    return rules.long_ttl_reads_short_entry or ttl_seconds(marker_ttl) <= ttl_seconds(entry.ttl)


def expected_hit(
    outline: Outline, entries: Sequence[Entry], markers: Markers, *, has_automatic: bool, now: float
) -> Entry | None:
    """The deepest entry that a request should read."""
    # From its own marker, a provider that writes unasked also checks the end of each earlier message.
    sees_all_earlier = has_automatic and outline.model.rules.implicit_writes
    for entry in reversed(entries):
        for index, ttl in markers if entry.expires_at > now else ():
            is_in_reach = index >= entry.index if sees_all_earlier else outline.finds(index, entry.index)
            if is_in_reach and can_read(outline.model.rules, ttl, entry):
                return entry
    return None


def entries_after(before: Sequence[Entry], markers: Markers, *, hit: Entry | None, now: float) -> tuple[Entry, ...]:
    """A read renews the hit and the marked entries inside it. Only the markers beyond it write."""
    entries = {entry.index: entry for entry in before}
    read_through = -1
    if hit:
        read_through = hit.index
        entries[hit.index] = Entry(hit.index, hit.ttl, now)
    for index, ttl in markers:
        if index > read_through and ttl:
            entries[index] = Entry(index, ttl, now)
        elif index in entries:
            entries[index] = Entry(index, entries[index].ttl, now)
    latest = sorted(entries.values(), key=_BY_LAST_USE)[-_MAX_ENTRIES:]
    return tuple(sorted(latest))
