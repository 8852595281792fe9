"""Choosing between the short TTL and the long one, which costs more on every token that is written."""

from __future__ import annotations

from typing import get_args

from symloop.cache import REFRESH_MARGIN_S, Layout, Pace, WaitKind, ttl_seconds
from symloop_strategies.adaptive.habits import Habits
from symloop_strategies.adaptive.refreshing import Refreshing
from symloop_strategies.adaptive.wait_histogram import WaitHistogram

# The agent's average counts this many extra prefixes that gained nothing, so that one lucky wait decides nothing.
_QUIET_PREFIXES = 2
# That average weighs as much as this many prefixes of the conversation itself.
_AGENT_PREFIXES = 4
# The long TTL must promise this many times its premium, since the short one leaves the choice open at the next miss.
_MARGIN = 1.25


def choose_ttl(layout: Layout, habits: Habits) -> str:
    """It changes only when most of the prompt must be written anyway, since raising a TTL writes it all again."""
    short, long = layout.rules.ttls[0], layout.tools_ttl or layout.rules.ttls[-1]
    entry = layout.entries[-1] if layout.entries else None
    total, live = layout.tokens(len(layout.blocks) - 1), layout.tokens(entry.index) if entry else 0
    if entry and entry.index >= layout.first_message and 2 * live > total:
        return min(entry.ttl, long, key=ttl_seconds)
    rates = layout.rates
    saving = rates.write_at(short) - rates.read
    if short == long or saving <= 0 or layout.chance_of_next is not None or not habits.has_seen_long_wait_end():
        return short
    premium = (rates.write_at(long) - rates.write_at(short)) * (total - live)
    if entry and entry.ttl != long:
        premium += (rates.write_at(long) - rates.read) * live
    terms = [
        Refreshing(life_s, life_s - REFRESH_MARGIN_S, rates.read / saving) for life_s in map(ttl_seconds, (short, long))
    ]
    return long if _gain_per_prefix(layout, habits, *terms) * saving * total > _MARGIN * premium else short


def _gain_per_prefix(layout: Layout, habits: Habits, short: Refreshing, long: Refreshing) -> float:
    """What the long TTL would have gained over past waits, in savings, for each prefix that lived through them.

    A prefix lasts until its conversation ends, its history changes, or a wait outlasts even the long TTL.
    """
    gains, prefixes = {"agent": 0.0, "own": 0.0}, {"agent": 0.0, "own": 0.0}
    for kind in get_args(WaitKind):
        seen = habits.waits(kind)
        short_count, long_count = (
            each.best_count(kind, seen) if kind in layout.can_refresh else 0 for each in (short, long)
        )
        for whose, waits in (("agent", seen), ("own", _own_waits(kind, layout.pace))):
            gains[whose] += long.worth(waits, long_count) - short.worth(waits, short_count)
            prefixes[whose] += waits.waits - waits.reads(long.lifetime_s(long_count))
    agents_average = gains["agent"] / (prefixes["agent"] + _QUIET_PREFIXES)
    return (gains["own"] + _AGENT_PREFIXES * agents_average) / (prefixes["own"] + _AGENT_PREFIXES)


def _own_waits(kind: WaitKind, pace: Pace) -> WaitHistogram:
    histogram = WaitHistogram()
    for pause in pace.pauses:
        if pause.kind == kind:
            histogram = histogram.with_wait().with_end(pause.gap_s, pause.shared)
    return histogram
