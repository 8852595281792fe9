"""`symloop run --each`: a job at the command line, with an estimate first and a line of JSON for each input."""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, redirect_stdout
from datetime import timedelta
from typing import IO, Any, TextIO

from symloop.agent import Agent
from symloop.bulk import JobOptions, estimate
from symloop.cli.common import ExitCode, settle_stopped_calls
from symloop.cli.input_files import Input, read_inputs
from symloop.cli.terminal import console, dollars, note, plural
from symloop.cli.view import SpendCounter, approval_json, jsonable
from symloop.errors import ConfigError
from symloop.results import Result
from symloop.runtime import run_blocking

_LOG_EVERY_S = 5
_SECONDS_PER = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_NOTICES_TO_SHOW = ("no_cheaper_tier", "tier_failed")


def seconds_in(duration: str) -> float:
    """The value of --max-wait."""
    if not (found := re.fullmatch(r"(\d+\.?\d*) ?([smhd]?)", duration.strip().lower())):
        raise ConfigError(f"--max-wait {duration!r} is not a duration. Write seconds, or such as 30m, 8h or 1d.")
    return float(found[1]) * _SECONDS_PER[found[2]]


class TerminalJob:
    """One job. `instruction` follows each input in its prompt."""

    def __init__(self, agent: Agent, instruction: str | None, options: JobOptions[Any]) -> None:
        self._spend = SpendCounter()
        self._agent = agent.replace(subscribers=[*agent.subscribers, self._spend])
        self._instruction, self._options = instruction, options
        self._stdout = sys.stdout
        self._total = self._written = 0
        self._running: dict[int, Input] = {}
        self._unwritten: dict[int, str] = {}
        """Lines that wait for an earlier input's, by position."""
        self._outcomes = Counter[str]()
        self._told: set[str] = set()

    def run(self, path: str, field: str | None, *, only_estimates: bool) -> ExitCode:
        """Check the whole file, say what it will cost, and run it."""
        # A copy, since a pipe can be read only once, and a file may be edited while the job waits.
        with tempfile.TemporaryFile("w+") as checked, redirect_stdout(sys.stderr):  # What tools print is no result.
            prompt_bytes = 0
            for each in read_inputs(path, field):
                if not self._total and each.field and len(each.value) > 1:
                    note(f"Only the field {each.field!r} of each input is sent.", "dim")
                print(json.dumps(each), file=checked)
                self._total += 1
                prompt_bytes += len(f"{each.text}{self._instruction or ''}".encode(errors="replace"))
            if not self._total:
                raise ConfigError(f"{path} has no inputs. Put one on each line, below a CSV file's column names.")
            self._show_estimate(prompt_bytes)
            if only_estimates:
                return ExitCode.DONE
            checked.seek(0)
            return self._run(checked)

    def _show_estimate(self, prompt_bytes: int) -> None:
        wait_s = self._options.get("max_wait_s")
        guess = run_blocking(
            estimate(self._agent.compiled, runs=self._total, prompt_bytes=prompt_bytes, max_wait_s=wait_s)
        )
        cost = " to ".join(map(dollars, guess.usd)) if guess.usd else "unknown, since the model has no price"
        tier = f" on the {guess.tier} tier" if guess.tier else ""
        note(f"Estimated cost of {plural(self._total, 'input')}{tier}: {cost}.")
        shortest, longest = guess.reply_tokens
        steps = " Each step that follows a tool call adds to that." if guess.has_tools else ""
        note(f"That is about {guess.input_tokens:,} tokens, with replies of {shortest} to {longest:,}.{steps}", "dim")

    def _run(self, checked: IO[str]) -> ExitCode:
        store = self._agent.compiled.store
        if store and store.durable and not self._options.get("job"):
            self._options["job"] = f"{time.strftime('%Y%m%d')}-{os.urandom(3).hex()}"
            note(f"If this stops early, run it again with --job {self._options['job']} to go on.", "dim")
        try:
            with _progress(self._total, self._spend, self._stdout) as (advance, write):
                try:
                    run_blocking(self._collect(checked, advance, write))
                finally:
                    for position in sorted(self._unwritten):  # They are paid for, though earlier ones are missing.
                        write(self._unwritten[position])
        except KeyboardInterrupt:
            settle_stopped_calls()
            note(f"Interrupted after {self._outcomes.total():,} of {self._total:,}. Spent {self._spend}.", "yellow")
            if self._options.get("max_wait_s") and (job := self._options.get("job")):
                note(f"Batches that were submitted go on, and are billed. Collect them with --job {job}.")
            elif job := self._options.get("job"):
                note(f"To go on, run the same command with --job {job}.")
            return ExitCode.INTERRUPTED
        endings = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in self._outcomes.most_common())
        unfinished = [name for name, _ in self._outcomes.most_common() if name != "done"]
        note(f"{endings}. Spent {self._spend}.", "yellow" if unfinished else "dim")
        if "error" in unfinished:
            return ExitCode.FAILED
        return ExitCode[unfinished[0].upper()] if unfinished else ExitCode.DONE

    def _prompts(self, checked: IO[str]) -> Iterator[list[str]]:
        for position, line in enumerate(checked):
            each = self._running[position] = Input(*json.loads(line))
            # An input with no text must fail as an empty prompt, and not send the instruction alone.
            yield [each.text, self._instruction] if self._instruction and each.text.strip() else [each.text]

    async def _collect(self, checked: IO[str], advance: Callable[[], None], write: Callable[[str], None]) -> None:
        async with aclosing(self._agent.run_as_completed(self._prompts(checked), **self._options)) as finished:
            async for position, result in finished:
                each, ending = self._running.pop(position), _described(result)
                self._outcomes[ending["outcome"]] += 1
                line = {"line": each.line, "input": each.value, **ending}
                self._unwritten[position] = json.dumps(line, default=lambda amount: format(amount, "f"))
                while self._written in self._unwritten:
                    write(self._unwritten.pop(self._written))
                    self._written += 1
                self._tell_once(result)
                advance()

    def _tell_once(self, result: Result | Exception) -> None:
        """Show the first trouble of each kind, since the lines of JSON usually go to a file."""
        if isinstance(result, Exception):
            troubles = {type(result).__name__: f"Error: {' '.join(str(result).split())}"}
        else:
            troubles = {each.code: each.message for each in result.notices if each.code in _NOTICES_TO_SHOW}
            if result.budget_refusal:
                troubles["budget"] = str(result.budget_refusal)
        for kind in troubles.keys() - self._told:
            self._told.add(kind)
            note(troubles[kind], "yellow")


