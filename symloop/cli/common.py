"""What commands share: options, and finding the agent and the store that they name."""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Coroutine
from contextlib import redirect_stdout, suppress
from enum import IntEnum
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, ParamSpec

import typer

from symloop.agent import Agent
from symloop.errors import ConfigError
from symloop.metering import finish_abandoned_calls
from symloop.runtime import run_blocking
from symloop.store import Store, open_store

P = ParamSpec("P")
_WAIT_AT_EXIT_S = 1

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
UserOption = Annotated[str | None, typer.Option("--user", metavar="ID", help="The user whom it belongs to.")]
SessionArgument = Annotated[str, typer.Argument(metavar="SESSION", help="An id, as `symloop sessions` lists it.")]
LimitOption = Annotated[int, typer.Option("--limit", min=1, max=10**9, metavar="N", help="How many to list.")]
ImportOption = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="A module or .py file that registers strategies or models."),
]


class ExitCode(IntEnum):
    """How the process ends. Each of a run's outcomes has a code of the same name."""

    DONE = 0
    FAILED = 1
    MISUSED = 2
    BUDGET_EXHAUSTED = 3
    AWAITING_APPROVAL = 4
    MAX_STEPS = 5
    TRUNCATED = 6
    REFUSED = 7
    INVALID_OUTPUT = 8
    AWAITING_TOOLS = 9
    UNKNOWN_STOP = 10
    LEDGER_AT_FAULT = 11
    TOOL_FAILED = 12
    INTERRUPTED = 130
    PIPE_CLOSED = 141

    @classmethod
    def of(cls, error: BaseException) -> ExitCode:
        if isinstance(error, KeyboardInterrupt):
            return cls.INTERRUPTED
        return cls.MISUSED if isinstance(error, ConfigError) else cls.FAILED


def blocking(command: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """An async command as typer needs it."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        asyncio.run(command(*args, **kwargs))

    return run


def import_source(source: str) -> ModuleType:
    """A module, or a file whose name ends in .py. The current folder is importable."""
    with redirect_stdout(sys.stderr):  # What it prints is no part of the command's result.
        return _import_file(Path(source)) if source.endswith(".py") else _import(source, Path.cwd())


def members_at(target: str, what: str) -> tuple[dict[str, Any], str]:
    """What the module of `module:name` defines, and the name."""
    source, _, name = target.rpartition(":")
    if not source or not name.isidentifier():
        raise ConfigError(f"{target!r} does not name {what}. Write module:Name or path/to/file.py:Name.")
    return vars(import_source(source)), name


def load_agent(target: str) -> Agent:
    """The agent that `module:Name` or `path/to/file.py:Name` names. A class is called with no arguments."""
    members, name = members_at(target, "an agent")
    agents = {key: value for key, value in members.items() if _is_agent(value)}
    if name not in agents:
        raise ConfigError(f"{target} is not an agent. That module's agents: {', '.join(agents) or 'none'}.")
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


def lasting_store(option: str | None) -> Store:
    """The store for a command that would be pointless in memory."""
    store = default_store(option)
    if not store.durable:
        raise ConfigError('The store "memory" starts empty and ends with this command. Give --store sqlite:///PATH.')
    return store


async def existing_store(option: str | None) -> Store:
    """The store, for a command that has no business making a new one at a mistyped path."""
    store = lasting_store(option)
    if option or os.environ.get("SYMLOOP_STORE"):
        await anext(store.export(), None)  # Most reads create what is missing. This one raises.
    return store


def place_of(store: Store) -> str:
    """Where the store is, with no password."""
    return str(getattr(store, "where", "memory"))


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
    sys.path[:] = dict.fromkeys((str(folder), os.getcwd(), *sys.path))
    try:
        if all(name.split(".")):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The user's module was found and one of its own imports was not: the traceback says which.
    raise ConfigError(f"There is no module {name!r} in {folder} or among the installed packages.")


def settle_stopped_calls() -> None:
    """The process is about to end. Give the replies that Ctrl-C cut short a moment, and charge the rest in full."""
    with suppress(KeyboardInterrupt):
        run_blocking(finish_abandoned_calls(within_s=_WAIT_AT_EXIT_S))
