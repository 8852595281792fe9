"""The providers' protocols. An SDK is imported when its first request is made."""

from symloop.providers.anthropic import Anthropic
from symloop.providers.base import Provider, Wrapper
from symloop.providers.openai import OpenAI, OpenAIChat
from symloop.providers.openrouter import OpenRouter
from symloop.providers.prefixes import provider_for

__all__ = ["Anthropic", "OpenAI", "OpenAIChat", "OpenRouter", "Provider", "Wrapper", "provider_for"]
