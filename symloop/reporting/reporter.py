"""The one place from which a run's events are sent."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec

from symloop import events
from symloop.budget import Balance
from symloop.cache import Miss, Notice
from symloop.logs import is_logged, log, log_event
from symloop.reporting.stream import StreamReader

P = ParamSpec("P")

Subscriber = Callable[[events.Event], object]
"""A function that is called with each event."""


class Reporter:
    """Sends one run's events, and remembers the misses and notices for its result.

    The `parent` is the reporter of the run above a sub-agent. Its subscribers and its stream hear of this run too.
    """

    def __init__(
        self,
        run_id: str,
        subscribers: Sequence[Subscriber] = (),
        *,
        reader: StreamReader | None = None,
        parent: Reporter | None = None,
    ) -> None:
        self.run_id = run_id
        self.reader = reader
        self.misses: list[Miss] = []
        self.notices: dict[str, Notice] = {}
        self._parent = parent
        self._subscribers: list[Subscriber] = list(subscribers)
        if parent:
            self._subscribers += [each for each in parent._subscribers if each not in subscribers]
        self._warned_pots: set[str] = set()

    def emit(self, kind: Callable[Concatenate[str, P], events.Event], /, *fields: P.args, **named: P.kwargs) -> None:
        """Make an event of this run and send it. Where nobody would hear of it, it is not even made."""
        if not (self._subscribers or self.reader or self._parent or is_logged(kind)):
            return
        event = kind(self.run_id, *fields, **named)
        log_event(event)
        for subscriber in self._subscribers:
            notify(subscriber, event)
        for reporter in self._with_ancestors():
            if reporter.reader:
                reporter.reader.receive(event if reporter is self else events.SubagentEvent(reporter.run_id, event))

    def notice(self, notice: Notice) -> None:
        """Say why caching does less than was asked, once for each reason."""
        if notice.code not in self.notices:
            self.notices[notice.code] = notice
            self.emit(events.CacheNotice, notice.code, notice.message)

    def missed(self, miss: Miss) -> None:
        """Say that a request read less from the cache than it should have."""
        self.misses.append(miss)
        self.emit(events.CacheMissed, miss)

    def warn(self, balance: Balance) -> None:
        """Say that a pot is nearly spent, once for each pot."""
        if balance.pot not in self._warned_pots:
            self._warned_pots.add(balance.pot)
            self.emit(events.BudgetWarning, balance)

    async def wait_for_readers(self) -> None:
        """Wait until every stream of this run has been read, so that nothing is spent for a reader that has stopped."""
        for reporter in self._with_ancestors():
            if reporter.reader:
                await reporter.reader.caught_up()

    def close_stream(self) -> None:
        """The run has ended. What follows it, such as a keep-alive, reaches only the logs and the subscribers."""
        self.reader = None

    def _with_ancestors(self) -> Iterator[Reporter]:
        reporter: Reporter | None = self
        while reporter:
            yield reporter
            reporter = reporter._parent


def notify(callback: Callable[..., object], *arguments: object) -> None:
    """Call a function that only watches. If it raises, that is logged and the work goes on."""
    try:
        callback(*arguments)
    except Exception as error:
        log("warning", "callback_failed", callback=getattr(callback, "__qualname__", ""), error=type(error).__name__)
