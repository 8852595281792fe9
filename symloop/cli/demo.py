"""`symloop demo`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from symloop.budget import Budget
from symloop.cache import resolve_policy
from symloop.cli.common import ExitCode, JsonOption, blocking
from symloop.cli.ledger import report_json
from symloop.cli.terminal import count, dollars, note, plural, print_json, print_table, progress, say

if TYPE_CHECKING:
    from symloop.demo import Trial
    from symloop.demo_scenes import Scene

_COLUMNS = ("strategy", ">cache reads", ">writes", ">uncached", ">cost")
_BAR_CELLS = 16


@blocking
async def demo(
    model: Annotated[
        str | None, typer.Option(metavar="anthropic:ID", help="Run it once on a real model, with your key.")
    ] = None,
    budget: Annotated[str, typer.Option(metavar="USD", help="The most that a run with --model may cost.")] = "0.50",
    as_json: JsonOption = False,
) -> None:
    """See what symloop saves, and that its cap holds. It needs no key."""
    trials = await (_simulate(as_json) if model is None else _run_live(model, Budget(usd=budget), as_json))
    scenes = await _play_scenes(as_json) if model is None else {}
    if as_json:
        from symloop.demo import MODEL_ID

        described = {name: _trial_json(trial) for name, trial in trials.items()}
        about = {"simulated": model is None, "model": model or f"anthropic:{MODEL_ID}"}
        print_json(about | {"strategies": described, "scenes": {name: scene.bills for name, scene in scenes.items()}})
    elif problems := [trial.ledger.problem for trial in trials.values() if not trial.ledger.ok]:
        say(f"The ledger is not verified: {problems[0]}", "red")
    else:
        say(f"Ledger verified: {sum(trial.ledger.entries for trial in trials.values()):,} signed entries.", "green")
    if not all(trial.ledger.ok for trial in trials.values()):
        raise typer.Exit(ExitCode.LEDGER_AT_FAULT)


async def _simulate(as_json: bool) -> dict[str, Trial]:
    from symloop.demo import ITERATIONS, MODEL_ID, STRATEGIES, simulated

    if not as_json:
        say("Simulated: the loop, the tools and the SDK are real; the provider is not.")
        say(f"Prices are those of {MODEL_ID}. Nothing leaves this machine.")
        say()
        say(f"An agent reads symloop's own source for {ITERATIONS} steps, with no waits.", "bold")
    trials: dict[str, Trial] = {}
    with progress("Running") as advance:
        for name in STRATEGIES:
            trials[name] = await simulated(name)
            advance(len(trials) / len(STRATEGIES))
    if not as_json:
        _compare(trials)
    return trials


def _compare(trials: dict[str, Trial]) -> None:
    default = resolve_policy().name
    shares = {name: float(trial.bill or 0) / float(trials["off"].bill or 1) for name, trial in trials.items()}
    rows = ([name + " *" * (name == default), *_figures(trial), _bar(shares[name])] for name, trial in trials.items())
    print_table((*_COLUMNS, ""), rows)
    say(f"* The default. It costs {1 - shares[default]:.0%} less than no caching. With no waits, good strategies tie.")
    if differing := [name for name, trial in trials.items() if trial.result.cost != trial.bill]:
        say(f"The cost under {differing[0]} is not what the simulator billed.", "red")
    else:
        say("Every cost equals the simulator's own bill.")


async def _play_scenes(as_json: bool) -> dict[str, Scene]:
    from symloop.demo_scenes import SCENES

    scenes = {}
    for name, play in SCENES.items():
        scene = scenes[name] = await play()
        if not as_json:
            dearest = max(scene.bills.values())
            say()
            say(scene.title, "bold")
            rows = ([way, dollars(bill), _bar(float(bill / dearest))] for way, bill in scene.bills.items())
            print_table(("with", ">bill", ""), rows)
            say(scene.lesson)
    if not as_json:
        say()
    return scenes


def _bar(share: float) -> str:
    cell = "\N{FULL BLOCK}" if sys.stdout.encoding.lower() == "utf-8" else "#"
    return cell * round(_BAR_CELLS * share)


async def _run_live(model: str, budget: Budget, as_json: bool) -> dict[str, Trial]:
    from symloop.cli.view import SpendCounter, View
    from symloop.demo import Reader, audited

    note(f"An agent reads symloop's own source on {model}, for at most ${budget.usd:f}.", "bold")
    spend = SpendCounter()
    view = View(spend, streams=False)
    trial = await audited(Reader(model=model, subscribers=[spend, view.show]), budget)
    result = trial.result
    if not as_json:
        view.answer(result.output)
        say()
        print_table(_COLUMNS, [[result.policy.name, *_figures(trial)]])
        say()
        say(f"Outcome: {result.outcome}, after {plural(result.steps, 'step')}. Spent {spend}.")
    return {result.policy.name: trial}


def _figures(trial: Trial) -> list[str]:
    usage = trial.result.usage
    tokens = usage.cache_read_tokens, usage.cache_write_tokens, usage.uncached_tokens
    return [*map(count, tokens), dollars(trial.result.cost)]


def _trial_json(trial: Trial) -> dict[str, Any]:
    result = trial.result
    return {
        "outcome": result.outcome,
        "steps": result.steps,
        "usage": result.usage.counts(),
        "cost_usd": result.cost,
        "uncertain_usd": result.uncertain_cost,
        "bill_usd": trial.bill,
        "input_usd": trial.input_bill,
        "ledger": report_json(trial.ledger),
    }
