"""What `adaptive` has learned about the prefixes that an agent's conversations start with."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from types import NoneType
from typing import Any, Literal, get_args

from symloop.cache import Layout, Opened, ttl_seconds
from symloop_strategies.prefix import head_points

_PREFIXES_KEPT, _STARTS_KEPT = 64, 48
# The tools and instructions are presumed to be read this many times: a needless write costs less than a lost one.
_PRESUMED_READS = 8


_Part = Literal["some", "head", "prompt"]
"""A part of a first request: any prefix of the tools and instructions, all of them, or those and some messages."""
_PARTS: tuple[_Part, ...] = get_args(_Part)


class Starts:
    """When each recent prefix was last sent, and how long before each recent conversation its parts had been."""

    def __init__(self, saved: Any) -> None:
        self._sent_at: dict[str, int] = {}
        self._gaps_s: dict[_Part, list[int | None]] = {part: [] for part in _PARTS}
        with suppress(AttributeError, KeyError, TypeError):  # What cannot be read counts as never learned.
            sent_at, gaps_s = saved["sent_at"], {part: saved["gaps_s"][part] for part in _PARTS}
            if set(map(type, sent_at.values())) <= {int}:
                self._sent_at = sent_at
            if all(type(gaps) is list and set(map(type, gaps)) <= {int, NoneType} for gaps in gaps_s.values()):
                self._gaps_s = gaps_s

    def with_start(self, start: Opened) -> dict[str, Any]:
        """The JSON to keep once another conversation has started."""
        prefixes = {"some": start.head, "head": start.head[-1:], "prompt": start.prompt}
        gaps_s = {
            part: [*gaps[1 - _STARTS_KEPT :], min(self._ages_s(prefixes[part], start.at), default=None)]
            for part, gaps in self._gaps_s.items()
        }
        sent_at = self._sent_at.copy()
        for prefix in (*start.head, *start.prompt):
            sent_at[prefix] = max(sent_at.pop(prefix, 0), round(start.at))
        while len(sent_at) > _PREFIXES_KEPT:
            del sent_at[next(iter(sent_at))]
        return {"sent_at": sent_at, "gaps_s": gaps_s}

    def shared_points(self, layout: Layout) -> dict[int, str]:
        """The blocks of a cold request that other conversations are likely to read, each with the TTL for it."""
        points: dict[int, str] = {}
        if not layout.pace.steps:
            points = self._sent_lately(layout)
            is_new_prompt = max(points, default=0) < layout.first_message
            if is_new_prompt and layout.tail and (ttl := self._best_ttl(layout, "prompt")):
                points[layout.tail.index] = ttl
        if ttl := self._best_ttl(layout, "head"):
            points = dict.fromkeys(head_points(layout)[:1], ttl) | points
        return points

    def _sent_lately(self, layout: Layout) -> dict[int, str]:
        """The deepest prefix that another conversation has sent, if it may still be cached or is likely to return."""
        short = layout.rules.ttls[0]
        for index, prefix in reversed(layout.prefixes.items()):
            for age_s in self._ages_s([prefix], layout.now):
                ttl = self._best_ttl(layout, "some" if index < layout.first_message else "prompt") or short
                if age_s < ttl_seconds(ttl) and layout.blocks[index].markable:
                    return {index: ttl}
        return {}

    def _best_ttl(self, layout: Layout, part: _Part) -> str | None:
        """What would have been cheapest for this part over the recent conversations; None for not writing it."""
        rates, gaps_s = layout.rates, self._gaps_s[part]
        known_s = sorted([gap_s for gap_s in gaps_s if gap_s is not None])
        presumed = 0 if part == "prompt" else _PRESUMED_READS
        count = len(gaps_s) + presumed + 1  # And one that nobody reads, so that one lucky gap decides nothing.

        def cost(ttl: str | None) -> int:
            if ttl is None:
                return count * rates.input
            reads = presumed + bisect_left(known_s, ttl_seconds(ttl))
            return reads * rates.read + (count - reads) * rates.write_at(ttl)

        return min((None, layout.rules.ttls[0], layout.tools_ttl or layout.rules.ttls[-1]), key=cost)

    def _ages_s(self, prefixes: Sequence[str], now: float) -> list[int]:
        return [round(abs(now - self._sent_at[prefix])) for prefix in prefixes if prefix in self._sent_at]
