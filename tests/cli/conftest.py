import io
import json
import os
import pty
import select
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import pytest

from symloop.cli import main
from symloop.simulator import Simulator

SHOP = '''
import pathlib, time
from pydantic import BaseModel
from symloop import Agent, Budget, tool


class Shop(Agent):
    model = "anthropic:claude-sonnet-5-6"
    instructions = "Answer questions about orders, briefly and in plain words. " * 100
    max_output_tokens = 1000
    max_attempts = 2

    @tool
    async def lookup(self, order: str) -> str:
        """Look up an order."""
        print("looking")
        return f"Order {order} has shipped."

    @tool(approval=True)
    async def refund(self, reason: str) -> str:
        """Refund an order."""
        with pathlib.Path("refunds").open("a") as file:
            file.write(reason)
        return "Refunded."

    @tool
    def wait(self) -> str:
        """Block for a long time."""
        time.sleep(100)


class Status(BaseModel):
    shipped: bool


class Picky(Shop):
    def __init__(self, region):
        super().__init__()


typed = Shop(output_type=Status)
brief = Shop(max_steps=1, max_attempts=1)
changed = Shop(instructions="Answer in French. " * 400)
forgetful = Shop(compact_at_tokens=3000)
daily = Shop(budget=Budget(name="daily", per="user", period="day"), max_attempts=1)
own_store = Shop(store="sqlite:///own.db")
'''


@dataclass
class Printed:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's folder with an agent in it."""
    (tmp_path / "shop.py").write_text(SHOP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    yield tmp_path
    sys.modules.pop("shop", None)


@pytest.fixture
def sim(monkeypatch):
    simulator = Simulator()
    with simulator.serve() as url:
        for name, value in simulator.environ(url).items():
            monkeypatch.setenv(name, value)
        yield simulator


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command in this process."""

    def run(*args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ended:
            main([str(arg) for arg in args])
        return Printed(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def spawn():
    """Start a command in a process of its own."""
    started = []

    def start(*args, **streams):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-m", "symloop", *args], text=True, **pipes | streams))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


class Terminal:
    def __init__(self, spawn, *args):
        self._ours, theirs = pty.openpty()
        self.process = spawn(*args, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
        os.close(theirs)
        self.screen, self._seen = "", 0

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, text):
        deadline = time.monotonic() + 30
        while (found := self.screen.find(text, self._seen)) < 0:
            chunk = b""
            if select.select([self._ours], [], [], max(0, deadline - time.monotonic()))[0]:
                with suppress(OSError):
                    chunk = os.read(self._ours, 65536)
            assert chunk, f"{text!r} never came after {self.screen!r}"
            self.screen += chunk.decode(errors="replace")
        self._seen = found + len(text)

    def close(self):
        os.close(self._ours)


@pytest.fixture
def terminal(spawn):
    """Start a command on a pseudo-terminal."""
    opened = []

    def start(*args):
        opened.append(Terminal(spawn, *args))
        return opened[-1]

    yield start
    for each in opened:
        each.close()
