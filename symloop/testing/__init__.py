"""Tests for your own strategies and agents."""

from importlib.util import find_spec

if find_spec("hypothesis") is None:
    raise ImportError('symloop.testing needs Hypothesis. Install the extra: pip install "symloop[testing]"')

from symloop.testing.checks import check_strategy
from symloop.testing.generators import MODELS, growing, interleaved, rewound, scenarios
from symloop.testing.scenario import Played, Request, Scenario, play
from symloop.testing.stable_prefix import assert_stable_prefix

__all__ = [
    "MODELS",
    "Played",
    "Request",
    "Scenario",
    "assert_stable_prefix",
    "check_strategy",
    "growing",
    "interleaved",
    "play",
    "rewound",
    "scenarios",
]
