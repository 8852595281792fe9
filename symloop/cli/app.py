"""The list of commands, and what becomes of their errors."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from symloop.cli import (
    budget,
    demo,
    explain,
    ledger,
    probe,
    replay,
    run,
    serve,
    sessions,
    simulate,
    spend,
    strategies,
    worker,
)
from symloop.cli.common import ExitCode
from symloop.cli.terminal import print_error
from symloop.errors import SymloopError


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except SymloopError as error:
            print_error(error)
            raise typer.Exit(ExitCode.of(error)) from None
        except BrokenPipeError:
            for stream in (sys.stdout, sys.stderr):  # Python flushes both as it exits, and would complain.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            raise typer.Exit(ExitCode.PIPE_CLOSED) from None


# Help drawn by rich would take longer than all the rest, and its tracebacks can show local variables.
app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    run.run,
    run.chat,
    explain.explain,
    replay.replay,
    spend.spend,
    strategies.strategies,
    probe.probe,
    simulate.simulate,
    serve.serve,
    serve.token,
    worker.worker,
):
    app.command()(command)
for group in (sessions.app, budget.app, ledger.app):
    app.add_typer(group)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"symloop {version('symloop')}")
        raise typer.Exit


@app.callback()
def symloop(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Tool-using LLM agents with the smallest bill and a budget that holds. Start with `symloop demo`."""


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A paid answer is not lost over a character that cannot be encoded.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stdin = sys.stdin or io.StringIO()  # It is None when closed.
    app(args, prog_name="symloop")
