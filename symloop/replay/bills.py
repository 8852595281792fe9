"""What a replay found. Amounts named `pico` are picodollars."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from symloop.cache import Cause, Miss
from symloop.money import to_usd


class StepBill(NamedTuple):
    """One request's input, and the keep-alives sent during the wait after it."""

    read_tokens: int
    written_tokens: int
    uncached_tokens: int
    read_pico: int
    written_pico: int
    uncached_pico: int
    miss: Miss | None
    cleared_tokens: int
    """What trimming took out just before it."""
    refreshes: int = 0
    refresh_pico: int = 0

    @property
    def pico(self) -> int:
        """All that it cost."""
        return self.read_pico + self.written_pico + self.uncached_pico + self.refresh_pico


@dataclass(slots=True)
class TokenTotals:
    """The input of some requests."""

    requests: int = 0
    read: int = 0
    written: int = 0
    uncached: int = 0


@dataclass(slots=True)
class MissTotals:
    """The misses that had one cause."""

    count: int = 0
    tokens: int = 0
    pico: int = 0


@dataclass(slots=True)
class Bill:
    """The input bill under one strategy."""

    pico: int = 0
    """Refreshes included."""
    refreshes: int = 0
    refresh_pico: int = 0
    clearings: int = 0
    steps: list[TokenTotals] = field(default_factory=list)
    """The first requests of all conversations together, then the second ones, and so on."""
    misses: dict[Cause, MissTotals] = field(default_factory=dict)
    by_conversation: dict[int, int] = field(default_factory=dict)
    """Picodollars, by position in `Replay.summaries`."""
    dearest: int = -1
    """The position of the conversation that cost most."""
    dearest_steps: Sequence[StepBill] = ()

    def add_conversation(self, position: int, steps: Sequence[StepBill]) -> None:
        """Count a conversation that has ended."""
        self.steps += [TokenTotals() for _ in range(len(steps) - len(self.steps))]
        for step, totals in zip(steps, self.steps, strict=False):
            totals.requests += 1
            totals.read += step.read_tokens
            totals.written += step.written_tokens
            totals.uncached += step.uncached_tokens
            self.refreshes += step.refreshes
            self.refresh_pico += step.refresh_pico
            self.clearings += step.cleared_tokens > 0
            if step.miss:
                misses = self.misses.setdefault(step.miss.cause, MissTotals())
                misses.count += 1
                misses.tokens += step.miss.tokens
                misses.pico += step.miss.pico or 0
        pico = self.by_conversation[position] = sum([step.pico for step in steps])
        self.pico += pico
        if pico > self.by_conversation.get(self.dearest, -1):
            self.dearest, self.dearest_steps = position, steps


class Observed(NamedTuple):
    """The requests whose real usage was recorded, and what that usage costs at the replay's prices."""

    requests: int = 0
    pico: int = 0

    def to_json(self) -> dict[str, Any] | None:
        """None if there were no such requests."""
        return {"requests": self.requests, "input_usd": _usd(self.pico)} if self.requests else None


class ConversationSummary(NamedTuple):
    """What is true of a conversation under every strategy."""

    id: str
    requests: int
    ideal_pico: int
    observed: Observed
    has_start_time: bool
    is_subagent: bool


@dataclass(slots=True, kw_only=True)
class Replay:
    """The bills of the same traffic under several strategies."""

    model: str
    closed: bool
    trimmed: bool
    summaries: list[ConversationSummary]
    bills: dict[str, Bill]
    damaged_lines: int = 0
    """Lines of the logs that were skipped."""

    @property
    def conversations(self) -> int:
        """How many made a request."""
        return len(self.summaries)

    @property
    def requests(self) -> int:
        """Keep-alives are not counted."""
        return sum(each.requests for each in self.summaries)

    @property
    def ideal_pico(self) -> int:
        """If nothing expired or was trimmed: each request reads all that it can, and writes the rest at least cost."""
        return sum(each.ideal_pico for each in self.summaries)

    @property
    def without_start_time(self) -> int:
        """How many conversations were played cold and alone, for want of a start time."""
        return sum(not each.has_start_time for each in self.summaries)

    @property
    def observed(self) -> Observed:
        """The real bill, where the traffic records it."""
        return _total([each.observed for each in self.summaries])

    @property
    def observed_of_subagents(self) -> Observed:
        """The part of `observed` that sub-agents ran up."""
        return _total([each.observed for each in self.summaries if each.is_subagent])

    @property
    def observed_label(self) -> str:
        """What to call `observed` in a table, which warns if it covers only some of the requests."""
        known = self.observed.requests
        return "observed" if known == self.requests else f"observed, for {known:,} of the requests"

    @property
    def traffic(self) -> str:
        """Such as "3 requests in 1 conversation"."""
        return f"{_count(self.requests, 'request')} in {_count(self.conversations, 'conversation')}"

    @property
    def conditions(self) -> list[str]:
        """What a reader must know to judge the figures, as sentences."""
        lines = [f"Sessions are {'closed' if self.closed else 'kept open'} between turns."]
        if alone := self.without_start_time:
            lines.append(
                f"Without a start time, {_count(alone, 'conversation')} had to be played cold and alone. "
                "Any that shared a prompt and ran close together cost less with caching than is shown."
            )
        if self.trimmed:
            lines.append("Old tool results are cleared. What that does to the answers cannot be replayed.")
        if self.observed.requests:
            lines.append("The observed bill is the usage that the provider really reported, at the same prices.")
        requests, pico = self.observed_of_subagents
        if requests:
            lines.append(f"Of that, sub-agents made {_count(requests, 'request')}, for ${_usd(pico):,.4f}.")
        if self.damaged_lines:
            lines.append(f"Skipped {_count(self.damaged_lines, 'damaged line')}.")
        return lines

    def over_ideal(self, name: str) -> float:
        """A strategy's bill as a multiple of the ideal one."""
        ideal = self.ideal_pico
        return self.bills[name].pico / ideal if ideal else 1.0

    def to_json(self) -> dict[str, Any]:
        """What `symloop replay --json` prints."""
        return {
            "model": self.model,
            "closed": self.closed,
            "trim": self.trimmed,
            "conversations": self.conversations,
            "without_start_time": self.without_start_time,
            "requests": self.requests,
            "damaged_lines": self.damaged_lines,
            "ideal_usd": _usd(self.ideal_pico),
            "observed": self.observed.to_json(),
            "observed_of_subagents": self.observed_of_subagents.to_json(),
            "strategies": {name: self._bill_json(name, bill) for name, bill in self.bills.items()},
        }

    def _bill_json(self, name: str, bill: Bill) -> dict[str, Any]:
        return {
            "input_usd": _usd(bill.pico),
            "over_ideal": round(self.over_ideal(name), 4),
            "refreshes": bill.refreshes,
            "refresh_usd": _usd(bill.refresh_pico),
            "clearings": bill.clearings,
            "read_tokens": sum(step.read for step in bill.steps),
            "written_tokens": sum(step.written for step in bill.steps),
            "uncached_tokens": sum(step.uncached for step in bill.steps),
            "misses": {
                cause.value: {"count": misses.count, "tokens": misses.tokens, "usd": _usd(misses.pico)}
                for cause, misses in bill.misses.items()
            },
        }


def _total(parts: Sequence[Observed]) -> Observed:
    return Observed(sum(part.requests for part in parts), sum(part.pico for part in parts))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _usd(pico: int) -> float:
    return float(to_usd(pico))
