"""Everything that is printed passes through here, so no text from outside can steer the terminal."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TextIO

from symloop.money import Amount

if TYPE_CHECKING:
    from rich.console import Console

_LOG_EVERY_S = 5
# Control characters but tab and newline; what reorders text; line separators; and halves of surrogate pairs.
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\u2028\u2029\ud800-\udfff]")


def prose(text: str) -> str:
    """Text that keeps its lines, and the invisible joiners that emoji and many scripts need."""
    return _STEERING.sub(lambda found: one_line(found[0]), text.replace("\r", ""))


def one_line(text: str) -> str:
    """Text in which every character can be seen."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def console(file: TextIO) -> Console:
    """A console that writes to this file."""
    from rich.console import Console

    class RaisingConsole(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError

    return RaisingConsole(file=file, color_system=None if os.environ.get("NO_COLOR") else "auto")


def say(line: str = "", style: str = "", file: TextIO | None = None) -> None:
    """Print one line of the command's result."""
    if style:
        console(file or sys.stdout).out(one_line(line), style=style, highlight=False)
    else:
        print(one_line(line), file=file or sys.stdout, flush=True)


def note(line: str = "", style: str = "") -> None:
    """Print one line about the command's progress."""
    say(line, style, sys.stderr)


def print_error(error: BaseException) -> None:
    """Say on one line of standard error what went wrong."""
    note(f"Error: {' '.join(str(error).split())}", "red")


def print_json(value: object) -> None:
    """One line of ASCII. Dollars are strings, which keeps them exact."""
    print(json.dumps(value, default=lambda amount: format(amount, "f")), flush=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A column whose name starts with ">" is aligned right. No cell is ever cut, so ids can be copied."""
    from rich.cells import cell_len

    lines = [[column.lstrip(">") for column in columns], *([one_line(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for width, cell in zip(widths, line, strict=True)]
        cells = (
            gap + cell if column.startswith(">") else cell + gap
            for column, cell, gap in zip(columns, line, gaps, strict=True)
        )
        say("  ".join(cells).rstrip(), "bold" if line is lines[0] else "")


def ask(question: str) -> str:
    """Read a line from the terminal, with editing and history. Raises `EOFError` on Ctrl-D."""
    if not sys.stdout.isatty():  # `input` would put the question among the answers.
        print(question, end="", file=sys.stderr, flush=True)
        return input()
    with suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # Or each pasted line would be a paid turn.
    return input(question)


def drop_typed_ahead() -> None:
    """Discard keys that were pressed before a question was asked."""
    if sys.platform != "win32":
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


def dollars(usd: Decimal | None) -> str:
    """An amount to four places, which never rounds a real cost to nothing."""
    if usd is None:
        return "unpriced"
    return "<$0.0001" if 0 < usd < Decimal("0.00005") else f"${usd:,.4f}"


def count(number: int | None) -> str:
    """A number with separators, or a question mark if it is unknown."""
    return "?" if number is None else f"{number:,}"


def plural(number: int, noun: str) -> str:
    """The number with its noun, as in "2 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def moment(seconds: float) -> str:
    """A Unix time as an ISO date and time in UTC."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def amount_json(amount: Amount) -> dict[str, Any]:
    """An amount as `--json` prints it."""
    return {"usd": amount.usd, "tokens": amount.tokens}


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the fraction done. A terminal gets a bar, and a log a line now and then."""
    if sys.stderr.isatty():
        from rich.progress import Progress

        with Progress(console=console(sys.stderr), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=1)
            yield lambda fraction: bar.update(task, completed=fraction)
        return
    due = time.monotonic() + _LOG_EVERY_S

    def advance(fraction: float) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LOG_EVERY_S
            note(f"{label}: {fraction:.0%}")

    yield advance
