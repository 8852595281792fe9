"""What each kind of database provides, so that the logic above it is written once.

A backend keeps a map of small rows, the ledger's entries, the sessions' records and the totals of the spend report.
The logic above it is *work*: a plain function of a `Transaction`. Work decides before it writes, because what it wrote
before raising is kept. It may run on any thread, and may run again if its commit fails.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

from symloop.budget import Pot
from symloop.store.rows import Row
from symloop.store.signing.chain import LedgerEntry

T = TypeVar("T")
Work = Callable[["Transaction"], T]

LAST_POSITION = 2**63 - 1


class SpendKey(NamedTuple):
    """One line of the spend totals: the calls of one day whose label `name` had this `value`. Texts are escaped."""

    name: str
    user: str
    """Whose calls are counted, or "" for everyone's."""
    value: str
    day: str


class Figures(NamedTuple):
    """What is added up for each `SpendKey`."""

    calls: int = 0
    unpriced_calls: int = 0
    spent_pico: int = 0
    spent_tokens: int = 0
    uncertain_pico: int = 0
    uncertain_tokens: int = 0
    saved_pico: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    def plus(self, other: Figures) -> Figures:
        """The two together."""
        return Figures._make(map(int.__add__, self, other))


class Transaction(ABC):
    """The store as one piece of work sees it. Its writes are committed together."""

    now: float
    """Seconds since the epoch, by the clock that all of the store's writers share."""
    writer: str
    """This process, as holds and leases name it."""
    shared: bool
    """Whether other processes can use the store."""

    @abstractmethod
    def get(self, key: str, kind: type[Row]) -> Row | None:
        """The row with this key, if there is one."""

    @abstractmethod
    def put(self, key: str, row: tuple[Any, ...]) -> None:
        """Write a row."""

    @abstractmethod
    def delete(self, key: str, kind: type[Row]) -> None:
        """Delete a row, if it is there."""

    @abstractmethod
    def scan(
        self,
        prefix: str,
        kind: type[Row],
        *,
        after: str = "",
        containing: str = "",
        window: str | None = None,
        updated_before: float | None = None,
    ) -> Iterator[tuple[str, Row]]:
        """The rows whose keys start with `prefix`, come `after` a key and are `containing` a text, in key order.

        `window` keeps the pots of one day or month, or with "" those that have no period. `updated_before` keeps the
        sessions that were last written before a time.
        """

    @abstractmethod
    def newest(self, prefix: str, kind: type[Row], *, limit: int, offset: int) -> list[Row]:
        """A page of rows by their `updated_at`, the latest first."""

    @abstractmethod
    def measure(self, prefix: str, kind: type[Row]) -> tuple[int, int]:
        """The number of rows under a prefix, and the sum of their `size_bytes`."""

    @abstractmethod
    def sign(self, entry: dict[str, Any]) -> None:
        """Add an entry to this writer's chain. The caller must not change it afterwards."""

    @abstractmethod
    def entries(self, *, after: int, before: int, limit: int, newest_first: bool = False) -> list[LedgerEntry]:
        """A page of the entries between two positions."""

    @abstractmethod
    def add_records(self, uid: str, at: int, records: Sequence[bytes]) -> None:
        """Add records to a session, from position `at`."""

    @abstractmethod
    def records(self, uid: str, start: int) -> list[bytes]:
        """A session's records from position `start`."""

    @abstractmethod
    def drop_records(self, uid: str) -> None:
        """Delete all of a session's records."""

    @abstractmethod
    def add_spend(self, changes: Mapping[SpendKey, Figures]) -> None:
        """Add to the spend totals."""

    @abstractmethod
    def sum_spend(self, name: str, *, user: str, days: tuple[str, str], group_by: str) -> dict[str, Figures]:
        """The totals of one label and user from the first of `days` to the last, by their "value" or "day"."""

    @abstractmethod
    def is_alive(self, writer: str) -> bool:
        """Whether the process that wrote under this name may still be running."""


class Snapshot(NamedTuple):
    """The store at one moment, for an audit."""

    tx: Transaction
    gapless: bool
    """Whether positions run on without gaps when nothing was removed."""
    forgetful: bool = False
    """Whether old entries and finished pots are dropped by design."""


class Backend(ABC):
    """One database. Any thread and any event loop may use it, and so may a forked child."""

    durable: bool
    """Whether it outlives the process."""
    where: str
    """The database, in words that hold no password."""

    def __init__(self) -> None:
        self.start_in_process()
        _backends.add(self)

    @abstractmethod
    async def run(
        self, work: Work[T], *, locks: Sequence[str] = (), reads: Sequence[str] = (), repeatable: bool = True
    ) -> T:
        """Run `work` and commit it, or raise `StoreError` if the database stays unusable for a short while.

        Work that writes names the `locks` that keep others out. `reads` are rows worth fetching in advance. Work that
        is not `repeatable` is not run again after a commit whose outcome is unknown. If the caller is cancelled, the
        work may still be committed.
        """

    @abstractmethod
    async def save(
        self,
        work: Work[T],
        *,
        locks: Sequence[str],
        reads: Sequence[str] = (),
        fallback: Work[object] | None = None,
        wait_out_failure: bool = True,
    ) -> T | None:
        """Run work that must not be lost, through any outage, after all earlier saves that share a lock with it.

        It goes on in the background if its caller is cancelled, or is told of an outage because `wait_out_failure` is
        false. A task that is already being cancelled gets None if the work takes long. If the database refuses the
        work for good, the caller gets `StoreError`, and `fallback` is saved in its place.
        """

    @abstractmethod
    def run_later(self, work: Work[object], *, locks: Sequence[str], until_done: bool = True) -> None:
        """Run `work` with nobody waiting for it."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[Snapshot]:
        """The store at one moment. This blocks the thread, but keeps no writer waiting."""

    @abstractmethod
    def trusted_keys(self) -> set[str]:
        """The public keys that an audit trusts unless it is given others."""

    @abstractmethod
    async def rotate_key(self) -> str:
        """Sign with a new key from now on, and return its public key."""

    @abstractmethod
    async def close(self) -> None:
        """Finish what is queued and let go of threads and connections."""

    async def erase_deleted(self) -> None:  # noqa: B027
        """Remove what the database's own files still hold of deleted text, where that can be done."""

    def track(self, pots: Sequence[Pot]) -> None:  # noqa: B027
        """Note that these pots are in use. Only a backend that drops finished pots needs to know."""

    def forget_with(self, owner: object, key_part: str) -> None:  # noqa: B027
        """Allow the pots whose keys have this part to be dropped once `owner` is garbage collected."""

    def start_in_process(self) -> None:
        """Set up all that belongs to one process. A forked child calls this again."""
        self.writer = os.urandom(8).hex()

    @abstractmethod
    def pause_for_fork(self) -> None:
        """Reach a state that a fork can copy, and stay in it."""

    @abstractmethod
    def resume_after_fork(self) -> None:
        """Undo `pause_for_fork`, in the parent."""


_backends: WeakSet[Backend] = WeakSet()
_paused: list[Backend] = []


def _before_fork() -> None:
    for backend in sorted(_backends, key=id):
        backend.pause_for_fork()
        _paused.append(backend)


def _after_fork(in_child: bool) -> None:
    paused, _paused[:] = list(_paused), []
    for backend in paused:
        if in_child:
            backend.start_in_process()
        else:
            backend.resume_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
