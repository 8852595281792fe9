import asyncio
import csv
import json
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from symloop.simulator import Fault, Reply
from symloop.store import open_store
from tests.store.helpers import spend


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
        ["ledger", "reconcile", "--all"],
        ["ledger", "reconcile", "--model", "m"],
        ["budget", "unset", "team", "--user", "ann"],
        ["spend", "--by", "no such name"],
        ["spend", "--since", "01/02/2027"],
        ["spend", "--since", "2027-02-01", "--until", "2027-01-01"],
        ["sessions", "delete"],
        ["sessions", "delete", "--all"],
        ["sessions", "delete", "--older-than", "30"],
        ["sessions", "delete", "--older-than", "3m"],
        ["sessions", "delete", "--older-than", "3d", "--user", ""],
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
        "spend",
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


def test_the_spend_report_adds_up_to_the_ledger_before_and_after_an_invoice_is_reconciled(cli, spent):
    def totals(*command, columns):
        rows = list(csv.DictReader(cli(*command, "--csv").out.splitlines()))
        return [sum(Decimal(row[column]) for row in rows) for column in columns]

    invoice = ("ledger", "reconcile", "--all", "--usd", spent.bill, "--model", "claude-sonnet-5-6")
    assert cli(*invoice, "--dry-run").out.startswith("Would settle 1 uncertain charge")
    in_ledger = totals("ledger", "export", columns=("spent_usd", "uncertain_usd"))
    assert totals("spend", "--by", "day", columns=("cost_usd", "uncertain_usd")) == in_ledger
    assert in_ledger[1] > 0
    assert cli(*invoice, "--json").json["charges"] == 1
    (line,) = cli("spend", "--json").json
    assert (line["model"], line["calls"]) == ("anthropic:claude-sonnet-5-6", 2)
    assert (Decimal(line["cost_usd"]), line["uncertain_usd"]) == (spent.bill, "0.00")
    assert totals("ledger", "export", columns=("spent_usd", "uncertain_usd")) == [spent.bill, 0]
    assert cli("spend", "--until", "2020-01-01", "--json").json == []


def test_a_tag_stays_text_in_a_spreadsheet_and_in_a_terminal(cli):
    store = open_store("sqlite:///tags.db")
    asyncio.run(spend(store, tags={"tenant": "=1+1\x1b[2J"}))
    report = ("spend", "--store", "sqlite:///tags.db", "--by")
    assert cli(*report, "tenant", "--csv").out.splitlines()[1].startswith("'=1+1\\x1b[2J,0.00001,")
    assert "\x1b[2J" not in cli(*report, "tenant").out
    assert "You can also report by: model, agent, user, session, day, tenant." in cli(*report, "tennant").err


def test_a_users_own_limit_can_be_removed(cli):
    cli("budget", "set", "daily", "--usd", "5", "--per", "user")
    cli("budget", "set", "daily", "--usd", "9", "--user", "ann")
    assert cli("budget", "unset", "daily", "--user", "ann").out == "Budget 'daily': $5.00 for each user\n"
    assert "removed 'daily' ann" in cli("ledger", "show").out
    assert [cli("ledger", *command).code for command in (["verify"], ["export", "--csv"])] == [0, 0]
