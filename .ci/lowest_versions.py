"""Prints each of symloop's dependencies at the lowest version that pyproject.toml allows, as a requirements file."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    print(requirement.partition(",")[0].replace(">=", "=="))
