"""The options of Responses and Chat Completions that bear on the price or the cache."""

from __future__ import annotations

from typing import Any

from symloop.errors import ConfigError
from symloop.models import Model
from symloop.providers.wire import unpriced

REFUSED_OPTIONS = {
    *("model", "models", "input", "messages", "instructions", "prompt", "previous_response_id", "conversation"),
    *("tools", "functions", "function_call", "web_search_options", "search_parameters", "enable_search", "documents"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"),
    *("n", "n_cmpl", "best_of", "use_beam_search", "prediction", "audio", "modalities", "fallbacks", "chat_template"),
    *("stream", "stream_options", "background", "background_options", "context_management", "truncation"),
    "cache_control",
}
"""These would make the hold untrue."""

BREAK_THE_CACHE = (
    *("reasoning", "reasoning_effort", "text", "response_format", "verbosity"),
    *("parallel_tool_calls", "prompt_cache_key"),
)
"""A change of one of these loses the cache."""


def pin_service_tier(options: dict[str, Any], model: Model) -> list[str]:
    """Name a service tier in the options where that matters, and return the surcharges that the hold must cover."""
    prices = model.prices
    tiers = {name: factor for name, factor in (prices.surcharges if prices else {}).items() if "tier:" in name}
    if (
        "openai_fields" in model.rules.quirks
        and any(factor > 1 for factor in tiers.values())
        and model.platform != "openrouter"
    ):
        options.setdefault("service_tier", "default")  # Left open, a project's setting could double the price.
    asked = f"service_tier:{options.get('service_tier', 'default')}"
    if asked == "service_tier:auto" and tiers:
        asked = max(tiers, key=tiers.__getitem__)
    is_never_dearer = asked == "service_tier:default" or (asked == "service_tier:flex" and not tiers)
    if prices and asked not in tiers and not is_never_dearer:
        raise unpriced(asked, model)
    # A cheaper tier is only a wish: the reply says which one served it.
    return [asked] if tiers.get(asked, 1) > 1 else []


def turns_implicit_cache_off(asked: object, model: Model) -> bool:
    """With no markers, OpenAI's explicit mode caches nothing. Any other cache option is the cache policy's to set."""
    if asked not in (None, {"mode": "explicit"}):
        raise ConfigError(
            f'options cannot set prompt_cache_options={asked!r}. Use cache= instead. Only {{"mode": "explicit"}} is '
            'allowed, which with cache="off" stops OpenAI\'s own caching.'
        )
    if asked and not model.rules.implicit_writes:
        raise ConfigError(f"{model.name} does not take prompt_cache_options: its caching cannot be turned off.")
    return asked is not None
