"""The `symloop` command. Each command imports what only it needs when it runs, so that `--help` is quick."""

from symloop.cli.app import main

__all__ = ["main"]
