"""Tests for your own strategies, trimming policies and agents."""

from importlib.util import find_spec

if find_spec("hypothesis") is None:
    raise ImportError('symloop.testing needs Hypothesis. Install the extra: pip install "symloop[testing]"')

from symloop.testing.checks import check_strategy
from symloop.testing.generators import MODELS, growing, interleaved, rewound, scenarios, tool_loop
from symloop.testing.scenario import Played, Request, Scenario, play
from symloop.testing.stable_prefix import assert_stable_prefix
from symloop.testing.trim_checks import check_trim_policy

__all__ = [
    "MODELS",
    "Played",
    "Request",
    "Scenario",
    "assert_stable_prefix",
    "check_strategy",
    "check_trim_policy",
    "growing",
    "interleaved",
    "play",
    "rewound",
    "scenarios",
    "tool_loop",
]
