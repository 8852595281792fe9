"""The rules that every trimming policy must keep, checked on generated runs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hypothesis import strategies as st

from symloop.cache import Clearable, History, TrimPolicy, as_trim_policy
from symloop.errors import ConfigError
from symloop.testing.generators import MODELS, scenarios, tool_loop
from symloop.testing.scenario import Scenario, play
from symloop.testing.search import BrokenRule, search


def check_trim_policy(
    policy: TrimPolicy | type[TrimPolicy], *, keep_turns: int = 1, models: Sequence[str] = MODELS, examples: int = 100
) -> None:
    """Raise AssertionError, with the smallest case found, unless the policy keeps every rule on every model.

    The rules: it clears only what it is offered, it leaves the last `keep_turns` turns whole, and it is pure.
    """
    __tracebackhide__ = True
    if (found := as_trim_policy(policy)) is None:
        raise ConfigError(f"{policy!r} turns trimming off, so there is nothing to check. Give a policy.")
    subject = f"The trimming policy {type(found).__name__!r}"
    search(scenarios(st.tuples(tool_loop()), models=models), partial(_check, found, keep_turns), subject, examples)


def _check(policy: TrimPolicy, keep_turns: int, scenario: Scenario) -> None:
    witness = _Witness(policy, keep_turns)
    play(None, scenario, trim=witness)
    # Backwards, so that whatever a policy kept from one call is wrong for the next.
    for history, answer in reversed(witness.answers):
        if (again := list(policy.clear(history))) != answer:
            first, later = ([each.index for each in blocks] for blocks in (answer, again))
            raise BrokenRule(f"clear() is not pure: for the same history it chose blocks {first}, and later {later}")


class _Witness:
    """Stands in for a policy, and keeps each question with its answer."""

    def __init__(self, policy: TrimPolicy, keep_turns: int) -> None:
        self._policy, self._keep_turns = policy, keep_turns
        self.answers: list[tuple[History, list[Clearable]]] = []

    def clear(self, history: History) -> list[Clearable]:
        answer = list(self._policy.clear(history))
        for each in answer:
            if each not in history.clearable:
                raise BrokenRule(f"clear() must return items of history.clearable, not {each!r}")
            if each.age < self._keep_turns:
                raise BrokenRule(f"it cleared block {each.index}, which is in the last {self._keep_turns} turns")
        self.answers.append((history, answer))
        return answer
