"""An assertion that an agent does not throw its own cache away."""

from itertools import pairwise

from symloop.cache import Cause
from symloop.results import Result

_SELF_INFLICTED = (Cause.TOOLS_CHANGED, Cause.INSTRUCTIONS_CHANGED, Cause.SETTING_CHANGED, Cause.MESSAGE_CHANGED)


def assert_stable_prefix(result: Result, *more: Result) -> None:
    """Fail if the tools, instructions, settings or earlier messages changed within these runs, or between them."""
    __tracebackhide__ = True
    results = (result, *more)
    faults = [
        f"  run {number}: {miss}"
        for number, each in enumerate(results, 1)
        for miss in each.misses
        if miss.cause in _SELF_INFLICTED
    ]
    heads = [each.session.epoch and each.session.epoch.prefix for each in results]
    faults += [
        f"  run {number}: its tools or instructions are not those of run {number - 1}"
        for number, (before, after) in enumerate(pairwise(heads), 2)
        if before and after and before != after
    ]
    if faults:
        advice = "Keep tools, instructions and options the same, and put what changes in a new message."
        raise AssertionError("\n".join(["The agent broke its own cached prefix:", *faults, advice]))
