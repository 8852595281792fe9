"""The manual is run: each page's Python blocks, in order, against the simulator."""

import ast
import asyncio
import inspect
import os
import re
import sys
import types
from pathlib import Path

import pytest

import symloop
from symloop import Agent, Outcome, events
from symloop.config.settings import NAMES
from symloop.simulator import Simulator
from tests.children import CHILDREN
from tests.integrations.temporal import temporal_address  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_page(page, environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    module = sys.modules["page"] = types.ModuleType("page")
    text = page.read_text()
    with asyncio.Runner() as runner:
        for block in BLOCK.finditer(text):
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]  # So that tracebacks give the page's line.
            outcome = eval(compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
            if inspect.iscoroutine(outcome):
                runner.run(outcome)
    for name, value in list(vars(module).items()):
        if name.startswith("test_") and not inspect.signature(value).parameters:
            value()


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_pages_code_runs(page, tmp_path, request, monkeypatch):
    if "from symloop.temporal import" in page.read_text():
        monkeypatch.setenv("TEMPORAL_ADDRESS", request.getfixturevalue("temporal_address"))
        monkeypatch.setenv("SYMLOOP_STORE", request.getfixturevalue("postgres_url"))
    sim = Simulator()
    with sim.serve() as url:
        process = CHILDREN.Process(target=run_page, args=(page, os.environ | sim.environ(url), tmp_path))
        process.start()
        process.join()
    assert process.exitcode == 0
    assert [request.error for request in sim.requests if request.error] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_every_setting_outcome_and_event():
    reference = (ROOT / "docs" / "agents.md").read_text()
    names = [*NAMES, *Outcome, *(event.__name__ for event in vars(events).values() if _is_event(event))]
    assert [name for name in names if f"`{name}`" not in reference] == []
    for name in NAMES:
        if type(default := getattr(Agent, name)) is int:
            assert f"| `{name}` | {default:,} |" in reference


def test_the_api_reference_has_every_exported_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in symloop.__all__ if f"### `{name}`" not in reference] == []


def test_every_public_class_and_function_has_a_docstring():
    undocumented = []
    for path in [*(ROOT / "symloop").rglob("*.py"), *(ROOT / "strategies").rglob("*.py")]:
        for node in ast.parse(path.read_text()).body:
            is_definition = isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
            if is_definition and not node.name.startswith("_") and not ast.get_docstring(node):
                is_overload = any(ast.unparse(each) == "overload" for each in node.decorator_list)
                undocumented += [] if is_overload else [f"{path.relative_to(ROOT)}: {node.name}"]
    assert undocumented == []


def _is_event(value):
    return isinstance(value, type) and issubclass(value, events.Event) and value is not events.Event
