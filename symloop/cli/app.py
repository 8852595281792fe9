"""The list of commands, and what becomes of their errors."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import typer

from symloop.errors import SymloopError

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback()
def symloop() -> None:
    """Tool-using LLM agents with the smallest bill and a budget that holds."""


def main(args: Sequence[str] | None = None) -> None:
    try:
        app(args, prog_name="symloop")
    except SymloopError as error:
        sys.exit(f"Error: {error}")
