"""Pot keys, such as `user=alice/name=support/day=2027-01-02`: printable ASCII in which no id can pose as another.

A key has up to three parts, in this order: whose pot it is (`run=`, `session=`, `user=` or a tag's name), which budget
it belongs to (`name=`, `agent=` or `object=`), and the day or month. A job's pot has only `job=`.
"""

from __future__ import annotations

import hashlib
import re
import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

# PostgreSQL indexes keys of up to 2,700 bytes.
_LONGEST_PART = 600
_needs_no_escape = re.compile(r"[A-Za-z0-9_.@-]*").fullmatch
_WINDOW_FORMATS = {"day": "%Y-%m-%d", "month": "%Y-%m"}


class PotParts(NamedTuple):
    """What a pot's key says. Each part that the key lacks is None."""

    name: str | None
    """The budget's name."""
    agent: str | None
    """The agent that an unnamed budget belongs to."""
    per: str | None
    """One of "run", "session", "user" or the name of a tag."""
    owner: str | None
    """The id of that run, session or user, or the value of that tag."""
    period: str | None
    window: str | None
    """The day or month, as in "2027-01-02" or "2027-01"."""

    @property
    def resets_at(self) -> float | None:
        """When the day or month ends, in seconds since the epoch."""
        if self.window is None:
            return None
        if self.period == "day":
            end = datetime.fromisoformat(self.window) + timedelta(days=1)
        else:
            end = (datetime.fromisoformat(f"{self.window}-01") + timedelta(days=31)).replace(day=1)
        return end.replace(tzinfo=UTC).timestamp()


def escape(text: str) -> str:
    """Any text as one part of a key. Different texts give different parts."""
    part = text if _needs_no_escape(text) else quote(text, safe="@", errors="surrogatepass")
    if len(part) > _LONGEST_PART:
        return f"{part[:60]}#{hashlib.sha256(part.encode()).hexdigest()}"
    return part


def unescape(part: str) -> str:
    """The text behind a part of a key. Of a text that was too long for a key, only the start comes back."""
    return unquote(part)


def window(period: str, now: float) -> str:
    """The UTC day or month that `now` falls in."""
    return _window_of_day(period, int(now // 86400))


@lru_cache(maxsize=8)
def _window_of_day(period: str, day: int) -> str:
    return time.strftime(_WINDOW_FORMATS[period], time.gmtime(day * 86400))


def pot_key(per: str | None, scope_id: str, identity: str, period: str | None, now: float) -> str:
    """The key of the pot of `scope_id`, in the budget that `identity` names, at the time `now`."""
    parts = (per and f"{per}={escape(scope_id)}", identity, period and f"{period}={window(period, now)}")
    return "/".join(filter(None, parts))


def parts_of(key: str) -> dict[str, str]:
    """The parts of a key, still escaped."""
    return dict(part.split("=") for part in key.split("/"))


def read_key(key: str) -> PotParts:
    """What a key says, as values."""
    parts = {field: unescape(value) for field, value in parts_of(key).items()}
    period = next((period for period in _WINDOW_FORMATS if period in parts), None)
    per = next((field for field in parts if field not in ("name", "agent", "object", period)), None)
    return PotParts(
        name=parts.get("name"),
        agent=parts.get("agent"),
        per=per,
        owner=per and parts[per],
        period=period,
        window=period and parts[period],
    )


def shared_predecessor(key: str) -> str | None:
    """The pot that stood for this one in store format 1, where all agents shared their unnamed budgets.

    Nobody can tell which agent spent what is in it, so it counts against each of them until its period ends.
    """
    if "agent=" not in key or not key.startswith(("user=", "agent=")):
        return None
    others = [part for part in key.split("/") if not part.startswith("agent=")]
    return "/".join(others) if 0 < len(others) <= key.count("/") else None


def window_of(key: str) -> str:
    """The day or month of a pot, or "" if it has no period."""
    period, _, its_window = key.rpartition("/")[2].partition("=")
    return its_window if period in _WINDOW_FORMATS else ""


def current_windows(now: float) -> list[str]:
    """What `window_of` gives for the pots that can be charged at the time `now`."""
    return ["", *(window(period, now) for period in _WINDOW_FORMATS)]


def describe(key: str) -> str:
    """A pot's key in words. Ids are quoted, so that none sends control characters to a terminal."""
    parts = read_key(key)
    words = ["budget" if parts.name is None else f"budget {parts.name!r}"]
    if parts.agent is not None:
        words.append(f"of agent {parts.agent!r}")
    if key.startswith("job=") and "/" not in key:
        words.append(f"of job {parts.owner!r}")
    elif parts.per:
        words.append(f"for this {parts.per}" if parts.per in ("run", "session") else f"for {parts.per} {parts.owner!r}")
    if parts.period:
        words.append(f"{'on' if parts.period == 'day' else 'in'} {parts.window}")
    return " ".join(words)
