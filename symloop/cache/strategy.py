"""What a strategy is, and how one is found by name."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from symloop.cache.layout import Layout
from symloop.cache.markers import Markers
from symloop.errors import ConfigError
from symloop.models import Rules

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")


class Strategy(Protocol):
    """Decides where markers go. It is pure: one instance serves every conversation, and keeps nothing.

    It may also have any of these methods:

    - `refresh(wait: Wait) -> bool`: whether to keep an entry alive for one more TTL.
    - `learn(learned, observation: Observation) -> learned`: a new JSON value, from None at first.
    - `supports(rules: Rules) -> bool`: whether it works on a model. Without it, any with marker slots will do.
    - `notice(layout: Layout) -> Notice | None`: why it does less than usual on this request.
    """

    def place(self, layout: Layout, held: Markers) -> Markers:
        """At most `layout.slots` markers. `held` are the last successful call's, where the prefix still stands."""


_found: dict[str, Strategy] = {}


def register_strategy(name: str) -> Callable[[T], T]:
    """Give a name to a strategy, or to a class of them that takes no arguments."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f'{name!r} cannot name a strategy. Write @register_strategy("name"), with no space or colon.')

    def register(strategy: T) -> T:
        # A plugin may use this decorator as well as its entry point.
        module = getattr(strategy, "__module__", None)
        if name in _found or any(point.module != module for point in _installed().get(name, ())):
            raise ConfigError(f"There is already a strategy called {name!r}. Choose another name.")
        _found[name] = as_strategy(strategy)
        return strategy

    return register


def find_strategy(name: str) -> Strategy:
    """The strategy registered or installed under this name."""
    if name not in _found:
        points = _installed().get(name)
        if not points:
            raise ConfigError(
                f"There is no strategy called {name!r}. The strategies are {', '.join(strategy_names())}."
            )
        if len(sources := sorted({point.value for point in points})) > 1:
            raise ConfigError(f"{' and '.join(sources)} are both installed as the strategy {name!r}. Remove one.")
        _found.setdefault(name, as_strategy(points[0].load()))
    return _found[name]


def as_strategy(value: Any) -> Strategy:
    """The strategy itself, or an instance if it is a class."""
    if not callable(getattr(value, "place", None)):
        raise ConfigError(f"{value!r} is not a strategy. Give a name, or an object with place(layout, held).")
    strategy: Strategy = value() if isinstance(value, type) else value
    return strategy


def strategy_names() -> list[str]:
    """Every name that `find_strategy` knows, sorted."""
    return sorted({*_found, *_installed()})


def describe_strategy(name: str) -> str:
    """The first line of the strategy's docstring."""
    return inspect.cleandoc(find_strategy(name).__doc__ or "").partition("\n")[0]


def supports(strategy: Strategy, rules: Rules) -> bool:
    """Whether the strategy can run on a model with these rules."""
    own_test = getattr(strategy, "supports", None)
    return bool(own_test(rules) if own_test else rules.slots)


@cache
def _installed() -> dict[str, list[EntryPoint]]:
    from importlib.metadata import entry_points  # Slow to import.

    points: dict[str, list[EntryPoint]] = {}
    for point in entry_points(group="symloop.strategies"):
        points.setdefault(point.name, []).append(point)
    return points
