"""What can be set on an agent, with the defaults."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from symloop.budget import Budget
from symloop.budget.bound import Allowance
from symloop.cache import CachePolicy, Strategy
from symloop.clock import SYSTEM_CLOCK, Clock
from symloop.errors import ConfigError
from symloop.events import Event
from symloop.providers import Provider
from symloop.store import Store
from symloop.tools import Tool, Toolset

CacheChoice = CachePolicy | Strategy | str | bool | None
Budgets = Budget | Sequence[Budget] | None
Subscriber = Callable[[Event], object]


class Settings:
    name: str = ""
    """Names the agent in the store and in telemetry. The default is the class's name."""
    model: str | Provider | Sequence[str | Provider] = ""
    """With a list, each model is the fallback of the one before."""
    instructions: str | Sequence[str | Mapping[str, Any]] = ""
    """One text, or layers with the most stable first."""
    tools: Sequence[Tool | Toolset | Callable[..., Any] | Mapping[str, Any]] = ()
    output_type: Any = str
    options: Mapping[str, Any] = {}
    cache: CacheChoice = None
    cache_namespace: str | None = None
    """Keeps this agent's cache entries apart from other namespaces', on providers that can."""
    budget: Budgets = None
    allowance: Allowance | None = None
    store: str | Store | None = None
    max_steps: int = 100
    max_output_tokens: int = 16_000
    max_attempts: int = 4
    max_depth: int = 5
    max_tool_output_chars: int = 50_000
    tool_timeout_s: float = 1800
    session_wait_s: float = 600
    compact_at_tokens: int | None = None
    """The default is four fifths of what the context window leaves for input."""
    subscribers: Sequence[Subscriber] = ()
    clock: Clock = SYSTEM_CLOCK


NAMES = tuple(Settings.__annotations__)
_COUNTS = ("max_steps", "max_output_tokens", "max_attempts", "max_depth", "max_tool_output_chars", "compact_at_tokens")
_DURATIONS = ("tool_timeout_s", "session_wait_s")


def snapshot(agent: Settings) -> Settings:
    """The agent's settings as they are now. A run keeps them, whatever is assigned meanwhile."""
    settings = Settings()
    vars(settings).update((name, _copied(getattr(agent, name))) for name in NAMES)
    settings.name = agent.name or type(agent).__name__
    if agent.store is None:
        settings.store = os.environ.get("SYMLOOP_STORE") or None
    return settings


def check(settings: Settings) -> None:
    for name in _COUNTS + _DURATIONS:
        value = getattr(settings, name)
        is_number = type(value) is int or (name in _DURATIONS and type(value) is float)
        if not (is_number and 0 < value < float("inf")) and (value, name) != (None, "compact_at_tokens"):
            raise ConfigError(f"{name}={value!r} must be a {'whole ' * (name in _COUNTS)}number above zero.")
    for name, kind, example in (
        ("tools", list, "[function, ...]"),
        ("subscribers", list, "[function, ...]"),
        ("options", dict, '{"effort": "low"}'),
        ("allowance", Allowance | None, 'Allowance(usd="0.10", tokens=50_000)'),
    ):
        if not isinstance(getattr(settings, name), kind):
            raise ConfigError(f"{name} is a {type(getattr(settings, name)).__name__}. Write {name}={example}.")
    if any(map(inspect.iscoroutinefunction, settings.subscribers)):
        raise ConfigError("A subscriber is async, and would never be awaited. Use a plain function, or `stream`.")


def budgets_in(value: Budgets) -> list[Budget]:
    budgets = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(budget, Budget) for budget in budgets):
        raise ConfigError(f'budget={value!r} is not a Budget or a list of them. Write Budget(usd="0.50").')
    return [budget for budget in budgets if isinstance(budget, Budget)]


def _copied(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return value
