"""Budgets, and the decisions that keep them. Nothing here does I/O or reads a clock."""

from symloop.budget.accounts import Balance, Exhausted, Limit
from symloop.budget.holds import Ask, Ending, Hold
from symloop.budget.pots import Budget, Pot, Scope

__all__ = ["Ask", "Balance", "Budget", "Ending", "Exhausted", "Hold", "Limit", "Pot", "Scope"]
