"""Tool-using LLM agents with the smallest bill and a budget that holds."""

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
from symloop.results import Outcome, Result
from symloop.runtime import Run
from symloop.session import Session
from symloop.tools import Context, tool
from symloop.usage import Usage

__all__ = [
    "Agent",
    "Allowance",
    "Budget",
    "CachePolicy",
    "ConfigError",
    "Context",
    "ErrorCause",
    "Media",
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
    "tool",
]
