import io
import os
import runpy
import sys
from pathlib import Path

import pytest

from tests.children import CHILDREN
from tests.integrations.temporal import temporal_address  # noqa: F401

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, typed, environment, folder):
    """As `python examples/NAME.py` would, without importing the SDKs again."""
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for descriptor, file in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.stdin, sys.argv[1:] = io.StringIO(typed), []
    sys.path.insert(0, str(EXAMPLES))
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        ("subclassing", "", "Availability(product='kettle', in_stock=True)"),
        ("own_strategy", "", "then read 20"),
        ("coding_agent", "y\n", "\n    return sum(values) / len(values)\n"),
        ("support_agent", "", "budget_exhausted\nafter a top-up -> Your order: being packed"),
        ("research_agent", "", "Use heapq. The researchers found: bisect - "),
        ("mcp_tools", "y\n", "Kettles: 10 in stock."),
        ("durable", "", "another takes over.\nOrder 7 is refunded."),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_the_example_runs_offline(name, typed, expected, tmp_path, request, monkeypatch):
    if name == "durable":
        monkeypatch.setenv("TEMPORAL_ADDRESS", request.getfixturevalue("temporal_address"))
    process = CHILDREN.Process(target=run_example, args=(name, typed, dict(os.environ), tmp_path))
    process.start()
    process.join()
    assert (process.exitcode, (tmp_path / "stderr").read_text()) == (0, "")
    assert expected in (tmp_path / "stdout").read_text()
