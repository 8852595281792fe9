"""What can be set on an agent, with the defaults."""

from __future__ import annotations

import inspect
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypedDict

from symloop.budget import Budget
from symloop.budget.bound import Allowance
from symloop.cache import CachePolicy, Strategy, TrimPolicy
from symloop.clock import SYSTEM_CLOCK, Clock
from symloop.errors import ConfigError
from symloop.metering import UsageObserver
from symloop.providers import Provider
from symloop.reporting import Subscriber
from symloop.store import Store
from symloop.tools import Tool, Toolset

CacheChoice = CachePolicy | Strategy | type[Strategy] | str | bool | None
"""What `cache=` takes: on or off, the name of a strategy, a strategy, or a whole policy."""
Budgets = Budget | Sequence[Budget] | None
"""What `budget=` takes. Every budget in a list must pass."""
InstructionLayer = str | Mapping[str, Any] | Callable[..., str | Awaitable[str | None] | None]
"""One part of the instructions: text, a text block with a cache marker, or a function of the run's `Context`."""


class Settings:
    """An agent's settings. Set them as attributes of a subclass, or as keywords."""

    name: str = ""
    """Names the agent in the store and in telemetry. The default is the class's name."""
    model: str | Provider | Sequence[str | Provider] = ""
    """Such as `"anthropic:claude-sonnet-5-6"`. With a list, each model is the fallback of the one before."""
    instructions: InstructionLayer | Sequence[InstructionLayer] = ""
    """The system prompt: one text, or layers with the most stable first. A layer may be a function of the `Context`."""
    tools: Sequence[Tool | Toolset | Callable[..., Any] | Mapping[str, Any]] = ()
    """Functions, MCP servers, other agents' `as_tool()`, or tool definitions as dicts."""
    handoffs: Sequence[Settings] = ()
    """The agents to which a tool may hand the conversation, by returning a `Handoff`."""
    output_type: Any = str
    """The type of the answer: anything that pydantic validates."""
    options: Mapping[str, Any] = {}
    """Fields for the provider's request, such as `{"effort": "low"}`."""
    cache: CacheChoice = None
    """How the prompt is cached. The default chooses the markers and keep-alives by itself."""
    cache_namespace: str | None = None
    """Keeps this agent's cache entries apart from other namespaces', on providers that can."""
    keep_open: bool = False
    """Keep each session open after its run, so that its cache can be kept alive until the next request."""
    budget: Budgets = None
    """Limits on what the agent's runs may spend. Without one there is no cap."""
    allowance: Allowance | None = None
    """The most that tools run by the provider may add to one call."""
    store: str | Store | None = None
    """Where sessions and the ledger are kept: `"sqlite:///PATH"`, `"postgresql://..."` or `"memory"`."""
    max_steps: int = 100
    """How many replies one run may have."""
    max_output_tokens: int = 16_000
    """The output limit of each reply."""
    max_attempts: int = 4
    """How often a call is tried on each model."""
    max_depth: int = 5
    """How deeply sub-agents may be nested."""
    max_tool_output_chars: int = 50_000
    """A longer result is cut in the middle before the model sees it."""
    max_tool_failures: int = 8
    """The run ends when a tool has failed in this many turns in a row."""
    tool_timeout_s: float = 1800
    """How long a tool may take, unless it sets its own limit."""
    session_wait_s: float = 600
    """How long a run waits for a session that another run is using."""
    compact_at_tokens: int | None = None
    """The size at which the history is summarised. The default is four fifths of what the window leaves for input."""
    trim: bool | TrimPolicy | type[TrimPolicy] = False
    """Keeps a long run small, by clearing old tool results when that pays and summarising earlier."""
    subscribers: Sequence[Subscriber] = ()
    """Functions that are called with each event."""
    clock: Clock = SYSTEM_CLOCK
    """The source of time, which tests can replace."""


class AgentKeywords(TypedDict, total=False):
    """The settings again, in the form in which a type checker reads keywords. A test keeps the two alike."""

    name: str
    model: str | Provider | Sequence[str | Provider]
    instructions: InstructionLayer | Sequence[InstructionLayer]
    tools: Sequence[Tool | Toolset | Callable[..., Any] | Mapping[str, Any]]
    handoffs: Sequence[Settings]
    options: Mapping[str, Any]
    cache: CacheChoice
    cache_namespace: str | None
    keep_open: bool
    budget: Budgets
    allowance: Allowance | None
    store: str | Store | None
    max_steps: int
    max_output_tokens: int
    max_attempts: int
    max_depth: int
    max_tool_output_chars: int
    max_tool_failures: int
    tool_timeout_s: float
    session_wait_s: float
    compact_at_tokens: int | None
    trim: bool | TrimPolicy | type[TrimPolicy]
    subscribers: Sequence[Subscriber]
    clock: Clock
    on_usage: UsageObserver
    before_step: Callable[[Any], object]


NAMES = tuple(Settings.__annotations__)
_COUNTS = tuple(name for name, kind in Settings.__annotations__.items() if kind in ("int", "int | None"))
_DURATIONS = ("tool_timeout_s", "session_wait_s")


class _Snapshot(Settings):
    def __setattr__(self, name: str, value: object) -> None:
        raise ConfigError(
            f"run.settings.{name} cannot be set, since all of an agent's runs share their settings. Choose a step's "
            "model or tools with run.use(...), or change a setting for a whole run with agent.replace(...)."
        )


def snapshot(agent: Settings, *, output_type: Any) -> Settings:
    """The agent's settings as they are now, read-only. A run keeps them, whatever is assigned meanwhile."""
    settings = _Snapshot()
    values = vars(settings)
    values.update({name: _copied(getattr(agent, name)) for name in NAMES}, name=name_of(agent), output_type=output_type)
    if agent.store is None:
        values["store"] = os.environ.get("SYMLOOP_STORE") or None
    return settings


def name_of(agent: Settings) -> str:
    """The agent's name, which by default is its class's."""
    return agent.name or type(agent).__name__


def check_settings(settings: Settings) -> None:
    """Raise `ConfigError` for a value of the wrong type or out of range."""
    for name in _COUNTS + _DURATIONS:
        value = getattr(settings, name)
        is_number = type(value) is int or (name in _DURATIONS and type(value) is float)
        if not (is_number and 0 < value < float("inf")) and (value, name) != (None, "compact_at_tokens"):
            raise ConfigError(f"{name}={value!r} must be a {'whole ' * (name in _COUNTS)}number above zero.")
    for name, kind, example in (
        ("tools", list, "[function, ...]"),
        ("subscribers", list, "[function, ...]"),
        ("handoffs", list, "[agent, ...]"),
        ("keep_open", bool, "True"),
        ("options", dict, '{"effort": "low"}'),
        ("allowance", Allowance | None, 'Allowance(usd="0.10", tokens=50_000)'),
    ):
        if not isinstance(getattr(settings, name), kind):
            raise ConfigError(f"{name} is a {type(getattr(settings, name)).__name__}. Write {name}={example}.")
    if not all(isinstance(agent, Settings) for agent in settings.handoffs):
        raise ConfigError("handoffs must list agents, such as handoffs=[Billing()]. A class or a name is not enough.")
    if len(set(names := [settings.name, *map(name_of, settings.handoffs)])) < len(names):
        raise ConfigError(f'Handoffs find agents by name, and {names} are not all different. Give each a name="...".')
    if any(map(inspect.iscoroutinefunction, settings.subscribers)):
        raise ConfigError("A subscriber is async, and would never be awaited. Use a plain function, or `stream`.")


def budgets_in(value: Budgets) -> list[Budget]:
    """A `budget=` argument as a list."""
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
