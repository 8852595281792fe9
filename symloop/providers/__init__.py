"""The providers' protocols. An SDK is imported when its first request is made.

To add a protocol, subclass `Provider`, which sends requests, and `Wire`, which encodes them.
"""

from symloop.providers.anthropic import Anthropic
from symloop.providers.base import Account, Progress, Provider, WireRequest, Wrapper
from symloop.providers.failures import error_from_response, error_from_transport
from symloop.providers.head import HeadChange, RequestHead
from symloop.providers.openai import OpenAI, OpenAIChat
from symloop.providers.openrouter import OpenRouter
from symloop.providers.prefixes import provider_for
from symloop.providers.wire import Piece, RequestTail, Wire

__all__ = [
    "Account",
    "Anthropic",
    "HeadChange",
    "OpenAI",
    "OpenAIChat",
    "OpenRouter",
    "Piece",
    "Progress",
    "Provider",
    "RequestHead",
    "RequestTail",
    "Wire",
    "WireRequest",
    "Wrapper",
    "error_from_response",
    "error_from_transport",
    "provider_for",
]
