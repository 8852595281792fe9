"""The stored form of a planner: one JSON snapshot with each step of a session.

A snapshot has only the digests that are new since the one before it, so its size does not grow with the history.
Everything else is whole in each. A list of records is stored as one list for each field, which names each field once.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from symloop.cache.digests import HeadBlock, RequestDigests
from symloop.cache.entries import Entry
from symloop.cache.last_request import LastRequest
from symloop.cache.markers import TTL_PATTERN, Markers
from symloop.cache.state import CurrentWait, PlannerState
from symloop.cache.waits import Pace

if TYPE_CHECKING:
    from pydantic import TypeAdapter

VERSION = 2

UNREADABLE = (AttributeError, LookupError, TypeError, ValueError)
"""What reading JSON of the wrong shape raises."""

_UNKNOWN_DIGEST = ""
_MAX_BLOCKS = 10**6


class _Hints(NamedTuple):
    """The fields of `PlannerState` that every snapshot has whole."""

    last: LastRequest
    chosen: Markers
    placed: Markers
    entries: tuple[Entry, ...]
    pace: Pace
    wait: CurrentWait | None
    may_refresh: bool
    cleared_turns: int = 0


def write_snapshot(state: PlannerState, *, full: bool) -> dict[str, Any]:
    """The state as JSON. Unless it is `full`, it leaves out the digests that earlier snapshots have."""
    return {
        "version": VERSION,
        "digests": _write_digests(state.digests, full),
        "last": state.last._asdict(),
        "chosen": None if state.chosen == state.placed else _columns(state.chosen),
        "placed": _columns(state.placed),
        "entries": _columns(state.entries),
        "pace": {"steps": state.pace.steps, "turns": state.pace.turns, "pauses": _columns(state.pace.pauses)},
        "wait": state.wait and state.wait._asdict(),
        "may_refresh": state.may_refresh,
        **({"cleared_turns": state.cleared_turns} if state.cleared_turns else {}),
    }


def read_snapshots(snapshots: Iterable[Mapping[str, Any]]) -> PlannerState:
    """The state after the last of these. One that cannot be read is dropped, along with all before it."""
    digests, latest = RequestDigests(), None
    for snapshot in snapshots:
        try:
            if snapshot["version"] != VERSION:
                raise ValueError("another version")
            _read_digests(digests, snapshot["digests"])
            latest = snapshot
        except UNREADABLE:
            digests, latest = RequestDigests(), None
    try:
        return PlannerState(digests=digests, **_read_hints(latest)._asdict()) if latest else PlannerState()
    except UNREADABLE:
        return PlannerState()


def saved_head(snapshot: Mapping[str, Any]) -> list[HeadBlock]:
    """The tools and instructions, if this snapshot has them, as a session's first does."""
    try:
        return _read_head(snapshot["digests"])
    except UNREADABLE:
        return []


def _write_digests(digests: RequestDigests, full: bool) -> dict[str, Any]:
    # The last message's digest covers all before it, so with that one a snapshot is of use even alone.
    start = 0 if full else max(0, min(digests.messages_saved, len(digests.messages) - 1))
    saved = {
        "model": digests.model,
        "settings": digests.settings,
        "head_digest": digests.head_digest,
        "from": start,
        "messages": digests.messages[start:],
    }
    if full or not digests.is_head_saved:
        saved["head"] = _columns(digests.head)
    digests.is_head_saved, digests.messages_saved = True, len(digests.messages)
    return saved


def _read_digests(digests: RequestDigests, saved: Mapping[str, Any]) -> None:
    if not 0 <= saved["from"] <= _MAX_BLOCKS:
        raise ValueError("no such block")
    if "head" in saved or saved["head_digest"] != digests.head_digest:
        digests.head = _read_head(saved)
    digests.model, digests.head_digest = saved["model"], saved["head_digest"]
    digests.settings = {name: str(digest) for name, digest in saved["settings"].items()}
    digests.messages += [_UNKNOWN_DIGEST] * (saved["from"] - len(digests.messages))
    digests.messages[saved["from"] :] = saved["messages"]
    digests.is_head_saved, digests.messages_saved = True, len(digests.messages)


def _read_head(saved: Mapping[str, Any]) -> list[HeadBlock]:
    return [
        HeadBlock(row["kind"], row["digest"], str(row["label"]), row["own_digest"], int(row.get("tokens", 0)))
        for row in _rows(saved.get("head", {}))
    ]


def _read_hints(snapshot: Mapping[str, Any]) -> _Hints:
    fields = {name: snapshot[name] for name in _Hints._fields if name in snapshot}
    fields |= {name: _rows(snapshot[name]) for name in ("placed", "entries")}
    fields["chosen"] = fields["placed"] if snapshot["chosen"] is None else _rows(snapshot["chosen"])
    fields["pace"] = {**snapshot["pace"], "pauses": _rows(snapshot["pace"]["pauses"])}
    hints = _hints_adapter().validate_python(fields)
    ttls = [entry.ttl for entry in hints.entries] + [ttl for _, ttl in hints.chosen + hints.placed if ttl is not None]
    if not all(re.fullmatch(TTL_PATTERN, ttl) for ttl in ttls) or any(entry.index < 0 for entry in hints.entries):
        raise ValueError("no such entry")
    return hints


@cache
def _hints_adapter() -> TypeAdapter[_Hints]:
    from pydantic import ConfigDict, TypeAdapter  # Slow to import.

    return TypeAdapter(_Hints, config=ConfigDict(allow_inf_nan=False))


def _columns(records: Sequence[NamedTuple]) -> dict[str, Any]:
    return dict(zip(records[0]._fields, zip(*records, strict=True), strict=True)) if records else {}


def _rows(columns: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
