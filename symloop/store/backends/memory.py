"""The backend that writes no file. It signs with a throw-away key, and its size is bounded.

It keeps the latest entries, uncertain holds and spend totals only. A pot that belongs to a run, a session or a `Budget`
object is dropped when that object is garbage collected, because nothing could be charged to it again.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from symloop.budget import Balance, Pot
from symloop.store.backends.backend import Backend, Snapshot, T, Work
from symloop.store.backends.memory_tables import MemoryTables
from symloop.store.rows import POT


class MemoryBackend(Backend):
    """Runs work at once, on the caller's thread, under one lock."""

    durable = False
    where = "memory"

    def __init__(self) -> None:
        self._tables = MemoryTables()
        # A key part, such as `run=...` or `object=...`, ties pots to the objects in this process that own them.
        self._pots_by_key_part: dict[str, set[str]] = {}
        self._live_owners: Counter[str] = Counter()
        self._collected: deque[str] = deque()
        super().__init__()

    @property
    def session_bytes(self) -> int:
        """The memory that all sessions take."""
        return self._tables.session_bytes

    async def run(
        self, work: Work[T], *, locks: Sequence[str] = (), reads: Sequence[str] = (), repeatable: bool = True
    ) -> T:
        return self._run_now(work)

    async def save(
        self,
        work: Work[T],
        *,
        locks: Sequence[str],
        reads: Sequence[str] = (),
        fallback: Work[object] | None = None,
        wait_out_failure: bool = True,
    ) -> T:
        return self._run_now(work)

    def run_later(self, work: Work[object], *, locks: Sequence[str], until_done: bool = True) -> None:
        self._run_now(work)

    @contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        with self._lock:
            tables = self._tables.copy_for_audit()
        yield Snapshot(tables, gapless=True, forgetful=True)

    def trusted_keys(self) -> set[str]:
        with self._lock:
            return self._tables.ledger.public_keys()

    async def rotate_key(self) -> str:
        with self._lock:
            return self._tables.ledger.rotate_key()

    async def close(self) -> None:
        pass

    def track(self, pots: Sequence[Pot]) -> None:
        with self._lock:
            for pot in pots:
                if pot.budget is None:
                    continue
                if "object=" in pot.key:
                    key_part = f"object={pot.budget.id}"
                    if key_part not in self._live_owners:
                        self.forget_with(pot.budget, key_part)
                elif pot.budget.per in ("run", "session"):
                    key_part = pot.key.partition("/")[0]
                else:
                    continue
                self._pots_by_key_part.setdefault(key_part, set()).add(pot.key)

    def forget_with(self, owner: object, key_part: str) -> None:
        with self._lock:
            self._live_owners[key_part] += 1
            # The collector can run in the middle of a transaction, so it only notes the part for the next one.
            weakref.finalize(owner, self._collected.append, key_part)

    def start_in_process(self) -> None:
        super().start_in_process()
        self._lock = threading.RLock()
        self._tables.writer = self.writer

    def pause_for_fork(self) -> None:
        self._lock.acquire()

    def resume_after_fork(self) -> None:
        self._lock.release()

    def _run_now(self, work: Work[T]) -> T:
        with self._lock:
            if self._collected:
                self._drop_ownerless_pots()
            self._tables.now = time.time()
            return work(self._tables)

    def _drop_ownerless_pots(self) -> None:
        while self._collected:
            key_part = self._collected.popleft()
            self._live_owners[key_part] -= 1
            if not self._live_owners[key_part]:
                del self._live_owners[key_part]
                for key in self._pots_by_key_part.pop(key_part, ()):
                    self._tables.delete(POT + key, Balance)
