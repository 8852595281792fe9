"""Runs the experiments that apply to a model, and compares what they show with its rules."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from decimal import Decimal

from symloop.budget import Budget, Exhausted, Scope
from symloop.clock import SYSTEM_CLOCK, Clock
from symloop.errors import ProviderError, UsageError
from symloop.metering import Payer
from symloop.models import Model
from symloop.probe.experiments import USUAL_MINIMUMS, Experiments
from symloop.probe.sender import Sender
from symloop.providers import Provider, provider_for
from symloop.reporting import Reporter
from symloop.store import MemoryStore, Store

DEFAULT_BUDGET_USD = "0.50"

_CAN_ASK_FOR_NO_OUTPUT = ("anthropic", "bedrock", "vertex", "openai")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What the provider showed of one field of `Rules`."""

    rule: str
    assumed: int | bool | None
    observed: int | bool

    @property
    def held(self) -> bool:
        """Whether the provider does what symloop assumes."""
        return self.assumed == self.observed


@dataclass(kw_only=True)
class ProbeReport:
    """The findings for one model, and what they cost."""

    model: str
    findings: list[Finding] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    """The rules that apply to the model, and that the probe did not get to."""
    stopped_because: str | None = None
    ran_out_of_budget: bool = False
    requests: int = 0
    cost: Decimal | None = None
    """USD, with anything that failed requests may have cost."""

    @property
    def correction(self) -> str | None:
        """The line of Python that corrects the rules that did not hold, if there are any."""
        wrong = ", ".join(f"{finding.rule}={finding.observed}" for finding in self.findings if not finding.held)
        return f'register_model("{self.model}", {wrong})' if wrong else None


async def probe(
    model: str | Provider, *, budget: Budget | None = None, store: Store | None = None, clock: Clock = SYSTEM_CLOCK
) -> ProbeReport:
    """Test a model's cache rules with real requests, for at most `budget`, which is $0.50 unless given.

    If the budget ends or the provider fails midway, the report has what was found until then. If the first request
    fails, as for a wrong key, this raises its `ProviderError`.
    """
    provider, store, run_id = provider_for(model), store or MemoryStore(), os.urandom(8).hex()
    scope = Scope(run=run_id, session=run_id, user=None, durable=store.durable)
    budget = budget or Budget(usd=DEFAULT_BUDGET_USD, per="run")
    payer = Payer(store=store, reporter=Reporter(run_id), budgets=[(budget, scope)], clock=clock)
    sender = Sender(provider, payer)
    report = ProbeReport(model=provider.model.name, untested=_rules_to_test(provider.model))
    try:
        await _run_experiments(Experiments(sender), provider.model, report)
    except Exhausted:
        report.stopped_because, report.ran_out_of_budget = "the next request did not fit the budget", True
    except (ProviderError, UsageError) as error:
        if not sender.requests:
            raise
        report.stopped_because = str(error)

    report.requests, report.cost = sender.requests, payer.spent.plus(payer.uncertain).usd
    return report


def _rules_to_test(model: Model) -> list[str]:
    rules = model.rules
    applies = {
        "min_tokens": True,
        "prewarm": rules.slots and model.platform in _CAN_ASK_FOR_NO_OUTPUT,
        "lookback": rules.slots,
        "merges_tool_runs": "tool_use" in rules.markable,
        "long_ttl_reads_short_entry": rules.slots and len(rules.ttls) > 1,
    }
    return [rule for rule, is_applicable in applies.items() if is_applicable]


async def _run_experiments(experiments: Experiments, model: Model, report: ProbeReport) -> None:
    def note(rule: str, observed: int | bool) -> None:
        report.findings.append(Finding(rule=rule, assumed=getattr(model.rules, rule), observed=observed))
        report.untested.remove(rule)

    if (minimum := await experiments.min_tokens()) is None:
        report.stopped_because = f"the provider cached no prompt of up to {max(USUAL_MINIMUMS):,} tokens"
        return
    note("min_tokens", minimum)
    if "prewarm" in report.untested:
        note("prewarm", await experiments.prewarm())
    if "lookback" in report.untested:
        note("lookback", lookback := await experiments.lookback())
        if "merges_tool_runs" in report.untested and lookback < 4:  # So short a lookback is passed either way.
            report.untested.remove("merges_tool_runs")
        if "merges_tool_runs" in report.untested:
            note("merges_tool_runs", await experiments.merges_tool_runs(lookback))
    if "long_ttl_reads_short_entry" in report.untested:
        note("long_ttl_reads_short_entry", await experiments.long_ttl_reads_short_entry())
