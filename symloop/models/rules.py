"""A provider's cache rules and limits, per model and platform."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

BlockKind = Literal["tool", "instructions", "user", "text", "thinking", "tool_use", "tool_result", "other"]
"""`user` is any part of a user's message, `text` is the assistant's, and `other` is a block that we do not know."""

Quirk = Literal[
    "openai_fields",
    "no_effort_with_tools",
    "effort_none_with_tools",
    "echo_reasoning",
    "echo_signature",
    "old_bedrock_version",
]
"""Where a server departs from the common form of its protocol.

- `openai_fields`: it takes OpenAI's own fields, such as `store` and `max_completion_tokens`, which other servers refuse
  or ignore.
- `no_effort_with_tools`: on Chat Completions it refuses a reasoning effort beside tools.
- `effort_none_with_tools`: it refuses its own default effort there too, so it must be told `none`.
- `echo_reasoning`, `echo_signature`: a tool call must come back with `reasoning_content`, or with a thought signature.
- `old_bedrock_version`: Bedrock serves it only under the API version of 2023.
"""


@cache
def ttl_seconds(ttl: str) -> int:
    """The length of a TTL such as "5m" or "1h"."""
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
    extra_output_tokens: int = 0
    """Held beyond the output limit, where the provider leaves reasoning out of that limit."""
    overhead_tokens: int = 256
    """At most what the provider adds to any prompt."""
    tool_overhead_tokens: int = 1024
    """At most what it adds to explain tools or an output format."""
    image_tokens: int = 50_000
    """At most what one image counts."""
    quirks: frozenset[Quirk] = frozenset()
    dearest_host: float = 1
    """Behind a router, the most that a host may charge, as a multiple of the model's prices."""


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
GPT = Rules(min_tokens=1024, overhead_tokens=64, quirks=frozenset({"openai_fields"}))
GPT_WITH_BREAKPOINTS = replace(
    GPT,
    slots=4,
    markable=frozenset({"instructions", "user", "tool_result"}),
    ttls=("30m", "12h"),
    automatic=True,
    implicit_writes=True,
    prewarm=True,
    context_window=922_000,
    max_output_tokens=128_000,
)
