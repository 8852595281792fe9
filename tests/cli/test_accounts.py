import csv
import json
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from symloop.simulator import Fault, Reply


@pytest.fixture
def spent(cli, sim, monkeypatch):
    """Ann has made one call that was cut off and one that was settled, under a daily budget."""
    monkeypatch.setenv("SYMLOOP_STORE", "sqlite:///ledger.db")
    cli("budget", "set", "daily", "--usd", "$5", "--per", "user", "--period", "day")
    sim.script = [Fault.cut()]
    cli("run", "shop:daily", "Hi", "--user", "ann")
    cli("run", "shop:daily", "Hi", "--user", "ann")
    return sim


def tamper(statement):
    with closing(sqlite3.connect("ledger.db")) as db, db:
        db.execute(statement)


def test_a_limit_is_set_changed_in_part_and_topped_up(cli):
    cli("budget", "set", "team", "--usd", "0.10", "--tokens", "1000", "--period", "month")
    assert cli("budget", "top-up", "team", "--usd", "0.20").out == "Budget 'team': $0.30 and 1,000 tokens a month\n"
    limit = cli("budget", "set", "team", "--tokens", "none", "--json").json
    assert (limit["usd"], limit["tokens"], limit["period"]) == ("0.30", None, "month")
    assert cli("budget", "show", "--json").json["limits"] == [limit]


@pytest.mark.parametrize(
    "args",
    [
        ["budget", "set", "team"],
        ["budget", "set", "team", "--usd", "-1"],
        ["budget", "set", "team", "--tokens", "1.5"],
        ["budget", "set", "team", "--usd", "1", "--store", "memory"],
        ["budget", "top-up", "unknown", "--usd", "1"],
        ["budget", "show", "unknown"],
        ["ledger", "reconcile", "abc"],
        ["ledger", "reconcile", "abc", "--usd", "1"],
        ["ledger", "verify", "--store", "memory"],
    ],
)
def test_misuse_is_one_line(cli, args):
    printed = cli(*args)
    assert (printed.code, printed.out, len(printed.err.splitlines())) == (2, "", 1)


@pytest.mark.parametrize(
    "command",
    [
        "ledger verify",
        "ledger show",
        "ledger export",
        "ledger reconcile",
        "budget show",
        "budget top-up a --usd 1",
        "sessions",
        "sessions delete s",
        "explain s",
        "replay --all --model claude-sonnet-5-6",
    ],
)
def test_a_mistyped_store_is_an_error_and_is_not_created(cli, project, command):
    printed = cli(*command.split(), "--store", "sqlite:///typo.db")
    assert (printed.code, printed.out, list(project.glob("typo*"))) == (1, "", [])
    assert "typo.db" in printed.err


def test_reconciling_an_uncertain_charge_brings_the_pot_to_the_providers_bill(cli, spent):
    (hold,) = cli("ledger", "reconcile", "--json").json
    (pot,) = cli("budget", "show", "daily", "--json").json["pots"]
    assert (pot["limit"]["usd"], pot["uncertain"]["usd"], pot["held"]["usd"]) == ("5.00", hold["usd"], "0.00")
    assert hold["hold"] in cli("ledger", "reconcile").out
    assert cli("ledger", "reconcile", hold["hold"], "--usd", spent.requests[0].cost).code == 0
    assert cli("budget", "show", "--user", "ann").out.split()[-4:] == [
        "$5.0000",
        f"${spent.bill:.4f}",
        *["$0.0000"] * 2,
    ]
    assert cli("ledger", "show", "--limit", 1, "--json").json[0]["kind"] == "corrected"
    assert cli("ledger", "verify").code == 0


def test_exports_hold_every_entry_and_the_sheet_sums_to_the_balance(cli, spent):
    signed = [json.loads(line) for line in cli("ledger", "export").out.splitlines()]
    assert [entry["position"] for entry in signed] == list(
        range(1, cli("ledger", "verify", "--json").json["entries"] + 1)
    )
    rows = list(csv.DictReader(cli("ledger", "export", "--csv").out.splitlines()))
    (pot,) = cli("budget", "show", "--json").json["pots"]
    for total in ("held", "spent", "uncertain"):
        assert sum(Decimal(row[f"{total}_usd"]) for row in rows) == Decimal(pot[total]["usd"])


def test_a_formula_stays_text_in_a_spreadsheet(cli, sim):
    sim.script = [Fault.stream_error("-A1-A2")]
    cli("run", "shop:brief", "Hi")
    reasons = [row["reason"] for row in csv.DictReader(cli("ledger", "export", "--csv").out.splitlines())]
    assert "'-A1-A2" in reasons


def test_verify_names_an_edited_entry(cli, spent):
    tamper("UPDATE symloop_entries SET body = '[]' WHERE position = 2")
    printed = cli("ledger", "verify", "--json")
    assert (printed.code, printed.json["ok"], printed.json["position"]) == (11, False, 2)
    assert "Entry 2 is damaged" in cli("ledger", "show").err


def test_verify_checks_a_head_and_trusts_only_the_keys_given(cli, spent, project):
    head, old = cli("ledger", "verify", "--json").json["head"], cli("ledger", "key").out.strip()
    new = cli("ledger", "rotate-key", "--json").json["public_key"]
    assert cli("ledger", "key", "--json").json == {"public_key": new, "trusted": sorted([old, new])}
    (project / "keys").write_text(f"# Ours\n{old}\n")
    assert cli("ledger", "verify", "--head", head, "--keys", "keys").code == 0
    assert cli("ledger", "verify", "--key", new).code == 11
    assert cli("ledger", "verify", "--head", f"9{head}").code == 11


def test_an_estimate_that_one_odd_bill_enlarged_can_be_reset(cli, sim):
    sim.script = [Reply("Hi", usage={"input_tokens": 150_000, "output_tokens": 1})]
    cli("run", "shop:Shop", "Hi")
    codes = [cli("budget", "reset-estimate", "anthropic:claude-sonnet-5-6").code for _ in range(2)]
    assert codes == [0, 2]
