"""What a request is believed to have left in the provider's cache."""

from __future__ import annotations

from typing import NamedTuple

from symloop.cache.layout import Entry
from symloop.cache.markers import Markers
from symloop.cache.misses import Cause, Miss
from symloop.cache.outline import Outline
from symloop.cache.plan import Plan
from symloop.cache.waits import rates_for
from symloop.models import ttl_seconds
from symloop.usage import Usage

_MAX_ENTRIES = 8


class Sent(NamedTuple):
    """The last real request."""

    started_at: float = 0.0
    tokens: int = 0
    scale: float = 1.0
    """Reported over estimated size."""
    cached: int = 0
    """The tokens that it read or wrote; an estimate unless `reported`."""
    reported: bool = False
    marked: int = 0
    """The estimated tokens that it asked to have cached."""
    through: int = -1
    """The last block that it asked to have cached."""
    lasting: int = 0
    summary: bool = False
    refresh_price: int = 0
    saving: int = 0


def cached_tokens(usage: Usage | None) -> int | None:
    if usage is None or usage.cache_read_tokens is None or usage.cache_write_tokens is None:
        return None
    return usage.input_tokens - usage.uncached_tokens


def expected_hit(outline: Outline, plan: Plan, marked: Markers, now: float) -> Entry | None:
    """The deepest entry that the request should read. A longer TTL is never counted on to read a shorter one."""
    blocks, rules = outline.blocks, outline.model.rules
    # A provider that writes unasked also looks at the ends of earlier messages from its own marker.
    looks_further = plan.automatic and rules.implicit_writes
    for entry in reversed(plan.entries):
        for index, ttl in marked if entry.expires_at > now else ():
            near = blocks[index].position - blocks[entry.index].position < rules.lookback
            if index >= entry.index and (near or looks_further) and ttl_seconds(ttl) <= ttl_seconds(entry.ttl):
                return entry
    return None


def entries_after(plan: Plan, marked: Markers, hit: Entry | None, miss: Miss | None, now: float) -> tuple[Entry, ...]:
    """A read renews the hit and the marked entries inside it. Only the markers beyond it write."""
    lost = miss is not None and miss.cause is Cause.PROVIDER
    entries = {} if lost else {entry.index: entry for entry in plan.entries}
    read_through = -1
    if hit and not lost:
        read_through = hit.index
        entries[hit.index] = Entry(hit.index, hit.ttl, now)
    for index, ttl in marked:
        if index > read_through and ttl:
            entries[index] = Entry(index, ttl, now)
        elif index in entries:
            entries[index] = Entry(index, entries[index].ttl, now)
    kept = sorted(entries.values(), key=lambda entry: (entry.used_at, entry.index))[-_MAX_ENTRIES:]
    return tuple(sorted(kept))


def sent_by(outline: Outline, plan: Plan, marked: Markers, usage: Usage | None, scale: float, now: float) -> Sent:
    estimate = outline.blocks[-1].end if len(outline) else 0
    # A request that ran several model calls reports their sum, which is no measure of the prompt.
    measured = usage if usage and usage.input_tokens and len(usage.parts) < 2 and not usage.web_searches else None
    tokens = measured.input_tokens if measured else round(estimate * scale)
    scale = tokens / estimate if estimate else scale
    managed = plan.policy.enabled and not outline.model.rules.slots
    through = marked[-1].index if marked else plan.lasting - 1 if managed else -1
    asked = round(outline.blocks[through].end * scale) if through >= 0 else 0
    reported = cached_tokens(measured) if marked else None
    cached = asked if reported is None else reported
    rates = rates_for(outline.model, tokens)
    price = cached * rates.read + (tokens - cached) * rates.input
    saving = cached * (rates.write_at() - rates.read)
    return Sent(
        now,
        tokens,
        scale,
        cached,
        reported is not None,
        asked,
        through,
        plan.lasting,
        plan.purpose == "summary",
        price,
        saving,
    )
