"""Checks, with a few paid requests, that a provider's cache follows the rules that symloop has for it."""

from symloop.probe.report import DEFAULT_BUDGET_USD, Finding, ProbeReport, probe

__all__ = ["DEFAULT_BUDGET_USD", "Finding", "ProbeReport", "probe"]
