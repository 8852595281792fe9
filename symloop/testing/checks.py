"""The rules that every strategy must keep, checked on generated conversations."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from symloop.cache import (
    CachePolicy,
    Layout,
    Markers,
    Notice,
    Observation,
    Opened,
    Pace,
    Policy,
    Strategy,
    Wait,
    WaitBegan,
    WaitEnded,
    WaitKind,
    resolve_policy,
)
from symloop.cache.strategy import supports
from symloop.errors import ConfigError
from symloop.models import find_model
from symloop.testing.generators import MODELS, scenarios
from symloop.testing.scenario import Scenario, play
from symloop.testing.search import BrokenRule, search

_LESSONS = 3000


def check_strategy(
    strategy: Strategy | type[Strategy] | str, *, models: Sequence[str] = MODELS, examples: int = 200
) -> None:
    """Raise AssertionError, with the smallest case found, unless the strategy keeps every rule on every model.

    The rules: its markers fit the free slots, sit on blocks that can carry one, and have legal TTLs in a legal order;
    `refresh` answers True or False; what `learn` returns is JSON of bounded size; and each method is pure.
    """
    __tracebackhide__ = True
    policy = resolve_policy(request=CachePolicy(strategy))
    usable = [name for name in models if supports(policy.strategy, find_model(name).rules)]
    if not usable:
        raise ConfigError(f"The strategy {policy.name!r} supports none of {', '.join(models)}. Name one that it does.")
    search(scenarios(models=usable), partial(_check, policy.strategy), f"The strategy {policy.name!r}", examples)
    _check_memory(policy)


def _check(strategy: Strategy, scenario: Scenario) -> None:
    witness = _Witness(strategy)
    play(witness, scenario)
    # Backwards, so that whatever a strategy kept from one call is wrong for the next.
    for name, ask, answer in reversed(witness.answers):
        if (again := ask()) != answer:
            raise BrokenRule(f"{name}() is not pure: to the same question it answered {answer!r}, and later {again!r}")


class _Witness:
    """Stands in for a strategy, and keeps each question with its answer."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self.answers: list[tuple[str, Callable[[], Any], Any]] = []
        for name, method in (("refresh", self._refresh), ("learn", self._learn), ("notice", self._notice)):
            if hasattr(strategy, name):
                setattr(self, name, method)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)

    def place(self, layout: Layout, held: Markers) -> Any:
        return self._ask("place", layout.learned, layout.copy(), held)

    def _refresh(self, wait: Wait) -> bool:
        answer = self._ask("refresh", wait.learned, wait)
        if not isinstance(answer, bool):
            raise BrokenRule(f"refresh() must return True or False, not {answer!r}")
        return answer

    def _notice(self, layout: Layout) -> Notice | None:
        answer = self._strategy.notice(layout)
        if not isinstance(answer, Notice | None):
            raise BrokenRule(f"notice() must return a Notice(code, message) or None, not {answer!r}")
        return answer

    def _learn(self, learned: Any, observation: Observation) -> Any:
        # The strategy gets back what a store would give it.
        return json.loads(_as_json(self._ask("learn", learned, learned, observation)))

    def _ask(self, name: str, learned: Any, *question: Any) -> Any:
        ask = partial(getattr(self._strategy, name), *question)
        before, answer = _as_json(learned), ask()
        if _as_json(learned) != before:
            raise BrokenRule(f"{name}() changed the learned state that it was given, which other conversations share")
        self.answers.append((name, ask, answer))
        return answer


def _as_json(learned: Any) -> str:
    try:
        return json.dumps(learned, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise BrokenRule(f"learn() must return JSON, since it is stored ({error})") from None


def _check_memory(policy: Policy) -> None:
    __tracebackhide__ = True
    learn = getattr(policy.strategy, "learn", None)
    if learn is None:
        return
    chance, learned, sizes = random.Random(0), None, []
    kinds: tuple[WaitKind, ...] = ("tool", "user")
    for _ in range(2):
        for _ in range(_LESSONS):
            steps = chance.randint(1, 300)
            wait = (chance.choice(kinds), chance.randint(1, 10**6), Pace(steps, chance.randrange(steps)))
            head, prompt = ((chance.randbytes(8).hex(),) for _ in range(2))
            learned = learn(learned, Opened(head, prompt, chance.uniform(0, 10**6)))
            learned = learn(learned, WaitBegan(*wait))
            learned = learn(learned, WaitEnded(*wait, 10 ** chance.uniform(0, 5), 1.0))
        sizes.append(len(json.dumps(learned)))
    if sizes[1] > 1.6 * sizes[0] + 2000:
        raise AssertionError(
            f"The strategy {policy.name!r} breaks a rule: what learn() returns must stop growing, since it is stored. "
            f"It is {sizes[0]:,} bytes after {_LESSONS:,} waits, and {sizes[1]:,} after twice as many."
        )
