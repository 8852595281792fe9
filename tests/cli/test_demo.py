from decimal import Decimal

import pytest

from symloop import ToolError, demo, demo_scenes
from symloop.cache import find_strategy, strategy_names


def test_the_ladder_costs_a_third_of_sticky_and_every_cost_is_the_simulators_bill(cli, project):
    report = cli("demo", "--json").json
    trials = report["strategies"]
    built_in = {name for name in strategy_names() if find_strategy(name).__module__.startswith("symloop_strategies")}
    assert (report["simulated"], trials.keys()) == (True, built_in)
    assert 3 * Decimal(trials["ladder"]["input_usd"]) <= Decimal(trials["sticky"]["input_usd"])
    for trial in trials.values():
        assert (trial["outcome"], trial["steps"], trial["cost_usd"]) == ("done", 64, trial["bill_usd"])
        assert (trial["ledger"]["ok"], trial["ledger"]["whole"], trial["ledger"]["entries"]) == (True, True, 128)
    scenes = {name: [Decimal(bill) for bill in bills.values()] for name, bills in report["scenes"].items()}
    assert all(ours < Decimal("0.9") * min(others) for *others, ours in scenes.values())
    assert scenes["shared_cap"][1] <= 1 < scenes["shared_cap"][0]
    assert [path.name for path in project.iterdir()] == ["shop.py"]


def test_the_table_says_that_it_is_simulated(cli, monkeypatch):
    monkeypatch.setattr(demo, "ITERATIONS", 4)
    monkeypatch.setattr(demo_scenes, "LONG_RUN_STEPS", 4)
    printed = cli("demo")
    assert printed.code == 0
    for part in ("Simulated", "cache reads", "adaptive *", "equals the simulator's own bill", "verified: 48 signed"):
        assert part in printed.out


def test_a_live_run_shows_its_answer_and_its_budget(cli, sim):
    printed = cli("demo", "--model", "anthropic:claude-sonnet-5-6")
    assert "This is a simulated reply." in printed.out
    assert f"${sim.bill:.4f} of $0.50" in printed.err


async def test_the_tools_read_the_package_and_nothing_else():
    reader = demo.Reader()
    assert "class Reader" in await reader.search("class Reader")
    assert (await reader.read_file("demo.py")).startswith(f'"""{demo.__doc__}')
    with pytest.raises(ToolError):
        await reader.read_file("../pyproject.toml")
