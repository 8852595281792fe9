"""Token counts from each protocol, checked and brought to one meaning."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from symloop.errors import ConfigError, UsageError
from symloop.money import parse_usd

# Far above any real call, and low enough that sums stay exact in JSON and in a database's integers.
MAX_COUNT = 10**12

Raw = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Usage:
    """What one call, or a sum of calls, used.

    `input_tokens` is the whole prompt. Cache reads and writes are parts of it, and None when unreported.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_write_by_ttl: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The writes whose TTL the provider stated, such as `{"1h": 2000}`."""
    web_searches: int = 0
    surcharges: tuple[str, ...] = ()
    """How the call was served, where that can change the price: `"speed:fast"`, `"inference_geo:us"`."""
    reported_cost: Decimal | None = None
    """The charge in USD, from a provider that states it."""
    parts: tuple[tuple[str | None, Usage], ...] = ()
    """The model calls behind one request, each with its model when that is another."""
    unreported_tools: tuple[str, ...] = ()
    """The provider's own tools that ran at a charge that is not known, and so is not in the cost."""
    provider_tool_calls: int = 0
    """How many of its own tools the provider ran. It reads the prompt again after each, and counts every reading."""
    reasoning_tokens: int | None = field(default=None, compare=False)
    """The part of the output that was reasoning, where the provider says. It is priced as any output."""

    @property
    def uncached_tokens(self) -> int:
        """The part of the prompt that was neither read from the cache nor written to it."""
        # Chat Completions can count one token as both read and written.
        return max(0, self.input_tokens - (self.cache_read_tokens or 0) - (self.cache_write_tokens or 0))

    @property
    def total_tokens(self) -> int:
        """The prompt and the reply together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        by_ttl = dict(self.cache_write_by_ttl)
        for ttl, tokens in other.cache_write_by_ttl.items():
            by_ttl[ttl] = by_ttl.get(ttl, 0) + tokens
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cache_read_tokens=_add_known(self.cache_read_tokens, other.cache_read_tokens),
            cache_write_tokens=_add_known(self.cache_write_tokens, other.cache_write_tokens),
            cache_write_by_ttl=by_ttl,
            web_searches=self.web_searches + other.web_searches,
            unreported_tools=tuple(dict.fromkeys(self.unreported_tools + other.unreported_tools)),
            reasoning_tokens=_add_known(self.reasoning_tokens, other.reasoning_tokens),
            provider_tool_calls=self.provider_tool_calls + other.provider_tool_calls,
        )

    def with_writes_at(self, ttl: str) -> Usage:
        """This usage, with its cache writes counted at `ttl` if the provider did not state their TTL."""
        if not self.cache_write_tokens or self.cache_write_by_ttl:
            return self
        return replace(self, cache_write_by_ttl={ttl: self.cache_write_tokens})

    def counts(self) -> dict[str, Any]:
        """The token counts as JSON; `Usage(**counts)` reads them back."""
        return {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "cache_read_tokens": self.cache_read_tokens,
            "cache_write_tokens": self.cache_write_tokens,
            "cache_write_by_ttl": dict(self.cache_write_by_ttl),
        }

    @classmethod
    def from_anthropic(cls, raw: object) -> Usage:
        """Parse the `usage` of the Messages API, whose own input count leaves the cache out."""
        fields = _fields(raw, "usage")
        plain = _required(fields, "input_tokens")
        read = _count(fields, "cache_read_input_tokens")
        written, by_ttl = _writes(_count(fields, "cache_creation_input_tokens"), _anthropic_split(fields))
        usage = cls(
            input_tokens=_checked(plain + (read or 0) + (written or 0), "the whole prompt"),
            output_tokens=_required(fields, "output_tokens"),
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_by_ttl=by_ttl,
            web_searches=_count(_section(fields, "server_tool_use"), "web_search_requests") or 0,
            surcharges=tuple(f"{key}:{fields[key]}" for key in ("speed", "inference_geo") if fields.get(key)),
            reported_cost=_reported_cost(fields),
            reasoning_tokens=_count(_section(fields, "output_tokens_details"), "thinking_tokens"),
        )
        iterations = fields.get("iterations")
        if not iterations:
            return usage
        if not isinstance(iterations, list):
            raise UsageError(f"iterations is a {type(iterations).__name__}, not a list.")
        # The top level leaves out compaction, advisors and declined fallbacks, all of which are billed.
        parts = tuple((_fields(part, "iterations").get("model"), cls.from_anthropic(part)) for part in iterations)
        total = sum((part for _, part in parts), cls(web_searches=usage.web_searches))
        return replace(total, surcharges=usage.surcharges, reported_cost=usage.reported_cost, parts=parts)

    @classmethod
    def from_chat_completions(cls, raw: object) -> Usage:
        """Parse the `usage` of Chat Completions, as OpenAI and compatible servers write it."""
        return _from_openai(_fields(raw, "usage"), "prompt_tokens", "completion_tokens")

    @classmethod
    def from_responses(cls, raw: object, tool_usage: object = None) -> Usage:
        """Parse the `usage` of the Responses API, and the `tool_usage` that comes beside it when hosted tools ran."""
        usage = _from_openai(_fields(raw, "usage"), "input_tokens", "output_tokens")
        cached = (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0)
        _within(cached, "cache reads plus writes", usage.input_tokens, "the prompt")
        if not tool_usage:
            return usage
        tools = _fields(tool_usage, "tool_usage")
        # Pictures are drawn by another model, which the reply does not name.
        has_drawn = bool(_count(_section(tools, "image_gen"), "total_tokens"))
        searches = _count(_section(tools, "web_search"), "num_requests") or 0
        return replace(usage, web_searches=searches, unreported_tools=("image_generation",) if has_drawn else ())


def _from_openai(fields: Raw, input_key: str, output_key: str) -> Usage:
    prompt = _required(fields, input_key)
    details = _section(fields, f"{input_key}_details")
    read = _first(
        _count(details, "cached_tokens"),
        _count(fields, "prompt_cache_hit_tokens"),  # DeepSeek
        _count(fields, "cached_tokens"),  # Moonshot, Together
        _count(fields, "num_cached_tokens"),  # Mistral
        _count(fields, "cache_read_input_tokens"),  # Gateways in front of Claude
    )
    written, by_ttl = _writes(
        _first(
            _count(details, "cache_write_tokens"),
            _count(details, "created_cache_tokens"),  # vLLM
            _count(fields, "cache_creation_input_tokens"),
        ),
        _split(_section(details, "cache_write_tokens_details"), "ttl_", "_tokens") or _anthropic_split(fields),
    )
    _within(read or 0, "cache reads", prompt, "the prompt")
    _within(written or 0, "cache writes", prompt, "the prompt")
    reasoning = _count(_section(fields, f"{output_key}_details"), "reasoning_tokens")
    # Gemini and xAI count reasoning only in the total.
    output = max(_required(fields, output_key), (_count(fields, "total_tokens") or 0) - prompt)
    return Usage(
        prompt, output, read, written, by_ttl, reported_cost=_reported_cost(fields), reasoning_tokens=reasoning
    )


def _fields(raw: object, name: str) -> Raw:
    if isinstance(raw, dict | Mapping):
        return raw
    if hasattr(raw, "model_dump"):  # An SDK's own usage object
        return dict(raw.model_dump(warnings=False))
    raise UsageError(f"{name} is a {type(raw).__name__}, not an object with token counts.")


def _section(fields: Raw, key: str) -> Raw:
    return {} if fields.get(key) is None else _fields(fields[key], key)


def _checked(value: object, name: str) -> int:
    if type(value) is not int:
        raise UsageError(f"{name} is {value!r:.40}, but a count must be an integer.")
    if not 0 <= value <= MAX_COUNT:
        raise UsageError(f"{name} is {Decimal(value):.15g}, but a count must be from 0 to {MAX_COUNT}.")
    return value


def _count(fields: Raw, key: str) -> int | None:
    value = fields.get(key)
    return None if value is None else _checked(value, key)


def _required(fields: Raw, key: str) -> int:
    if fields.get(key) is None:
        raise UsageError(
            f"The usage has no {key}. Pass a complete usage object, of the protocol that the parser names."
        )
    return _checked(fields[key], key)


def _within(part: int, part_name: str, whole: int, whole_name: str) -> None:
    if part > whole:
        raise UsageError(f"The usage contradicts itself: {part_name} ({part}) exceed {whole_name} ({whole}).")


def _split(section: Raw, before: str, after: str) -> dict[str, int]:
    return {
        key.removeprefix(before).removesuffix(after): tokens
        for key in section
        if key.startswith(before) and (tokens := _count(section, key))
    }


def _anthropic_split(fields: Raw) -> dict[str, int]:
    return _split(_section(fields, "cache_creation"), "ephemeral_", "_input_tokens")


def _writes(total: int | None, by_ttl: dict[str, int]) -> tuple[int | None, dict[str, int]]:
    _within(sum(by_ttl.values()), "the writes by TTL", total or 0, "all cache writes")
    return total, by_ttl


def _reported_cost(fields: Raw) -> Decimal | None:
    """OpenRouter's charge. With the user's own key it is only a fee, and the rest is billed upstream."""
    cost = fields.get("cost")
    if not isinstance(cost, int | float):
        return None
    upstream = _section(fields, "cost_details").get("upstream_inference_cost") if fields.get("is_byok") else None
    try:
        return parse_usd(cost, "cost") + parse_usd(upstream or 0, "upstream_inference_cost")
    except ConfigError:
        raise UsageError(f"The usage reports a cost of {cost!r}, which is not an amount of dollars.") from None


def _first(*counts: int | None) -> int | None:
    return next((count for count in counts if count is not None), None)


def _add_known(left: int | None, right: int | None) -> int | None:
    return right if left is None else left + (right or 0)
