"""mypy and pyright accept the right code, and reject each line that is marked as a mistake."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAM = """
from dataclasses import dataclass
from typing import assert_type

from symloop import Agent, Budget, Context, tool

MODEL = "anthropic:claude-sonnet-5-6"


@dataclass
class Shop:
    name: str


@dataclass
class Verdict:
    score: int


@tool
def price(item: str, *, count: int = 1) -> float:
    return 1.0


@tool(approval=True, timeout_s=5)
async def refund(context: Context[Shop], order: int) -> str:
    context.deps.nope  # mistake
    return context.deps.name


class Judge(Agent[Shop, Verdict]):
    model = MODEL

    @tool
    def stock(self, item: str) -> int:
        return 3

    @tool(sequential=True)
    async def ship(self, order: int) -> bool:
        return True


async def right(context: Context[Shop]) -> None:
    plain = Agent(model=MODEL, max_steps=10, tools=[price, refund], budget=Budget(usd=1))
    assert_type((await plain.run("Hi")).output, str | None)
    assert_type(plain.run_sync("Hi", deps=object()).output, str | None)
    assert_type((await Agent(model=MODEL, output_type=Verdict).run("Hi")).output, Verdict | None)
    assert_type((await Agent(model=MODEL, output_type=list[int]).run("Hi")).output, list[int] | None)
    assert_type((await Judge().run("Hi", deps=Shop("a"))).output, Verdict | None)
    assert_type(price("tea", count=2), float)
    assert_type(await refund(context, order=1), str)
    assert_type(Judge().stock("tea"), int)
    assert_type(Judge.stock(Judge(), "tea"), int)
    assert_type(await Judge().ship(order=1), bool)


async def wrong(context: Context[Shop]) -> None:
    Agent(modle=MODEL)  # mistake
    Agent(model=MODEL, max_steps="ten")  # mistake
    Agent(model=MODEL, budgets=[Budget(usd=1)])  # mistake
    await Judge().run("Hi", deps="a shop")  # mistake
    Judge().run_sync("Hi", deps=7)  # mistake
    Agent[Shop, Verdict](model=MODEL, output_type=Shop)  # mistake
    result = await Judge().run("Hi", deps=Shop("a"))
    result.output.score  # mistake
    if result.output:
        result.output.nope  # mistake
    price(7)  # mistake
    price("tea", 2)  # mistake
    await refund(context, order="1")  # mistake
    Judge().stock()  # mistake
    await Judge().ship("1")  # mistake
    tool(aproval=True)  # mistake
    tool(price, timeout_s="long")  # mistake
"""
MISTAKES = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# mistake")}


@pytest.fixture
def program(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    return path


def check(*command):
    return subprocess.run([sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True).stdout


def test_mypy_rejects_each_mistake_and_nothing_else(program):
    # The project's own settings are strict, and let this run share the cache of `make lint`.
    printed = check("mypy", program)
    assert {int(line) for line in re.findall(r"program\.py:(\d+): error", printed)} == MISTAKES, printed


def test_pyright_rejects_each_mistake_and_nothing_else(program):
    settings = {"typeCheckingMode": "standard", "extraPaths": [str(ROOT)], "reportUnusedExpression": False}
    program.with_name("pyrightconfig.json").write_text(json.dumps(settings))
    printed = check("basedpyright", "--outputjson", "--pythonpath", sys.executable, "--project", program.parent)
    found = json.loads(printed)["generalDiagnostics"]
    assert {problem["range"]["start"]["line"] + 1 for problem in found} == MISTAKES, found
