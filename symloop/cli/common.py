"""What commands share: options, and finding the agent and the store that they name."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from symloop.agent import Agent
from symloop.errors import ConfigError
from symloop.store import Store, open_store

AgentArgument = Annotated[
    str, typer.Argument(metavar="AGENT", help="An agent or its class, as module:Name or path/to/file.py:Name.")
]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="URL",
        help="sqlite:///PATH or postgresql://... The default is SYMLOOP_STORE, or SQLite in your data folder.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def load_agent(target: str) -> Agent:
    """The agent that `module:Name` or `path/to/file.py:Name` names. A class is called with no arguments."""
    source, _, name = target.rpartition(":")
    if not source or not name.isidentifier():
        raise ConfigError(f"{target!r} does not name an agent. Write module:Name or path/to/file.py:Name.")
    members = vars(_import_file(Path(source)) if source.endswith(".py") else _import(source, Path.cwd()))
    agents = {key: value for key, value in members.items() if _is_agent(value)}
    if name not in agents:
        raise ConfigError(f"{source} has no agent named {name!r}. Its agents: {', '.join(agents) or 'none'}.")
    found = agents[name]
    if isinstance(found, Agent):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise ConfigError(f"{name}() cannot be called: {error}. Make an instance, and name that.") from error
    agent: Agent = found()
    return agent


def default_store(option: str | None, agent: Agent | None = None) -> Store:
    """The store of --store, else the agent's own, else SYMLOOP_STORE, else SQLite in the user's data folder."""
    import platformdirs

    if option is not None:
        return open_store(option)
    chosen = (agent and agent.store) or os.environ.get("SYMLOOP_STORE")
    return open_store(chosen or f"sqlite:///{platformdirs.user_data_path('symloop') / 'symloop.db'}")


def _is_agent(value: object) -> bool:
    return isinstance(value, Agent) or (isinstance(value, type) and issubclass(value, Agent) and value is not Agent)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"There is no file {str(path)!r}.")
    path = path.resolve()
    module = _import(path.stem, path.parent)
    if getattr(module, "__file__", None) != str(path):
        raise ConfigError(f"{path.name} has the name of a module that is already in use. Rename the file.")
    return module


def _import(name: str, folder: Path) -> ModuleType:
    sys.path[:0] = [each for each in dict.fromkeys((str(folder), os.getcwd())) if each not in sys.path[:1]]
    try:
        if all(name.split(".")):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The user's module was found and one of its own imports was not: the traceback says which.
    raise ConfigError(f"There is no module {name!r} in {folder} or among the installed packages.")
