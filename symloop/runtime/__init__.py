"""One run of an agent: how it starts and ends, its steps, its tool calls and its sub-agents.

The names below are the interface for the front ends, which import nothing else from here.
"""

from symloop.runtime.blocking import run_blocking
from symloop.runtime.compiled import CompiledAgent, partial_answer
from symloop.runtime.lifecycle import execute
from symloop.runtime.resume import are_decisions, decide
from symloop.runtime.run import Run
from symloop.runtime.start import Decisions, RunOptions, Start

__all__ = [
    "CompiledAgent",
    "Decisions",
    "Run",
    "RunOptions",
    "Start",
    "are_decisions",
    "decide",
    "execute",
    "partial_answer",
    "run_blocking",
]
