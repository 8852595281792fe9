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
    "no_tools",
    "no_effort_none",
    "no_sampling_options",
    "no_thinking_off",
    "no_thinking_budget",
    "no_forced_tools",
    "alternating_roles",
    "nine_character_ids",
    "think_tags",
]
"""Where a server departs from the common form of its protocol.

- `openai_fields`: it takes OpenAI's own fields, such as `store` and `max_completion_tokens`, which other servers refuse
  or ignore.
- `no_effort_with_tools`: on Chat Completions it refuses a reasoning effort beside tools.
- `effort_none_with_tools`: it refuses its own default effort there too, so it must be told `none`.
- `echo_reasoning`, `echo_signature`: its turns must come back with `reasoning_content`, or with a thought signature.
- `old_bedrock_version`: Bedrock serves it only under the API version of 2023.
- `no_tools`: it takes no tools on Chat Completions.
- `no_effort_none`: it refuses the reasoning effort `none`.
- `no_sampling_options`: it refuses `temperature`, `top_p` and `top_k`.
- `no_thinking_off`, `no_thinking_budget`: it refuses the thinking type `disabled`, or `enabled`.
- `no_forced_tools`: it refuses a `tool_choice` that forces a call.
- `alternating_roles`: it may refuse a user's message that follows a tool result or another user's message.
- `nine_character_ids`: a tool call's id must be nine letters or digits.
- `think_tags`: it may write its reasoning into its text, between tags such as `<think>`.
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
    long_ttl_reads_short_entry: bool = False
    """Whether a marker with a longer TTL reads an entry that was written with a shorter one."""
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
    top_output_tokens_per_s: int = 5_000
    """A speed that the model never exceeds. It bounds the output of a reply that the provider broke off."""
    plain_property_names: bool = True
    """Whether the names of a tool's parameters must match `[a-zA-Z0-9_.-]{1,64}`."""
    arrays_need_items: bool = True
    """Whether every array in a tool's schema must have `items`."""
    strict_tools: Literal["unsupported", "closed_objects", "all_required"] = "unsupported"
    """What a schema must be like for the provider to enforce it: its objects closed, or every property required too."""
    tool_search: bool = False
    """Whether the provider can keep deferred tools out of the prompt until the model searches for them."""
    appends_instructions: bool = False
    """Whether new instructions can be added to a conversation, which keeps its cache."""
    appends_tools: bool = False
    """Whether tools can be added and removed in the same way."""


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
    top_output_tokens_per_s=500,
    arrays_need_items=False,
)
GPT = Rules(
    min_tokens=1024,
    overhead_tokens=64,
    quirks=frozenset({"openai_fields"}),
    top_output_tokens_per_s=1_000,
    plain_property_names=False,
    strict_tools="all_required",
)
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
# Alibaba's hosted models cache only at markers, which are written as Claude's are.
QWEN_WITH_MARKERS = Rules(
    slots=4,
    markable=frozenset({"instructions", "user", "text", "tool_result"}),
    ttls=("5m",),
    lookback=20,
    min_tokens=1024,
)
