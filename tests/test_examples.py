import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        ("subclassing", "", "Availability(product='kettle', in_stock=True)"),
        ("own_strategy", "", "then read 20"),
        ("coding_agent", "y\n", "\n    return sum(values) / len(values)\n"),
        ("support_agent", "", "budget_exhausted\nafter a top-up -> Your order: being packed"),
        ("research_agent", "", "Use heapq. The researchers found: bisect - "),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_the_example_runs_offline(name, typed, expected, tmp_path):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    finished = subprocess.run(command, input=typed, capture_output=True, text=True, cwd=tmp_path)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert expected in finished.stdout
