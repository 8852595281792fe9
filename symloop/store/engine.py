"""What each kind of store provides, so that the logic above it is written once.

A store is a map of small rows, the ledger's entries and the sessions' records. Logic is a plain function of a
`Transaction`. It decides before it writes, for what it wrote before raising is kept, and it may be run again.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, TypeVar
from weakref import WeakSet

from symloop.store.chain import LedgerEntry
from symloop.store.line import Lines, Turn

T = TypeVar("T")
Row = TypeVar("Row", bound=tuple[Any, ...])
Retry = Literal["briefly", "until done", "unless it may have committed"]

LAST_POSITION = 2**63 - 1


class Transaction(ABC):
    now: float
    """Seconds since the epoch, by the clock that all of the store's writers share."""
    writer: str
    """This process, as holds and leases name it."""
    shared: bool
    """Whether other processes can use the store."""

    @abstractmethod
    def get(self, key: str, kind: type[Row]) -> Row | None: ...

    @abstractmethod
    def put(self, key: str, row: tuple[Any, ...] | None) -> None:
        """Write a row, or delete it with None."""

    @abstractmethod
    def scan(self, prefix: str, kind: type[Row], after: str = "", containing: str = "") -> Iterator[tuple[str, Row]]:
        """Rows in the order of their keys."""

    @abstractmethod
    def newest(self, prefix: str, kind: type[Row], limit: int, offset: int) -> list[Row]:
        """Rows by their `updated_at`, the latest first."""

    @abstractmethod
    def sign(self, entry: dict[str, Any]) -> None:
        """Add an entry to this writer's chain."""

    @abstractmethod
    def entries(self, after: int, before: int, limit: int, newest_first: bool) -> list[LedgerEntry]: ...

    @abstractmethod
    def add_records(self, uid: str, at: int, records: Sequence[bytes]) -> None: ...

    @abstractmethod
    def records(self, uid: str, start: int) -> list[bytes]: ...

    @abstractmethod
    def drop_records(self, uid: str) -> None: ...

    @abstractmethod
    def is_alive(self, writer: str) -> bool: ...


class Snapshot(NamedTuple):
    """The store at one moment, for an audit."""

    tx: Transaction
    gapless: bool
    """Whether positions run on without gaps when nothing was removed."""
    forgetful: bool = False
    """Whether old entries and finished pots are dropped by design."""


class Engine(ABC):
    durable: bool

    def __init__(self) -> None:
        self._start_afresh()
        _engines.add(self)

    @abstractmethod
    def _run(
        self,
        work: Callable[[Transaction], T],
        locks: Sequence[str] = (),
        reads: Sequence[str] = (),
        retry: Retry = "briefly",
    ) -> Awaitable[T]:
        """Run `work` and commit it. A cancellation is raised only once that has succeeded or failed.

        Work that writes names the `locks` that keep others out. `reads` are rows worth fetching in advance.
        """

    @abstractmethod
    def _run_later(self, work: Callable[[Transaction], object], locks: Sequence[str]) -> None:
        """Run `work` with nobody waiting, as often as it takes."""

    @abstractmethod
    def _snapshot(self) -> AbstractContextManager[Snapshot]:
        """Blocks, but keeps no writer waiting."""

    def _leave(self, turn: Turn) -> None:
        turn.leave()
        if turn.has_tickets:
            self._run_later(turn.hand_on, turn.keys)

    def _start_afresh(self) -> None:
        """Set up all that belongs to one process. A forked child calls this again."""
        self._writer = os.urandom(8).hex()
        self._lines = Lines()

    @abstractmethod
    def _pause(self) -> None:
        """Reach a state that a fork can copy, and stay in it."""

    @abstractmethod
    def _resume(self) -> None: ...


_engines: WeakSet[Engine] = WeakSet()
_paused: list[Engine] = []


def _before_fork() -> None:
    for engine in sorted(_engines, key=id):
        engine._pause()
        _paused.append(engine)


def _after_fork(in_child: bool) -> None:
    paused, _paused[:] = list(_paused), []
    for engine in paused:
        if in_child:
            engine._start_afresh()
        else:
            engine._resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
