"""The state of one run: what applies to it, and what it has spent."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec

from symloop import events
from symloop.budget import Balance, Budget, Pot, Scope
from symloop.cache import CachePolicy, Miss, Notice, Policy
from symloop.config.settings import Settings, Subscriber
from symloop.logs import is_logged, log, log_event
from symloop.messages import Message
from symloop.money import NOTHING, Amount
from symloop.providers import Provider
from symloop.results import Outcome, Result
from symloop.runtime.compiled import CompiledAgent, Observer, Toolbox
from symloop.runtime.journal import Journal
from symloop.runtime.streaming import Consumer
from symloop.session import Session
from symloop.store import Store
from symloop.usage import Usage

P = ParamSpec("P")

WARN_AT_FRACTION = 0.8
NO_USAGE = Usage()


@dataclass(slots=True)
class Caller:
    """The tool call in which code is running. An agent that starts there is a sub-agent."""

    run: Run
    call_id: str
    is_over: bool = False
    """A task that the tool started can outlive it, and go on to work for someone else."""
    is_abandoned: bool = False
    """Cancelled or timed out. A sync tool's thread runs on, but must start no more runs."""
    blocking: set[asyncio.Task[Any]] = field(default_factory=set)
    """The runs that its thread waits for."""


CALLER: ContextVar[Caller | None] = ContextVar("symloop_caller", default=None)


@dataclass(eq=False, repr=False)
class Run:
    id: str
    compiled: CompiledAgent
    settings: Settings
    toolbox: Toolbox
    session: Session
    journal: Journal
    store: Store
    has_own_store: bool
    """False where the store only stands in for none, and so keeps no preferences and nothing learned."""
    scope: Scope
    budgets: list[tuple[Budget, Scope]]
    """Ours and every ancestor's."""
    requested_policy: CachePolicy
    policy: Policy
    providers: list[Provider]
    """The one in use, then its fallbacks."""
    deps: Any
    parent: Run | None
    subscribers: list[Subscriber]
    observer: Observer
    meters: tuple[Pot, ...] = ()
    """Pots with no limit, which total in the ledger what this run and its sub-agents are charged."""

    consumer: Consumer | None = None
    output: Any = None
    steps: int = 0
    usage: Usage = NO_USAGE
    spent: Amount = NOTHING
    uncertain: Amount = NOTHING
    balances: tuple[Balance, ...] = ()
    misses: list[Miss] = field(default_factory=list)
    notices: dict[str, Notice] = field(default_factory=dict)
    tool_errors: list[BaseException] = field(default_factory=list)
    observations: list[Any] = field(default_factory=list)
    """What the strategy has seen since its learning was last stored."""
    marked_prompt: tuple[int, Message, list[tuple[int, str]]] | None = None
    """The prompt's place in the history, the prompt, and the caller's own markers on it."""
    claim: object = None
    """Keeps the run's pots in the memory store."""
    running_calls: set[str] = field(default_factory=set)
    """Tool calls that have started and have no result."""
    has_given_up_compacting: bool = False
    is_approved: bool = False
    """The open calls were approved just now. Never stored, so that a yes cannot outlive a crash and count twice."""
    loop: asyncio.AbstractEventLoop | None = field(default_factory=asyncio.get_running_loop)
    """None once the run has ended."""
    _counts: Counter[Hashable] = field(default_factory=Counter)

    def lineage(self) -> list[Run]:
        return [self, *self.parent.lineage()] if self.parent else [self]

    def pots(self) -> tuple[Pot, ...]:
        now = self.settings.clock.now()
        return (*[budget.pot(scope, now) for budget, scope in self.budgets], *self.meters)

    def allows(self, what: Hashable, times: int) -> bool:
        """Count one more of something, and tell whether that is still within `times` for this run."""
        self._counts[what] += 1
        return self._counts[what] <= times

    def charge(self, usage: Usage | None, spent: Amount, uncertain: Amount) -> None:
        for run in self.lineage():
            run.usage = run.usage + usage if usage else run.usage
            run.spent, run.uncertain = run.spent.plus(spent), run.uncertain.plus(uncertain)

    def warn(self, balance: Balance) -> None:
        if self.allows(("warning", balance.pot), 1):
            self.emit(events.BudgetWarning, balance)

    def emit(self, kind: Callable[Concatenate[str, P], events.Event], *fields: P.args, **named: P.kwargs) -> None:
        """Make an event of this run, if anyone would hear of it."""
        if not (self.subscribers or self.consumer or self.parent or is_logged(kind)):
            return
        event = kind(self.id, *fields, **named)
        log_event(event)
        for subscriber in self.subscribers:
            notify(subscriber, event)
        if self.consumer:
            self.consumer.receive(event)
        if self.parent:
            for ancestor in self.parent.lineage():
                if ancestor.consumer:
                    ancestor.consumer.receive(events.SubagentEvent(ancestor.id, event))

    async def wait_for_consumer(self) -> None:
        """Nothing is paid for, and no tool runs, for a consumer that has stopped reading."""
        for run in self.lineage():
            if run.consumer and run.loop is self.loop:
                await run.consumer.caught_up()

    def result(self, outcome: Outcome) -> Result:
        return Result(
            self.output,
            outcome,
            self.spent.usd,
            self.uncertain.usd,
            self.usage,
            self.session,
            self.steps,
            self.policy,
            tuple(self.misses),
            self.session.approvals,
            tuple(self.tool_errors),
            tuple(self.notices.values()),
        )


def notify(callback: Callable[..., object], *arguments: object) -> None:
    """Watching a run must not break it."""
    try:
        callback(*arguments)
    except Exception as error:
        log("warning", "callback_failed", callback=getattr(callback, "__qualname__", ""), error=type(error).__name__)
