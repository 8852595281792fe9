"""One run of an agent: how it starts and ends, its steps, its tool calls and its sub-agents.

The names below are the interface for the front ends, which import nothing else from here.
"""

from symloop.runtime.blocking import background_loop, run_blocking
from symloop.runtime.budgets import RunBudgets
from symloop.runtime.compiled import CompiledAgent, partial_answer
from symloop.runtime.copies import running_copy
from symloop.runtime.endings import Finish, Handoff
from symloop.runtime.finishing import finish_tool_calls
from symloop.runtime.lifecycle import execute
from symloop.runtime.resume import are_decisions, decide
from symloop.runtime.run import Run
from symloop.runtime.start import Decisions, PromptFunction, RunOptions, Start
from symloop.runtime.subagents import current_caller
from symloop.runtime.threads import carry_into_threads

__all__ = [
    "CompiledAgent",
    "Decisions",
    "Finish",
    "Handoff",
    "PromptFunction",
    "Run",
    "RunBudgets",
    "RunOptions",
    "Start",
    "are_decisions",
    "background_loop",
    "carry_into_threads",
    "current_caller",
    "decide",
    "execute",
    "finish_tool_calls",
    "partial_answer",
    "run_blocking",
    "running_copy",
]
