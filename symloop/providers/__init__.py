"""The providers' protocols. An SDK is imported when its first request is made."""

from symloop.providers.anthropic import Anthropic
from symloop.providers.base import Provider, Wrapper
from symloop.providers.names import provider_for

__all__ = ["Anthropic", "Provider", "Wrapper", "provider_for"]
