"""Budgets, and the decisions that keep them. Nothing here does I/O or reads a clock.

A `Budget` is a limit as the user declares it. For one call it stands for a `Pot`, whose state is a `Balance`. Before
the call a `HoldRequest` asks for its worst case, which is granted as a `Hold` and ended by a `Settlement`.
"""

from symloop.budget.balance import Balance, Limit
from symloop.budget.bound import USUAL_BYTES_PER_TOKEN
from symloop.budget.pots import Budget, Pot, job_budget
from symloop.budget.refusal import Exhausted
from symloop.budget.reservation import Hold, HoldRequest, Settlement
from symloop.budget.scope import Scope, check_tags

__all__ = [
    "USUAL_BYTES_PER_TOKEN",
    "Balance",
    "Budget",
    "Exhausted",
    "Hold",
    "HoldRequest",
    "Limit",
    "Pot",
    "Scope",
    "Settlement",
    "check_tags",
    "job_budget",
]
