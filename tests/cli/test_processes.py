"""What only a real process shows: signals, pipes and terminals."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

from symloop.simulator import Call, Fault

# Its clock runs so fast that an entry is about to expire while the person is still at the prompt.
HURRIED = """
import time
from shop import Shop
from symloop.clock import Clock
from symloop_strategies.ladder import Ladder


class Fast(Clock):
    # Skips most of the wait for a refresh.

    skipped_s = 0

    def now(self):
        return time.time() + self.skipped_s

    def call_later(self, seconds, action):
        async def skip_ahead():
            self.skipped_s += seconds
            await action()

        return super().call_later(0.2, skip_ahead)


class Warm(Ladder):
    def refresh(self, wait):
        return True


agent = Shop(clock=Fast(), cache=Warm())
"""


def test_ctrl_c_in_a_blocking_tool_leaves_a_session_that_resumes(spawn, cli, sim):
    sim.script = [Call("wait"), "Back again."]
    process = spawn("run", "shop:Shop", "Wait")
    assert any("-> wait()" in line for line in iter(process.stderr.readline, ""))
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    said = process.stderr.read()
    assert "Traceback" not in said
    assert cli(*shlex.split(said.partition("To resume: symloop ")[2])).out == "Back again.\n"
    assert "unknown" in sim.requests[1].results[0]


def test_a_closed_pipe_ends_the_command_quietly(spawn, cli, sim):
    process = spawn("run", "shop:Shop", "Hi", "--session", "s")
    process.stdout.close()
    assert process.wait(60) == 141
    assert "Error" not in process.stderr.read()
    assert "simulated reply" in cli("sessions", "show", "s").out


def test_chat_in_a_terminal_streams_asks_and_survives_ctrl_c(terminal, sim, project, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    refunds = [Call("refund", {"reason": reason}) for reason in ("first\u200b", "second")]
    sim.script = [Fault.cut("Wrong."), *refunds, "One refund.", Fault.silence("Thinking"), "Resumed."]
    chat = terminal("chat", "shop:Shop")
    chat.expect("> ")
    chat.type("Refund it\ny\n")  # The yes comes before its question, and must not count.
    chat.expect("The text above was discarded.")
    chat.expect('reason: "first\\u200b"')
    chat.expect("Run it?")
    chat.type("too soon\n")
    chat.expect("Run it?")
    chat.type("y\n")
    chat.expect("One refund.")
    chat.expect("> ")
    chat.type("Again\n")
    chat.expect("Thinking")
    chat.process.send_signal(signal.SIGINT)
    chat.expect("uncertain")
    chat.expect("> ")
    chat.type("/resume\n")
    chat.expect("Resumed.")
    chat.expect("> ")
    chat.type("\x04")
    chat.expect("To go on: symloop chat shop:Shop --session auto-")
    assert chat.process.wait(60) == 0
    assert (project / "refunds").read_text() == "second"
    assert "too soon" in sim.requests[2].results[0]
    assert chat.screen.count("One refund.") == 1
    assert "\x1b[0m" not in chat.screen


def test_chat_keeps_the_cache_alive_while_the_person_types(terminal, sim, project):
    (project / "hurried.py").write_text(HURRIED)
    chat = terminal("chat", "hurried:agent")
    chat.expect("> ")
    chat.type("Hi\n")
    chat.expect("Done")
    chat.expect("> ")
    chat.type("half a thou")
    for _ in range(600):
        if len(sim.requests) > 2:  # The second refresh shows that the first has been settled.
            break
        time.sleep(0.05)
    assert sim.requests[1].body["max_tokens"] == 0
    chat.process.send_signal(signal.SIGINT)
    chat.expect("keep-alive")
    assert chat.process.wait(60) == 130
    assert "\x1b[0m" in chat.screen


def test_the_live_demo_runs_against_simulate_and_costs_what_it_bills(spawn, cli, monkeypatch):
    server = spawn("simulate", "--script", "symloop.demo:play")
    for _ in range(6):
        monkeypatch.setenv(*server.stdout.readline().strip().removeprefix("export ").split("="))
    assert os.environ["ANTHROPIC_BASE_URL"].startswith("http://127.0.0.1:")
    report = cli("demo", "--model", "anthropic:claude-sonnet-5-6", "--budget", "0.06", "--json").json
    (trial,) = report["strategies"].values()
    assert (report["simulated"], trial["outcome"], trial["ledger"]["ok"]) == (False, "budget_exhausted", True)
    assert 0 < float(trial["cost_usd"]) <= 0.06
    server.send_signal(signal.SIGINT)
    assert server.wait(60) == 0
    assert f"${float(trial['cost_usd']):.4f}" in server.stderr.read()


def test_help_imports_nothing_heavy():
    probe = (
        "import json, sys, symloop.cli\ntry: symloop.cli.main(['--help'])\nfinally: print(json.dumps([*sys.modules]))"
    )
    printed = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout
    heavy = {"anthropic", "openai", "pydantic", "rich", "aiohttp", "cryptography", "fastapi", "temporalio", "uvicorn"}
    assert not heavy & set(json.loads(printed.splitlines()[-1]))
