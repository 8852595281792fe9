"""Budgets, and the decisions that keep them. Nothing here does I/O or reads a clock."""

from symloop.budget.balance import Balance, Exhausted, Limit
from symloop.budget.pots import Budget, Pot, Scope
from symloop.budget.reservation import Hold, HoldRequest, Settlement

__all__ = ["Balance", "Budget", "Exhausted", "Hold", "HoldRequest", "Limit", "Pot", "Scope", "Settlement"]
