"""Catching a setting under a wrong name. As a class attribute it would be ignored, and a budget would not apply."""

from __future__ import annotations

import difflib
from collections.abc import Mapping

from symloop.config.settings import NAMES
from symloop.errors import ConfigError

# What other frameworks, and people's first guesses, call our settings.
_OTHER_NAMES = {
    "instructions": ("system_prompt", "system_prompts", "system_message", "system_instruction", "system", "preamble"),
    "output_type": ("result_type", "response_model", "response_format", "output_schema", "output_model"),
    "model": ("llm", "model_name", "model_id", "fallback_model", "fallback_models"),
    "tools": ("toolsets", "mcp_servers"),
    "options": ("model_settings", "model_kwargs", "temperature", "reasoning_effort"),
    "budget": ("usage_limits", "max_budget", "max_budget_usd", "budget_usd", "max_cost", "cost_limit", "spend_limit"),
    "max_steps": ("max_turns", "max_iterations", "max_iter", "step_limit", "recursion_limit"),
    "max_output_tokens": ("max_tokens", "max_completion_tokens"),
    "max_attempts": ("max_retries",),
    "cache": ("cache_policy", "cache_strategy", "cache_control", "caching"),
    "store": ("checkpointer", "store_url"),
    "subscribers": ("callbacks",),
}
# One letter turns a short name into another word, as `mode` or `score`, so those are matched more strictly.
_SHORT_NAME_CHARS = 5
_LIKENESS = 0.87


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


_MEANT = {_plain(other): name for name, others in _OTHER_NAMES.items() for other in others}
_SETTINGS = {_plain(name): name for name in NAMES}


def setting_meant_by(name: str) -> str | None:
    """The setting for which `name` is a slip or another framework's word, if any."""
    plain = _plain(name)
    if plain in _MEANT:
        return _MEANT[plain]
    for known, setting in _SETTINGS.items():
        is_plural_slip = plain.removesuffix("s") == known.removesuffix("s")
        is_shuffled = plain[:1] == known[0] and set(plain) == set(known) and abs(len(plain) - len(known)) <= 1
        if is_plural_slip or is_shuffled:
            return setting
    long_names = [known for known in _SETTINGS if len(known) > _SHORT_NAME_CHARS]
    close = difflib.get_close_matches(plain, long_names, n=1, cutoff=_LIKENESS)
    return _SETTINGS[close[0]] if close else None


def check_keywords(keywords: Mapping[str, object]) -> None:
    """Refuse a keyword of `Agent(...)` that is not a setting."""
    if unknown := keywords.keys() - {*NAMES, "on_usage", "before_step"}:
        meant = setting_meant_by(name := min(unknown))
        way_out = f"Did you mean {meant!r}?" if meant else f"The settings are: {', '.join(NAMES)}."
        raise ConfigError(f"An agent has no setting {name!r}. {way_out}")


def check_attributes(class_name: str, attributes: Mapping[str, object]) -> None:
    """Refuse a class attribute that looks like a setting and is none. Methods are not among `attributes`."""
    for name, value in attributes.items():
        if name in NAMES or name.startswith("_") or (meant := setting_meant_by(name)) is None:
            continue
        # A constant or a property that the real setting is made from is the class's own business.
        real = attributes.get(meant)
        if real is not None and (name.isupper() or value is real or isinstance(real, property)):
            continue
        raise ConfigError(
            f"{class_name}.{name} is not a setting, so it would be ignored. The setting is called {meant!r}. "
            f"If the attribute is your own, call it _{name} or something less alike."
        )
