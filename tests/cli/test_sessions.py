import json
from decimal import Decimal

import pytest

from symloop.simulator import Call, Reply

MODEL = "claude-sonnet-5-6"


@pytest.fixture
def talked(cli, sim):
    """Session s, with two turns and a tool call."""
    sim.script = [Reply("", [Call("lookup", {"order": "secret"})], thinking="Secret plan."), "Secret one.", "Two."]
    for prompt in ("Secret question", "And?"):
        cli("run", "shop:Shop", prompt, "--session", "s", "--cache", "ladder")
    return sim


@pytest.fixture
def takes_no_changes(monkeypatch):
    """Changed instructions start a new epoch, as they do on the models that cannot have them appended."""
    monkeypatch.setattr("symloop.providers.wire.Wire.can_append", lambda wire, change: False)


def sizes_of(trace):
    blocks, sizes = [], []
    for step in trace["steps"]:
        blocks = blocks[: step["keep"]] + [size for _, size in step["append"]]
        sizes.append(trace["tools_tokens"] + trace["system_tokens"] + sum(blocks))
    return sizes


def test_a_new_user_has_no_sessions(cli):
    assert (cli("sessions").code, cli("sessions", "--json").json) == (0, [])


def test_sessions_are_listed_shown_forked_and_deleted(cli, talked):
    assert cli("sessions", "fork", "s", "--at", "4", "--id", "f").out == "f\n"
    assert [each["id"] for each in cli("sessions", "--json").json] == ["f", "s"]
    whole, forked = (cli("sessions", "show", name, "--json").json for name in "sf")
    assert (len(whole["messages"]), Decimal(whole["cost_usd"])) == (6, talked.bill)
    assert forked["messages"] == whole["messages"][:4]
    assert "4. assistant\n   Secret one." in cli("sessions", "show", "f").out
    assert [cli("sessions", "delete", "s").code for _ in range(2)] == [0, 1]
    assert [each["id"] for each in cli("sessions", "list", "--json").json] == ["f"]


def test_options_before_the_subcommand_count(cli, talked):
    other = ("--store", "sqlite:///other.db", "--user", "ann")
    cli("run", "shop:Shop", "Hi", "--session", "s", *other)
    assert cli("sessions", *other, "--json", "delete", "s").json == {"deleted": "s", "user": "ann"}
    assert cli("sessions", "show", "s").code == 0


def test_explain_prices_each_step_and_names_each_miss(cli, talked, takes_no_changes):
    cli("run", "shop:changed", "Encore", "--session", "s")
    steps = cli("explain", "s", "--json").json["steps"]
    assert [(step["usage"]["cache_read_tokens"], Decimal(step["cost_usd"])) for step in steps] == [
        (request.read_tokens, request.cost) for request in talked.requests
    ]
    assert [step["miss"] and step["miss"]["cause"] for step in steps] == [None, None, None, "instructions_changed"]
    shown = cli("explain", "s").out
    assert "Step 4 missed, instructions_changed" in shown
    assert f"1 miss: ${Decimal(steps[3]['miss']['cost_usd']):.4f}" in shown


def test_a_trace_has_the_real_sizes_and_no_text(cli, talked):
    printed = cli("sessions", "export", "s")
    assert "secret" not in printed.out.lower()
    assert sizes_of(printed.json) == [request.input_tokens for request in talked.requests]
    steps = printed.json["steps"]
    assert [(step["keep"], step["after"], step["tools"]) for step in steps] == [
        (0, "user", []),
        (1, "tool", ["lookup"]),
        (4, "user", []),
    ]
    assert [kind for kind, _ in steps[1]["append"]] == ["thinking", "tool_use", "tool_result"]
    assert [step["observed"][3] for step in steps] == [request.read_tokens for request in talked.requests]


def test_a_trace_follows_changed_instructions_models_and_compaction(cli, talked, takes_no_changes):
    cli("run", "shop:changed", "Encore", "--session", "s")
    talked.script = [Call("lookup", {"order": "7" * 3000}), Call("lookup", {"order": "8" * 3000})]
    cli("run", "shop:forgetful", "More", "--session", "s", "--model", "anthropic:claude-sonnet-4-6")
    assert "summary" in [step["purpose"] for step in cli("explain", "s", "--json").json["steps"]]
    trace = cli("sessions", "export", "s").json
    assert sizes_of(trace) == [request.input_tokens for request in talked.requests]
    assert (trace["steps"][3]["prefix_changed"], trace["steps"][4]["model_changed"]) == (True, True)
    assert "thinking" not in json.dumps(trace["steps"][3])
    assert cli("replay", "--session", "s", "--model", MODEL).code == 0


def test_replaying_a_session_gives_the_input_bill_that_it_had(cli, talked, project):
    (project / "trace.jsonl").write_text(cli("sessions", "export", "--all").out)
    for source in (["trace.jsonl"], ["--session", "s"], ["--all"]):
        report = cli("replay", *source, "--model", MODEL, "--strategy", "ladder", "--strategy", "off", "--json").json
        assert list(report["strategies"]) == ["ladder", "off"]
        assert report["strategies"]["ladder"]["input_usd"] == pytest.approx(float(talked.input_bill), rel=0.01)


def test_replay_prints_a_table_and_writes_a_report(cli, talked, project):
    printed = cli("replay", "--all", "--model", MODEL, "--closed", "--html", "report.html")
    for part in ("Simulated input bill of 3 requests in 1 conversation", "closed", "ideal", "automatic:1h"):
        assert part in printed.out
    assert "adaptive" in (project / "report.html").read_text()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["bad.jsonl"], "line 2"),
        (["missing.jsonl"], "cannot be read"),
        ([], "exactly one"),
        (["bad.jsonl", "--html", "./bad.jsonl"], "overwrite"),
        (["bad.jsonl", "--strategy", "lader"], "ladder"),
    ],
)
def test_replay_names_what_is_wrong(cli, project, args, words):
    (project / "bad.jsonl").write_text("\n{oops")
    printed = cli("replay", *args, "--model", MODEL)
    (line,) = printed.err.splitlines()
    assert (printed.code != 0, printed.out, words in line) == (True, "", True)


def test_strategies_lists_the_users_own_beside_the_built_ins(cli, project, monkeypatch):
    monkeypatch.setattr("symloop.cache.strategy._found", {})
    (project / "mine.py").write_text(
        "import symloop\n@symloop.register_strategy('mine')\nclass Mine:\n 'All mine.'\n def place(self, *_): return ()"
    )
    assert {"name": "mine", "description": "All mine.", "default": False} in cli(
        "strategies", "--import", "mine", "--json"
    ).json
    assert "adaptive (default)" in cli("strategies").out


def test_old_sessions_and_one_users_sessions_are_deleted_together(cli, sim):
    for session, user in (("a", "ann"), ("b", "ann"), ("c", "bob")):
        cli("run", "shop:Shop", "Hi", "--session", session, "--user", user)
    assert [each["id"] for each in cli("sessions", "list", "--search", "C", "--json").json] == ["c"]
    assert "These are 1 of 3" in cli("sessions", "--limit", 1).err
    assert cli("sessions", "delete", "--older-than", "30 days", "--json").json["deleted"] == 0
    assert cli("sessions", "delete", "--all", "--user", "ann").out.startswith("Deleted 2 sessions")
    assert cli("sessions", "delete", "--older-than", "0d").out.startswith("Deleted 1 session.")
