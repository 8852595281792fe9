"""A run's events as they look in a terminal: the answer on stdout, the rest on stderr."""

from __future__ import annotations

import json
import sys
from typing import Any

from symloop import events
from symloop.budget import Balance
from symloop.cli.terminal import count, dollars, note, one_line, prose
from symloop.messages import Stop, ToolCall
from symloop.money import NOTHING, to_usd
from symloop.session import Approval

_BRIEF_CHARS = 160


class SpendCounter:
    """Totals what is charged. As a subscriber it also sees what no stream does, such as keep-alives between turns."""

    def __init__(self) -> None:
        self.spent = self.uncertain = NOTHING
        self.refreshes = 0

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.CallFinished(usage=None, charged=amount) | events.CallFailed(uncertain=amount):
                self.uncertain = self.uncertain.plus(amount)
            case events.CallFinished():
                self.spent = self.spent.plus(event.charged)
                self.uncertain = self.uncertain.plus(event.unconfirmed)
                self.refreshes += event.purpose == "refresh"

    def __str__(self) -> str:
        uncertain = f", and up to {dollars(self.uncertain.usd)} uncertain" if self.uncertain.tokens else ""
        return f"{dollars(self.spent.usd)}{uncertain}"


class View:
    """Streamed text can be taken back, and a pipe cannot. So only a terminal gets it, and a pipe gets the result."""

    def __init__(self, spend: SpendCounter, *, streams: bool) -> None:
        self._spend = spend
        self._stdout = sys.stdout
        self._streams = streams and sys.stdout.isatty()
        self._deltas: list[str] = []
        self._is_mid_line = False
        self._told: set[str] = set()

    def show(self, event: events.Event) -> None:
        match event:
            case events.CallStarted() if event.purpose != "refresh":
                self._deltas.clear()
            case events.TextDelta():
                self._deltas.append(event.text)
                if self._streams:
                    self._write(event.text)
            case events.CallFailed() | events.CallFinished(stop=Stop.REFUSED | Stop.INVALID):
                self._take_back()
            case events.CallFinished(stop=Stop.TOOL_USE | Stop.PAUSED) if not self._streams:
                for line in "".join(self._deltas).strip().splitlines():
                    note(line)
        is_nested = isinstance(event, events.SubagentEvent)
        line, style = self._describe(event.event if isinstance(event, events.SubagentEvent) else event)
        if line:
            self.end_line()
            note(f"{'    ' if is_nested else '  '}{line}", style)

    def answer(self, output: Any) -> None:
        """Print a run's output, unless it has just been streamed."""
        is_shown = self._streams and isinstance(output, str) and output.strip() == "".join(self._deltas).strip()
        self.end_line()
        if output is not None and not is_shown:
            self._write(output if isinstance(output, str) else json.dumps(jsonable(output), indent=2))
            self.end_line()
        self._deltas.clear()

    def _take_back(self) -> None:
        self.end_line()
        if self._streams and self._deltas:
            note("  The text above was discarded.", "yellow")
        self._deltas.clear()

    def end_line(self) -> None:
        if self._is_mid_line:
            self._write("\n")

    def _write(self, text: str) -> None:
        if shown := prose(text):
            print(shown, end="", file=self._stdout, flush=True)
            self._is_mid_line = not shown.endswith("\n")

    def _describe(self, event: events.Event) -> tuple[str, str]:
        match event:
            case events.CallFinished():
                totals = "; ".join(dict.fromkeys(map(_against, event.balances))) or f"{self._spend} so far"
                return f"{_usage(event)}, {dollars(event.charged.usd)} | {totals}", "dim"
            case events.CallFailed():
                charge = f"up to {dollars(event.uncertain.usd)}" if event.uncertain.tokens else "nothing"
                return f"{event.model} failed ({event.kind}); {charge} is charged", "yellow"
            case events.ToolStarted():
                return _brief(f"-> {_signature(event.call)}"), "cyan"
            case events.ToolFinished(exception=BaseException() as error):
                return _brief(f"<- {event.call.name} raised {type(error).__name__}: {error}"), "red"
            case events.ToolFinished():
                first, _, rest = event.result.text.strip().partition("\n")
                more = f" (+{len(rest.splitlines()):,} lines)" if rest else ""
                return _brief(f"<- {event.call.name}: {first}") + more, "red" if event.result.is_error else "dim"
            case events.CacheMissed():
                return f"Cache miss, {event.miss}", "yellow"
            case events.CacheNotice() if event.code not in self._told:  # Each turn of a chat would repeat it.
                self._told.add(event.code)
                return event.message, "dim"
            case events.EpochStarted():
                return f"The cache starts again ({event.reason}), at {dollars(event.cost)}", "yellow"
            case events.HistoryEdited():
                return f"Parts of {len(event.messages)} earlier messages are set aside ({event.reason})", "yellow"
            case events.BudgetWarning():
                return f"The {event.balance.label} is running out: {_against(event.balance)}", "yellow"
            case events.HoldExceeded():
                return f"Billed {dollars(event.charged.usd)}, above the {dollars(event.held.usd)} reserved", "red"
        return "", ""


def _signature(call: ToolCall) -> str:
    return f"{call.name}({', '.join(f'{name}={value!r}' for name, value in call.arguments.items())})"


def show_in_full(call: ToolCall) -> None:
    """A yes covers every character, so none is cut or hidden."""
    note(f"{call.name} needs approval:", "bold yellow")
    for name, value in call.arguments.items():
        if isinstance(value, str) and "\n" in value:
            note(f"  {name}:")
            for line in value.split("\n"):
                note(f"  | {line}")
        else:
            note(f"  {name}: {json.dumps(value, ensure_ascii=False)}")
    if not call.arguments:
        note(f"  {call.arguments_json}")


def approval_json(approval: Approval) -> dict[str, Any]:
    """A waiting call as `--json` prints it."""
    return {"id": approval.id, "tool": approval.call.name, "arguments": approval.call.arguments}


def jsonable(output: Any) -> Any:
    """A run's output as plain JSON data."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(output, serialize_unknown=True)


def _brief(line: str) -> str:
    line = one_line(line[: _BRIEF_CHARS + 1])
    return line if len(line) <= _BRIEF_CHARS else f"{line[:_BRIEF_CHARS]}..."


def _usage(call: events.CallFinished) -> str:
    purpose = "" if call.purpose == "step" else f"{call.purpose}: "
    if (usage := call.usage) is None:
        return f"{purpose}no usage was reported"
    cached = f"{count(usage.cache_read_tokens)} read, {count(usage.cache_write_tokens)} written"
    return f"{purpose}{usage.input_tokens:,} in ({cached}), {usage.output_tokens:,} out"


def _against(balance: Balance) -> str:
    used, limits = balance.spent.plus(balance.uncertain), []
    if balance.limit_pico is not None:
        limits.append(f"{dollars(used.usd)} of ${to_usd(balance.limit_pico):,f}")
    if balance.limit_tokens is not None:
        limits.append(f"{used.tokens:,} of {balance.limit_tokens:,} tokens")
    return ", ".join(limits)
