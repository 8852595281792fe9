"""Cache decisions: where markers go, when an entry is refreshed, what is cleared, and why a read missed.

Nothing here does I/O or reads a clock. Start with planner.py, which has the theory of operation.
"""

from symloop.cache.driver import CacheDriver, Learning
from symloop.cache.entries import Entry
from symloop.cache.layout import Layout
from symloop.cache.markers import AUTOMATIC, Marker, Markers, Notice
from symloop.cache.misses import Cause, Miss
from symloop.cache.outline import Block, Outline
from symloop.cache.plan import Plan
from symloop.cache.planner import Planner
from symloop.cache.policy import CachePolicy, Policy, Source, learn, resolve_policy
from symloop.cache.strategy import Strategy, describe_strategy, find_strategy, register_strategy, strategy_names
from symloop.cache.trimming import STUB_TOKENS, Clearable, ClearWhenItPays, History, TrimPolicy, as_trim_policy
from symloop.cache.waits import (
    IDLE_LIMIT_S,
    REFRESH_MARGIN_S,
    Observation,
    Opened,
    Pace,
    Pause,
    Wait,
    WaitBegan,
    WaitEnded,
    WaitKind,
)
from symloop.messages import Purpose
from symloop.models import Rates, Rules, ttl_seconds

__all__ = [
    "AUTOMATIC",
    "IDLE_LIMIT_S",
    "REFRESH_MARGIN_S",
    "STUB_TOKENS",
    "Block",
    "CacheDriver",
    "CachePolicy",
    "Cause",
    "ClearWhenItPays",
    "Clearable",
    "Entry",
    "History",
    "Layout",
    "Learning",
    "Marker",
    "Markers",
    "Miss",
    "Notice",
    "Observation",
    "Opened",
    "Outline",
    "Pace",
    "Pause",
    "Plan",
    "Planner",
    "Policy",
    "Purpose",
    "Rates",
    "Rules",
    "Source",
    "Strategy",
    "TrimPolicy",
    "Wait",
    "WaitBegan",
    "WaitEnded",
    "WaitKind",
    "as_trim_policy",
    "describe_strategy",
    "find_strategy",
    "learn",
    "register_strategy",
    "resolve_policy",
    "strategy_names",
    "ttl_seconds",
]
