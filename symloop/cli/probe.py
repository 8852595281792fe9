"""`symloop probe`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from symloop.budget import Budget
from symloop.cli.common import ExitCode, ImportOption, JsonOption, StoreOption, blocking, default_store, import_source
from symloop.cli.terminal import dollars, note, plural, print_json, print_table, say

if TYPE_CHECKING:
    from symloop.probe import ProbeReport

_QUESTIONS = {
    "min_tokens": "Shortest prefix that is cached, in tokens",
    "prewarm": "A request for no output reads the cache",
    "lookback": "Positions that a marker looks back",
    "merges_tool_runs": "Parallel tool calls count as one position",
    "long_ttl_reads_short_entry": "A long TTL reads a short entry",
}


@blocking
async def probe(
    model: Annotated[str, typer.Option("--model", metavar="ID", help="Such as anthropic:claude-sonnet-5-6.")],
    budget: Annotated[str, typer.Option("--budget", metavar="USD", help="The most that it may spend.")] = "0.50",
    store: StoreOption = None,
    imports: ImportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a model's cache rules with a few paid requests."""
    from symloop.probe import probe as run_probe

    for source in imports or ():
        import_source(source)
    limit, ledger = Budget(usd=budget.removeprefix("$"), per="run"), default_store(store)
    note(f"Probing {model} with real requests, for at most ${budget.removeprefix('$')}.")
    try:
        report = await run_probe(model, budget=limit, store=ledger)
    finally:
        await ledger.close()
    if as_json:
        findings = [asdict(finding) | {"held": finding.held} for finding in report.findings]
        print_json(asdict(report) | {"findings": findings, "correction": report.correction})
    else:
        _print_report(report)
    if report.stopped_because:
        raise typer.Exit(ExitCode.BUDGET_EXHAUSTED if report.ran_out_of_budget else ExitCode.FAILED)


def _print_report(report: ProbeReport) -> None:
    rows = [
        (_QUESTIONS[one.rule], _in_words(one.assumed), _in_words(one.observed), "held" if one.held else "did not hold")
        for one in report.findings
    ]
    rows += [(_QUESTIONS[rule], "", "", "not tested") for rule in report.untested]
    print_table(("rule", ">assumed", ">observed", "result"), rows)
    say()
    say(f"{plural(report.requests, 'request')} cost {dollars(report.cost)}.")
    if report.stopped_because:
        advice = " Give a higher --budget." if report.ran_out_of_budget else ""
        say(f"The probe stopped early: {report.stopped_because.rstrip('.')}.{advice}")
    if report.correction:
        say("To correct the rules, run this before your agents start:")
        say()
        say("    from symloop import register_model")
        say(f"    {report.correction}")


def _in_words(value: int | bool | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "unknown" if value is None else f"{value:,}"
