"""A provider's cache rules and limits, per model and platform."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

BlockKind = Literal["tool", "instructions", "user", "text", "thinking", "tool_use", "tool_result", "other"]
"""`user` is any part of a user's message, `text` is the assistant's, and `other` is a block that we do not know."""


@cache
def ttl_seconds(ttl: str) -> int:
    return int(ttl[:-1]) * {"m": 60, "h": 3600}[ttl[-1]]


@dataclass(frozen=True, slots=True)
class Rules:
    """The defaults describe a server that we know nothing about, and that manages its own cache."""

    slots: int = 0
    """Markers that one request can write at. With none, the provider manages the cache."""
    markable: frozenset[BlockKind] = frozenset()
    ttls: tuple[str, ...] = ()
    """Shortest first, which is the provider's default."""
    longest_ttl_first: bool = False
    lookback: int = 1
    """Positions that a marker checks for an entry, its own included."""
    merges_tool_runs: bool = False
    """Whether consecutive tool calls, or results, count as one position."""
    min_tokens: int | None = None
    """The shortest prefix that is cached; None when unknown."""
    automatic: bool = False
    """Whether the provider can be asked to mark the last block itself."""
    implicit_writes: bool = False
    """Whether a request with no markers is still billed for cache writes."""
    prewarm: bool = False
    """Whether a request can ask for no output."""
    context_window: int | None = None
    max_output_tokens: int | None = None
    overhead_tokens: int = 256
    """At most what the provider adds to any prompt."""
    tool_overhead_tokens: int = 1024
    """At most what it adds to explain tools or an output format."""
    image_tokens: int = 50_000
    """At most what one image counts."""


CLAUDE = Rules(
    slots=4,
    markable=frozenset({"tool", "instructions", "user", "text", "tool_use", "tool_result"}),
    ttls=("5m", "1h"),
    longest_ttl_first=True,
    lookback=20,
    merges_tool_runs=True,
    automatic=True,
    prewarm=True,
    overhead_tokens=64,
    image_tokens=5_000,
)
GPT_WITH_BREAKPOINTS = Rules(
    slots=4,
    markable=frozenset({"instructions", "user", "tool_result"}),
    ttls=("30m", "12h"),
    min_tokens=1024,
    automatic=True,
    implicit_writes=True,
    prewarm=True,
    context_window=922_000,
    max_output_tokens=128_000,
    overhead_tokens=64,
)


def _claude(min_tokens: int, context_window: int = 1_000_000, max_output_tokens: int = 128_000) -> Rules:
    return replace(CLAUDE, min_tokens=min_tokens, context_window=context_window, max_output_tokens=max_output_tokens)


_END = r"(?![-.]\d{1,2}\b)"  # "opus-5" must not claim "opus-5-7", which we do not know.
_BY_MODEL = (
    (rf"claude-((opus|sonnet)-5[-.][56]|haiku-5[-.]5|opus-5|(fable|mythos)-5([-.][12])?){_END}", _claude(512)),
    (rf"claude-(opus-4[-.]8|sonnet-5|sonnet-4[-.]6|4\.6-sonnet){_END}", _claude(1024)),
    (r"claude-opus-4[-.]7", _claude(2048)),
    (r"claude-opus-4[-.]6", _claude(4096)),
    (r"claude-(opus|haiku)-4[-.]5", _claude(4096, 200_000, 64_000)),
    (rf"claude-sonnet-4([-.][05])?{_END}", _claude(1024, 200_000, 64_000)),
    (r"claude", CLAUDE),
    (r"gpt-(5\.[6-9]|[6-9])", GPT_WITH_BREAKPOINTS),
)


def rules_for(platform: str, model_id: str) -> Rules:
    unknown = CLAUDE if platform == "anthropic" else Rules()
    rules = next((rules for pattern, rules in _BY_MODEL if re.search(pattern, model_id)), unknown)
    match platform:
        case "bedrock":
            return replace(rules, merges_tool_runs=False, automatic=False)
        case "vertex":
            return replace(rules, merges_tool_runs=False)
        case "openai-chat":
            return replace(rules, ttls=rules.ttls[:1], prewarm=False)
        case _:
            return rules
