"""The protocols that existing clients speak."""

from symloop.server.protocols.base import Protocol
from symloop.server.protocols.chat import ChatCompletions
from symloop.server.protocols.messages import Messages

__all__ = ["ChatCompletions", "Messages", "Protocol"]
