"""Providers by the names that `model=` takes."""

from __future__ import annotations

from collections.abc import Callable

from symloop.errors import ConfigError
from symloop.providers.anthropic import Anthropic
from symloop.providers.base import Provider
from symloop.providers.openai import OpenAI, OpenAIChat
from symloop.providers.openrouter import OpenRouter
from symloop.providers.sdk_client import NO_CONVERSE

_BY_PREFIX: dict[str, Callable[[str], Provider]] = {
    "anthropic": Anthropic,
    "openai": OpenAI,
    "openai-chat": OpenAIChat,
    "openrouter": OpenRouter,
}


def provider_for(model: str | Provider) -> Provider:
    """The provider that a name such as "anthropic:claude-sonnet-5-6" stands for. A provider is returned as it is."""
    if isinstance(model, Provider):
        return model
    prefix, _, model_id = model.strip().partition(":") if isinstance(model, str) else ("", "", "")
    if prefix.startswith("bedrock"):
        raise ConfigError(f"model={model!r} needs a client. {NO_CONVERSE}")
    if prefix not in _BY_PREFIX or not model_id.strip():
        choices = ", ".join(f"{known}:ID" for known in _BY_PREFIX)
        raise ConfigError(f"model={model!r} names no provider and model. Use {choices}, or a provider object.")
    return _BY_PREFIX[prefix](model_id.strip())
