"""An assertion that an agent does not throw its own cache away."""

from collections.abc import Sequence
from typing import Protocol

from symloop.cache import Cause, Miss

_SELF_INFLICTED = (Cause.TOOLS_CHANGED, Cause.INSTRUCTIONS_CHANGED, Cause.SETTING_CHANGED, Cause.MESSAGE_CHANGED)


class _Result(Protocol):
    @property
    def misses(self) -> Sequence[Miss]: ...


def assert_stable_prefix(result: _Result, *more: _Result) -> None:
    """Fail if a run missed the cache because its tools, instructions, settings or earlier messages had changed."""
    __tracebackhide__ = True
    faults = [
        f"  run {number}: {miss}"
        for number, each in enumerate((result, *more), 1)
        for miss in each.misses
        if miss.cause in _SELF_INFLICTED
    ]
    if faults:
        advice = "Keep tools, instructions and options the same, and put what changes in a new message."
        raise AssertionError("\n".join(["The agent broke its own cached prefix:", *faults, advice]))
