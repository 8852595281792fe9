"""The manual's `symloop` commands are run, each page's in order. Those that serve until stopped are only parsed."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import typer

from symloop.cli.app import app
from symloop.server.service import USER_BUDGET_NAME
from symloop.simulator import Fault

DOCS = Path(__file__).parents[2] / "docs"
SERVERS = ("simulate", "serve", "worker")
STRATEGY = """
from symloop import register_strategy
from symloop_strategies.ladder import Ladder

register_strategy("tail")(type("Tail", (Ladder,), {}))
"""


def commands(page):
    for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        for command in re.findall(r"(?:^|\| |\$\()symloop ([^>)#\n]+)", block.replace("\\\n", ""), re.MULTILINE):
            yield shlex.split(command)


@pytest.fixture
def placeholders(cli, sim, project, monkeypatch):
    """Set up what the pages suppose, and give the real values of what they abbreviate."""
    (project / "shop.py").write_text((project / "shop.py").read_text() + "\nSupport = Shop\n")
    (project / "review.py").write_text("from shop import Shop as Reviewer\n")
    (project / "strategies.py").write_text(STRATEGY)
    (project / "tickets.csv").write_text("id,text\n1,Where is order 7?\n")
    monkeypatch.setattr("symloop.cache.strategy._found", {})
    monkeypatch.delitem(sys.modules, "strategies", raising=False)
    cli("budget", "set", USER_BUDGET_NAME, "--usd", "5", "--per", "user")  # As a server does when it starts.
    sim.script = [Fault.cut()]
    cli("run", "shop:brief", "Hi")
    cli("chat", "shop:Support", "--session", "ann-1", "--user", "ann", stdin=b"One\nTwo\nThree\n")
    (project / "traces.jsonl").write_text(cli("sessions", "export", "--all").out)
    (project / "trusted-keys").write_text(cli("ledger", "key").out)
    return {
        "auto-1f0c...": cli("run", "shop:Support", "Hi", "--json").json["session"],
        "128:9f3c...": cli("ledger", "verify", "--json").json["head"],
        "HOLD": re.search(r"\b[0-9a-f]{24}\b", cli("ledger", "reconcile").out)[0],
    }


@pytest.mark.parametrize(
    "page", [page for page in sorted(DOCS.glob("*.md")) if any(commands(page))], ids=lambda page: page.name
)
def test_the_pages_commands_work(page, cli, placeholders):
    for name, *arguments in commands(page):
        if name in SERVERS:
            typer.main.get_command(app).commands[name].make_context(name, arguments)
        else:
            printed = cli(name, *(placeholders.get(word, word) for word in arguments))
            assert printed.code == 0, (name, arguments, printed.err)
