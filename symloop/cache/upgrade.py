"""Cache hints as store format 1 kept them, turned into those of format 2.

Format 1 stored records as bare lists, so the field names here spell out its order and must not follow a renaming.
A hint that cannot be read is dropped, which costs money and nothing else. Neither function raises.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from symloop.cache.snapshots import UNREADABLE

_LAST_REQUEST = (
    "started_at",
    "tokens",
    "scale",
    "cached_tokens",
    "is_reported",
    "marked_tokens",
    "last_marked",
    "lasting",
    "was_summary",
    "refresh_pico",
    "saving_pico",
)
# The built-in strategy's key when it was chosen by name, and when it was given as an object.
_ADAPTIVE = ("adaptive", "Adaptive")


def upgrade_snapshot(old: Any) -> dict[str, Any]:
    """The `planner` field of one step or compaction record."""
    try:
        if "version" in old:
            return dict(old)
        digests, (steps, turns, pauses) = dict(old["trail"]), old["pace"]
        if "head" in digests:
            digests["head"] = _columns(digests["head"], "kind", "digest", "label", "own_digest")
        return {
            "version": 2,
            "digests": digests,
            "last": _named(old["sent"], *_LAST_REQUEST),
            "chosen": _columns(old["held"], "index", "ttl"),
            "placed": _columns(old["ours"], "index", "ttl"),
            "entries": _columns(old["entries"], "index", "ttl", "used_at"),
            "pace": {"steps": steps, "turns": turns, "pauses": _columns(pauses, "kind", "gap_s", "shared")},
            "wait": old["waiting"] and _named(old["waiting"], "kind", "refreshes", "spent_pico", "involved_user"),
            "may_refresh": old["refreshable"],
        }
    except UNREADABLE:
        return {}


def upgrade_learned(old: Any) -> dict[str, Any]:
    """What one agent's strategies have learned, by their names. A user's own strategy keeps its value as it is."""
    if not isinstance(old, Mapping):
        return {}
    return {name: _upgrade_adaptive(value) if name in _ADAPTIVE else value for name, value in old.items()}


def _upgrade_adaptive(old: Any) -> dict[str, Any] | None:
    try:
        if "version" in old:
            return dict(old)
        sent_at, gaps_s = old.get("starts", ({}, []))
        return {
            "version": 2,
            "waits": _merge_late_stages(old),
            "unread": old.get("unread", [0] * 4)[:4],
            "starts": {"sent_at": sent_at, "gaps_s": _columns(gaps_s, "some", "head", "prompt")},
        }
    except UNREADABLE:
        return None


def _merge_late_stages(old: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 split the waits after a conversation's fourth request into stages 3, 4 and 5. They are now one."""
    by_key: dict[str, list[Any]] = {}
    for key, histogram in old.items():
        kind, _, stage = key.partition(" ")
        if stage:
            by_key.setdefault(f"{kind} {min(int(stage), 3)}", []).append(histogram)
    merged = {}
    for key, histograms in by_key.items():
        unended, ended, reused = zip(*histograms, strict=True)
        merged[key] = {"unended": sum(unended), "ended": _add_up(ended), "reused": _add_up(reused)}
    return merged


def _add_up(rows: Sequence[Sequence[float]]) -> list[float]:
    return [sum(column) for column in zip(*rows, strict=True)]


def _named(values: Sequence[Any], *names: str) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def _columns(rows: Sequence[Sequence[Any]], *names: str) -> dict[str, Any]:
    return _named([list(column) for column in zip(*rows, strict=True)], *names) if rows else {}
