import shlex
from decimal import Decimal

import pytest

from symloop import Outcome
from symloop.cli.common import ExitCode
from symloop.simulator import Call, Fault, Reply

HOSTILE = "[bold]\x1b]0;title\x07\x1b[2J\x9b31m\u202eevil\u2066\r"
STEERING = "\x1b\x07\x9b\u202e\u2066\r"


def suggested(printed, lead):
    (line,) = [line for line in printed.err.splitlines() if line.startswith(lead)]
    return shlex.split(line.partition(": symloop ")[2])


def texts_sent(request):
    return [block["text"] for block in request.body["messages"][-1]["content"]]


def test_only_the_answer_goes_to_stdout(cli, sim):
    sim.script = [Reply("Let me look.", [Call("lookup", {"order": "7"})]), "It has shipped."]
    printed = cli("run", "shop:Shop", "Where is order 7?", "--budget", "$0.50")
    assert (printed.code, printed.out) == (0, "It has shipped.\n")
    for part in ("Let me look.", "-> lookup(order='7')", "<- lookup: Order 7 has shipped.", "looking"):
        assert part in printed.err
    assert f"({sim.requests[1].read_tokens:,} read" in printed.err
    assert f"${sim.bill:.4f} of $0.50" in printed.err


def test_json_has_the_exact_text_and_the_exact_bill(cli, sim):
    sim.script = [Call("lookup", {"order": "7"}), HOSTILE]
    printed = cli("run", "shop:Shop", "Hi", "--json")
    assert printed.out.isascii()
    assert (printed.json["output"], printed.json["outcome"], printed.json["steps"]) == (HOSTILE, "done", 2)
    assert Decimal(printed.json["cost_usd"]) == sim.bill


def test_typed_output_is_printed_as_json(cli, sim):
    sim.script = [Call("final_answer", {"shipped": True})]
    assert cli("run", "shop:typed", "Hi").json == {"shipped": True}


def test_discarded_text_never_reaches_a_pipe(cli, sim):
    sim.script = [Fault.cut("Wrong answer."), "Right answer."]
    printed = cli("run", "shop:Shop", "Hi")
    assert printed.out == "Right answer.\n"
    assert "Wrong" not in printed.err
    assert "uncertain" in printed.err


def test_no_outside_text_can_steer_the_terminal(cli, sim):
    calls = [Call("lookup", {"order": HOSTILE, HOSTILE: 1}), Call("lookup", {"order": HOSTILE})]
    sim.script = [Reply(HOSTILE, calls), HOSTILE, Call("refund", {"reason": f"{HOSTILE}\n{HOSTILE}"})]
    session = ("--session", "[red]s")
    shown = [cli("run", "shop:Shop", HOSTILE, *session), cli("run", "shop:Shop", "Refund it", *session)]
    shown += [cli("sessions", "show", "[red]s"), cli("budget", "set", HOSTILE, "--usd", 1), cli("ledger", "show")]
    for printed in shown:
        assert "[bold]" in printed.out + printed.err
        assert not set(STEERING) & set(printed.out + printed.err)
    assert "[red]s" in cli("sessions").out


def test_an_answer_keeps_its_tabs_lines_and_joiners(cli, sim):
    sim.script = answer = "a\tb\n\n\U0001f469\u200d\U0001f4bb \u0645\u06cc\u200c\u0631\u0648\u0645 " + "long " * 99
    assert cli("run", "shop:Shop", "Hi").out == f"{answer}\n"


@pytest.mark.parametrize(
    ("args", "script", "code", "out"),
    [
        (["shop:Shop", "--budget", "0.00001"], [], 3, ""),
        (["shop:Shop"], [Call("refund", {"reason": "late"})], 4, ""),
        (["shop:brief"], [Call("lookup", {"order": "7"})], 5, ""),
        (["shop:Shop"], [Reply("Half an ans", stop="max_tokens")], 6, "Half an ans\n"),
        (["shop:Shop"], [Reply("Here is how", stop="refusal")], 7, ""),
        (["shop:Shop"], [Fault.status(401)], 1, ""),
    ],
)
def test_each_ending_has_its_own_exit_code(cli, sim, args, script, code, out):
    sim.script = script
    printed = cli("run", *args, "Hi")
    assert (printed.code, printed.out) == (code, out)


def test_every_outcome_has_an_exit_code():
    assert len({ExitCode[outcome.name] for outcome in Outcome}) == len(Outcome)


def test_a_failure_in_json_names_the_session_which_then_resumes(cli, sim):
    sim.script = [Call("lookup", {"order": "7"}), Fault.status(401), "Shipped."]
    failed = cli("run", "shop:Shop", "Hi", "--json")
    assert (failed.json["outcome"], Decimal(failed.json["cost_usd"])) == ("error", sim.bill)
    assert failed.json["session"] in suggested(failed, "To resume")
    assert cli(*suggested(failed, "To resume")).out == "Shipped.\n"


@pytest.mark.parametrize(("lead", "is_run"), [("To say yes", True), ("To say no", False)])
def test_without_a_terminal_an_approval_stops_with_a_command_for_each_answer(cli, sim, project, lead, is_run):
    reason = "late " * 200 + "really"
    sim.script = [Call("refund", {"reason": reason}), "Settled."]
    stopped = cli("run", "shop:Shop", "Refund", "--user", "o'brien x", "--store", "sqlite:///a b.db", stdin=b"y\n")
    assert reason in stopped.err
    assert not (project / "refunds").exists()
    assert cli(*suggested(stopped, lead)).out == "Settled.\n"
    assert (project / "refunds").exists() == is_run
    assert cli(*suggested(stopped, lead)).code == 1