def _described(result: Result | Exception) -> dict[str, Any]:
    ending: dict[str, Any]
    if isinstance(result, Exception):
        ending = {"outcome": "error", "output": None, "error": str(result)}
    else:
        ending = {"outcome": result.outcome.value, "output": jsonable(result.output), "steps": result.steps}
        if result.approvals:
            ending["approvals"] = list(map(approval_json, result.approvals))
    session, cost, uncertain = (getattr(result, name, None) for name in ("session", "cost", "uncertain_cost"))
    return ending | {"session": session and str(session), "cost_usd": cost, "uncertain_usd": uncertain}


@contextmanager
def _progress(
    total: int, spend: SpendCounter, stdout: TextIO
) -> Iterator[tuple[Callable[[], None], Callable[[str], None]]]:
    """Gives one function to count a result, and one to write a line. A terminal gets a bar, and a log some lines."""
    began_at = logged_at = time.monotonic()
    done = 0

    def status() -> str:
        left_s = (time.monotonic() - began_at) * (total - done) / done if done else None
        left = "time left not known yet" if left_s is None else f"{timedelta(seconds=round(left_s))} left"
        return f"{done:,} of {total:,}, spent {spend}, {left}"

    def advance() -> None:
        nonlocal done, logged_at
        done += 1
        if not sys.stderr.isatty() and time.monotonic() >= logged_at + _LOG_EVERY_S:
            logged_at = time.monotonic()
            note(status())

    def write(line: str) -> None:
        print(line, file=stdout, flush=True)

    if not sys.stderr.isatty():
        yield advance, write
        return
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    def bar() -> Table:
        row = Table.grid(padding=1)
        row.add_row(ProgressBar(total, done, width=24), status())
        return row

    with Live(console=console(sys.stderr), transient=True, get_renderable=bar) as live:
        # Lines that share the terminal must go through the bar's console, to appear above it.
        yield advance, (lambda line: live.console.out(line, highlight=False)) if stdout.isatty() else write
