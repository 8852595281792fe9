"""Pot keys, such as `user=alice/name=support/day=2027-01-02`: printable ASCII in which no id can pose as another."""

from __future__ import annotations

import hashlib
import time
from functools import lru_cache
from urllib.parse import quote, unquote

# PostgreSQL indexes keys of up to 2,700 bytes.
_LONGEST_PART = 600
_WINDOW_FORMATS = {"day": "%Y-%m-%d", "month": "%Y-%m"}


def escape(text: str) -> str:
    """Any text as one part of a key. Different texts give different parts."""
    part = text if text.isascii() and text.isalnum() else quote(text, safe="@", errors="surrogatepass")
    if len(part) > _LONGEST_PART:
        return f"{part[:60]}#{hashlib.sha256(part.encode()).hexdigest()}"
    return part


def window(period: str, now: float) -> str:
    """The UTC day or month that `now` falls in."""
    return _window_of_day(period, int(now // 86400))


@lru_cache(maxsize=8)
def _window_of_day(period: str, day: int) -> str:
    return time.strftime(_WINDOW_FORMATS[period], time.gmtime(day * 86400))


def pot_key(per: str | None, scope_id: str, identity: str, period: str | None, now: float) -> str:
    parts = (per and f"{per}={escape(scope_id)}", identity, period and f"{period}={window(period, now)}")
    return "/".join(filter(None, parts))


def parts_of(key: str) -> dict[str, str]:
    """The parts of a key, still escaped."""
    return dict(part.split("=") for part in key.split("/"))


def is_current(key: str, now: float) -> bool:
    parts = parts_of(key)
    return all(parts[period] == window(period, now) for period in _WINDOW_FORMATS if period in parts)


def describe(key: str) -> str:
    """A pot's key in words. Ids are quoted, so that none sends control characters to a terminal."""
    parts = {field: unquote(value) for field, value in parts_of(key).items()}
    words = [f"budget {parts['name']!r}" if "name" in parts else "budget"]
    words += [f"for this {per}" for per in ("run", "session") if per in parts]
    if "user" in parts:
        words.append(f"for user {parts['user']!r}")
    words += [f"{word} {parts[period]}" for period, word in (("day", "on"), ("month", "in")) if period in parts]
    return " ".join(words)