def test_resuming_counts_what_was_spent_against_the_same_budget(cli, sim):
    sim.script = [Call("lookup", {"order": "7"}), "Shipped."]
    cli("run", "shop:brief", "Hi", "--session", "s", "--budget", "1")
    resumed = cli("run", "shop:brief", "--session", "s", "--budget", "2")
    assert f"${sim.bill:.4f} of $2.00" in resumed.err


def test_a_spent_budget_resumes_with_a_higher_one_only(cli, sim):
    resume = suggested(cli("run", "shop:Shop", "Hi", "--budget", "0.00001"), "To resume")
    assert (cli(*resume).code, sim.bill) == (3, 0)
    assert cli(*resume, "--budget", "1").code == 0


@pytest.mark.parametrize(
    ("args", "sent"), [([], ["a\nb\n"]), (["-"], ["a\nb\n"]), (["Sum it up"], ["a\nb\n", "Sum it up"])]
)
def test_piped_input_comes_before_the_prompt(cli, sim, args, sent):
    cli("run", "shop:Shop", *args, stdin=b"\xef\xbb\xbfa\r\nb\r\n")
    assert texts_sent(sim.requests[0]) == sent


def test_piped_input_that_is_not_text_is_refused(cli, sim):
    printed = cli("run", "shop:Shop", stdin="Hi".encode("utf-16"))
    assert (printed.code, sim.requests) == (2, [])
    assert "UTF-8" in printed.err


def test_model_and_cache_replace_the_agents(cli, sim):
    cli("run", "shop:Shop", "Hi", "--model", "anthropic:claude-sonnet-4-6", "--cache", "prefix:1h")
    (request,) = sim.requests
    assert (request.model, [ttl for _, ttl in request.markers]) == ("claude-sonnet-4-6", ["1h"])


def test_the_store_is_the_option_then_the_agents_then_the_variable_then_the_data_folder(cli, sim, project, monkeypatch):
    def new_files(*args):
        before = set(project.rglob("*.db"))
        assert cli("run", *args, "Hi").code == 0
        return [path.name for path in set(project.rglob("*.db")) - before]

    assert new_files("shop:Shop") == ["symloop.db"]
    monkeypatch.setenv("SYMLOOP_STORE", "sqlite:///variable.db")
    assert new_files("shop:own_store", "--store", "sqlite:///option.db") == ["option.db"]
    assert new_files("shop:own_store") == ["own.db"]
    assert new_files("shop:Shop") == ["variable.db"]


def test_an_agent_in_a_file_can_import_its_neighbours(cli, sim, project):
    (project / "bots").mkdir()
    (project / "bots" / "bot_names.py").write_text("from shop import Shop")
    (project / "bots" / "bot.py").write_text("from bot_names import Shop\nprint('loading')\nbot = Shop()")
    assert cli("run", "bots/bot.py:bot", "Hi").out == "This is a simulated reply.\n"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["shop", "Hi"], "module:Name"),
        (["shoop:Shop", "Hi"], "no module 'shoop'"),
        ([".shop:Shop", "Hi"], "no module '.shop'"),
        (["no/shop.py:Shop", "Hi"], "no file"),
        (["shop:Status", "Hi"], "agents: Shop, Picky, typed"),
        (["shop:Picky", "Hi"], "region"),
        (["shop:Shop"], "Give a prompt"),
        (["shop:Shop", " "], "empty"),
        (["shop:Shop", "Hi", "--budget", "1,000"], "1,000"),
        (["shop:Shop", "Hi", "--cache", "lader"], "ladder"),
        (["shop:Shop", "Hi", "--model", "claude"], "anthropic:ID"),
        (["shop:Shop", "Hi", "--model", ""], "anthropic:ID"),
        (["shop:Shop", "Hi", "--store", "x.db"], "sqlite:///PATH"),
        (["shop:Shop", "Hi", "--approve", "1"], "no prompt"),
        (["shop:daily", "Hi"], "user"),
    ],
)
def test_misuse_is_one_clear_line(cli, args, words):
    printed = cli("run", *args)
    (line,) = printed.err.splitlines()
    assert (printed.code, printed.out) == (2, "")
    assert line.startswith("Error: ")
    assert words in line


def test_a_broken_import_in_the_users_module_keeps_its_traceback(cli, project):
    (project / "broken.py").write_text("import not_installed")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        cli("run", "broken:Shop", "Hi")


def test_piped_chat_takes_a_turn_for_each_line_under_one_budget(cli, sim):
    sim.script = lambda request: request.prompt.upper()
    first = cli("chat", "shop:Shop", "--budget", "1", stdin=b"one\r\n\r\ntwo")
    assert (first.code, first.out) == (0, "ONE\nTWO\n")
    later = cli(*suggested(first, "To go on"), stdin=b"three\n")
    assert f"${sim.bill:.4f} of $1.00" in later.err
    assert sim.requests[-1].step == 2


def test_piped_chat_never_takes_its_next_line_for_a_yes(cli, sim, project):
    sim.script = [Call("refund", {"reason": "late"}), "Refunded."]
    stopped = cli("chat", "shop:Shop", stdin=b"Refund it\ny\n")
    assert (stopped.code, (project / "refunds").exists()) == (4, False)
    assert cli(*suggested(stopped, "To say yes")).out == "Refunded.\n"


def test_chat_needs_only_a_model(cli, sim):
    assert cli("chat", "--model", "anthropic:claude-sonnet-5-6", "--json", stdin=b"Hi").json["outcome"] == "done"
    assert cli("chat").code == 2
