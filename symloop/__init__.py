"""Tool-using LLM agents with the smallest bill and a budget that holds."""

from typing import TYPE_CHECKING

from symloop.agent import Agent
from symloop.budget import Budget
from symloop.budget.bound import Allowance
from symloop.cache import CachePolicy, register_strategy
from symloop.conversation import Sessions
from symloop.errors import (
    ConfigError,
    ErrorCause,
    PlacementError,
    ProviderError,
    SessionError,
    StoreError,
    SymloopError,
    ToolError,
    UsageError,
    register_error,
)
from symloop.messages import Media
from symloop.metering import finish_abandoned_calls
from symloop.models import Prices, register_model
from symloop.preferences import Preferences
from symloop.reporting.sse import server_sent_events
from symloop.results import Outcome, Result
from symloop.runtime import Finish, Handoff, Run
from symloop.session import Session
from symloop.tools import Context, tool
from symloop.usage import Usage

if TYPE_CHECKING:
    from symloop.meter import Meter

__all__ = [
    "Agent",
    "Allowance",
    "Budget",
    "CachePolicy",
    "ConfigError",
    "Context",
    "ErrorCause",
    "Finish",
    "Handoff",
    "Media",
    "Meter",
    "Outcome",
    "PlacementError",
    "Preferences",
    "Prices",
    "ProviderError",
    "Result",
    "Run",
    "Session",
    "SessionError",
    "Sessions",
    "StoreError",
    "SymloopError",
    "ToolError",
    "Usage",
    "UsageError",
    "finish_abandoned_calls",
    "register_error",
    "register_model",
    "register_strategy",
    "server_sent_events",
    "tool",
]


if not TYPE_CHECKING:  # A type checker would take every misspelled name for one that this function gives.

    def __getattr__(name: str) -> object:
        """`Meter` needs the HTTP library, which is slow to import, so it is loaded on first use."""
        if name != "Meter":
            raise AttributeError(f"module 'symloop' has no attribute {name!r}")
        from symloop.meter import Meter

        return Meter
