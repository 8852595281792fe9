"""What each level asks of the cache, and the one policy that results."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, Literal

from symloop.cache.markers import TTL_PATTERN, Notice
from symloop.cache.strategy import Strategy, as_strategy, find_strategy, strategy_names, supports
from symloop.cache.waits import Observation
from symloop.errors import ConfigError
from symloop.models import Model, ttl_seconds

DEFAULT_STRATEGY = "adaptive"

Source = Literal["request", "session", "user", "global", "agent"]
_CHOICES = ("strategy", "ttl", "tools_ttl", "keep_alive")
_FIELDS = (*_CHOICES, "enabled")


@dataclass(frozen=True, slots=True, init=False)
class CachePolicy:
    """One level's wishes. A field left as None inherits from the next level."""

    strategy: str | Strategy | None
    ttl: str | None
    tools_ttl: str | None
    keep_alive: bool | None
    enabled: bool | None

    def __init__(
        self,
        strategy: str | Strategy | type[Strategy] | None = None,
        *,
        ttl: str | None = None,
        tools_ttl: str | None = None,
        keep_alive: bool | None = None,
        enabled: bool | None = None,
    ) -> None:
        if isinstance(strategy, str):
            find_strategy(strategy)
        elif strategy is not None:
            strategy = as_strategy(strategy)
        for name, lifetime in (("ttl", ttl), ("tools_ttl", tools_ttl)):
            if lifetime is not None and not (isinstance(lifetime, str) and re.fullmatch(TTL_PATTERN, lifetime)):
                raise ConfigError(f'{name}={lifetime!r} is not a TTL. Write minutes or hours, such as "5m" or "1h".')
        for name, flag in (("keep_alive", keep_alive), ("enabled", enabled)):
            if not isinstance(flag, bool | None):
                raise ConfigError(f"{name}={flag!r} must be True, False, or None to inherit.")
        if strategy == "off" and enabled:
            raise ConfigError('The strategy "off" contradicts enabled=True. Leave one of them out.')
        for name, value in zip(_FIELDS, (strategy, ttl, tools_ttl, keep_alive, enabled), strict=True):
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, value: CachePolicy | Strategy | type[Strategy] | str | bool | None) -> CachePolicy:
        """Read a `cache=` argument: on or off, "name", "name:ttl", a strategy or a policy."""
        if isinstance(value, CachePolicy):
            return value
        if value is None:
            return _UNSET
        if isinstance(value, bool):
            return cls(enabled=value)
        if isinstance(value, str) and ":" in value:
            name, _, ttl = value.partition(":")
            return cls(name, ttl=ttl)
        return cls(value)

    @property
    def turns_off(self) -> bool:
        """Whether this level asks for no caching."""
        return self.enabled is False or self.strategy == "off"

    def to_json(self) -> dict[str, Any]:
        """The fields that are set, as a stored preference keeps them."""
        if not isinstance(self.strategy, str | None):
            raise ConfigError(f"{self.strategy!r} cannot be stored. Register the strategy and give its name.")
        return self._set(_FIELDS)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> CachePolicy:
        """The inverse of `to_json`. Raises `ConfigError` for anything else."""
        if not isinstance(record, Mapping) or record.keys() - set(_FIELDS):
            raise ConfigError(f"{record!r} is not a cache policy: an object with any of {', '.join(_FIELDS)}.")
        return cls(**record)

    def _set(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _choices(self) -> dict[str, Any]:
        # "off" is a switch, so a level above that turns caching on gets a real strategy.
        return {name: value for name, value in self._set(_CHOICES).items() if value != "off"}


_UNSET = CachePolicy()


@dataclass(frozen=True, slots=True)
class Policy:
    """What one run does about the cache."""

    enabled: bool
    source: Source
    """The level that decided on or off."""
    name: str
    strategy: Strategy
    ttl: str | None
    tools_ttl: str | None
    keep_alive: bool | None
    explicit: bool
    """Whether code or the request set anything."""
    _chosen: Mapping[str, Any]
    _binding: frozenset[str]
    """The choices made in code or on the request, which are honoured or refused but never degraded."""

    @classmethod
    def _of(
        cls, enabled: bool, source: Source, chosen: Mapping[str, Any], binding: Iterable[str], explicit: bool
    ) -> Policy:
        applied: Mapping[str, Any] = chosen if enabled else {"strategy": "off", "keep_alive": False}
        strategy = applied.get("strategy", DEFAULT_STRATEGY)
        name, strategy = (
            (strategy, find_strategy(strategy)) if isinstance(strategy, str) else (type(strategy).__name__, strategy)
        )
        ttl, tools_ttl, keep_alive = (applied.get(field) for field in _CHOICES[1:])
        return cls(enabled, source, name, strategy, ttl, tools_ttl, keep_alive, explicit, chosen, frozenset(binding))

    @property
    def refreshes(self) -> bool:
        """Whether entries may be kept alive."""
        return hasattr(self.strategy, "refresh") if self.keep_alive is None else self.keep_alive

    def describe(self) -> str:
        """The same text for the same behaviour, in any process."""
        fields = f" {self.strategy!r}" if is_dataclass(self.strategy) else ""
        return f"{self.name}{fields} ttl={self.ttl} tools_ttl={self.tools_ttl} keep_alive={self.keep_alive}"

    def for_model(self, model: Model, *, lenient: bool = False) -> tuple[Policy, tuple[Notice, ...]]:
        """The policy as far as this model can honour it, and what was given up."""
        policy, notices = self, []
        while policy.enabled and (conflict := policy._conflict(model)):
            fields, problem, way_out = conflict
            if not lenient and self._binding.issuperset(fields):
                raise ConfigError(f"{problem}. {way_out}.")
            if fields[0] == "strategy":
                name = DEFAULT_STRATEGY if model.rules.slots else "off"
                policy = replace(policy, name=name, strategy=find_strategy(name))
                instead = f"{name!r} is used instead" if model.rules.slots else "No markers are sent"
            else:
                dropped = next((field for field in fields if field not in self._binding), fields[0])
                policy = replace(policy, ttl=None) if dropped == "ttl" else replace(policy, tools_ttl=None)
                instead = f"The {dropped} is ignored"
            notices.append(Notice(f"{fields[0]}_unsupported", f"{problem}. {instead}."))
        return policy, tuple(notices)

    def for_child(self, agent: CachePolicy) -> Policy:
        """The policy of a sub-agent whose own is `agent`."""
        own = agent._choices()
        enabled = self.enabled and not agent.turns_off
        source = "agent" if agent.turns_off else self.source
        return Policy._of(enabled, source, {**own, **self._chosen}, own.keys() - self._chosen.keys(), agent != _UNSET)

    def _conflict(self, model: Model) -> tuple[tuple[str, ...], str, str] | None:
        """The fields that the model cannot honour, why, and what would work."""
        rules = model.rules
        if not supports(self.strategy, rules):
            why = "cannot run" if rules.slots else "manages its own cache, so it cannot run"
            working = ", ".join(name for name in strategy_names() if supports(find_strategy(name), rules))
            return ("strategy",), f"{model.name} {why} the strategy {self.name!r}", f"Leave it unset, or use {working}"
        for field, ttl in (("ttl", self.ttl), ("tools_ttl", self.tools_ttl)):
            offered = rules.ttls if field == "ttl" or "tool" in rules.markable else ()
            if ttl and ttl not in offered:
                way_out = f"Use {' or '.join(offered)}" if offered else "Leave it unset"
                return (field,), f"{model.name} does not offer {field}={ttl!r}", way_out
        if (
            rules.longest_ttl_first
            and self.ttl
            and self.tools_ttl
            and ttl_seconds(self.tools_ttl) < ttl_seconds(self.ttl)
        ):
            problem = f"On {model.name} a {self.ttl} marker must not come after a {self.tools_ttl} marker on the tools"
            return ("tools_ttl", "ttl"), problem, "Make tools_ttl at least as long as ttl"
        return None


def resolve_policy(
    *,
    request: CachePolicy = _UNSET,
    session: CachePolicy = _UNSET,
    user: CachePolicy = _UNSET,
    store: CachePolicy = _UNSET,
    agent: CachePolicy = _UNSET,
) -> Policy:
    """For each field the first level that sets it wins. Only the request can turn on what the agent turned off."""
    levels: dict[Source, CachePolicy] = {"request": request, "session": session, "user": user, "global": store}
    source: Source
    if request.enabled is not None or request.strategy is not None:
        source = "request"
    elif agent.turns_off:
        source = "agent"
    else:
        source = next((name for name, level in levels.items() if level.enabled or level.turns_off), "agent")
    levels["agent"] = agent

    chosen: dict[str, Any] = {}
    binding: list[str] = []
    for name, level in levels.items():
        if level is not _UNSET:
            new = {field: value for field, value in level._choices().items() if field not in chosen}
            chosen |= new
            binding += new if name in ("request", "agent") else ()
    return Policy._of(not levels[source].turns_off, source, chosen, binding, request != _UNSET or agent != _UNSET)


def learn(policy: Policy, learned: Mapping[str, Any] | None, observations: Iterable[Observation]) -> Any:
    """Fold observations into what an agent has learned, which is kept apart for each strategy."""
    fold = getattr(policy.strategy, "learn", None)
    if fold is None:
        return learned
    state = learned_by(policy, learned)
    for observation in observations:
        state = fold(state, observation)
    return {**(learned or {}), policy.name: state}


def learned_by(policy: Policy, learned: Mapping[str, Any] | None) -> Any:
    """The policy's strategy's part of what an agent has learned."""
    return learned.get(policy.name) if learned else None
