"""What each Claude model accepts. One that we do not know is held only to the rules that all of them share."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple


class Traits(NamedTuple):
    """Where one Claude model differs from another."""

    refuses_prefill: bool
    refuses_forced_tools: bool
    refuses_thinking_budget: bool
    refuses_thinking_off: bool
    refuses_system_messages: bool
    binds_thinking: bool
    strips_old_thinking: bool
    predates_current_version: bool


@lru_cache(maxsize=256)
def traits_of(model_id: str) -> Traits:
    """The traits that follow from a model's line and version."""
    named = re.search(r"claude-(opus|sonnet|haiku|fable|mythos)-(\d+)(?:[-.](\d{1,2})\b)?", model_id)
    if not named:
        return Traits(*[False] * len(Traits._fields))
    line, version = named[1], (int(named[2]), int(named[3] or 0))
    large = line in ("fable", "mythos")
    latest = version >= ((5, 1) if large else (5, 5))
    return Traits(
        refuses_prefill=version >= (4, 6),
        refuses_forced_tools=latest and line != "haiku",
        refuses_thinking_budget=version >= (4, 7),
        refuses_thinking_off=large or (latest and line != "haiku"),
        refuses_system_messages=not (large or latest or (line == "opus" and version >= (4, 8))),
        binds_thinking=latest,
        strips_old_thinking=version < ((4, 5) if line == "opus" else (4, 6)),
        predates_current_version=version < (4, 7),
    )
