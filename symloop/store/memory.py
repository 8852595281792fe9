"""The store that writes no file. It signs with a throw-away key, and does not grow with finished runs."""

from __future__ import annotations

import copy
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import attrgetter
from typing import Any

from symloop.budget import Hold, HoldRequest
from symloop.budget.pot_keys import escape
from symloop.store.base import Store
from symloop.store.chain import Chain, LedgerEntry, public_key
from symloop.store.engine import Retry, Row, Snapshot, T, Transaction
from symloop.store.keys import new_key
from symloop.store.postings import POT, UNCERTAIN
from symloop.store.sessions import Append

ENTRIES_KEPT = 2000
UNCERTAIN_HOLDS_KEPT = 1000


class MemoryStore(Store):
    durable = False

    def __init__(self) -> None:
        self._tx = _Tables()
        # A tag is the part of a pot's key that ties it to something in this process: `run=...` or `object=...`.
        self._pots_by_tag: dict[str, set[str]] = {}
        self._owners: Counter[str] = Counter()
        self._collected: deque[str] = deque()
        super().__init__()

    async def reserve(self, ask: HoldRequest, log: Append | None = None) -> Hold:
        hold = await super().reserve(ask, log)
        with self._lock:
            for pot in hold.pots:
                if "object=" in pot.key:
                    tag = f"object={pot.budget.id}"
                    if tag not in self._owners:
                        self._watch(pot.budget, tag)
                elif pot.budget.per in ("run", "session"):
                    tag = pot.key.partition("/")[0]
                else:
                    continue
                self._pots_by_tag.setdefault(tag, set()).add(pot.key)
        return hold

    def forget_with(self, owner: object, *, run: str | None = None, session: str | None = None) -> None:
        with self._lock:
            for per, scope_id in (("run", run), ("session", session)):
                if scope_id is not None:
                    self._watch(owner, f"{per}={escape(scope_id)}")

    async def rotate_key(self) -> str:
        with self._lock:
            return public_key(self._tx.start_chain().key)

    async def close(self) -> None:
        pass

    def _watch(self, owner: object, tag: str) -> None:
        self._owners[tag] += 1
        # The collector can strike while this thread has the lock, so it only leaves a note.
        weakref.finalize(owner, self._collected.append, tag)

    def _forget_collected(self) -> None:
        while self._collected:
            tag = self._collected.popleft()
            self._owners[tag] -= 1
            if not self._owners[tag]:
                del self._owners[tag]
                for key in self._pots_by_tag.pop(tag, ()):
                    self._tx.put(POT + key, None)

    def _run_now(self, work: Callable[[Transaction], T]) -> T:
        with self._lock:
            if self._collected:
                self._forget_collected()
            self._tx.now = time.time()
            return work(self._tx)

    async def _run(
        self,
        work: Callable[[Transaction], T],
        locks: Sequence[str] = (),
        reads: Sequence[str] = (),
        retry: Retry = "briefly",
    ) -> T:
        return self._run_now(work)

    def _run_later(self, work: Callable[[Transaction], object], locks: Sequence[str]) -> None:
        self._run_now(work)

    @contextmanager
    def _snapshot(self) -> Iterator[Snapshot]:
        with self._lock:
            tx = copy.copy(self._tx)
            tx.rows, tx.tail = tx.rows.copy(), tx.tail.copy()
        yield Snapshot(tx, gapless=True, forgetful=True)

    def _trusted_keys(self) -> set[str]:
        return set(self._tx.public_keys)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._lock = threading.RLock()
        self._tx.writer = self._writer

    def _pause(self) -> None:
        self._lock.acquire()

    def _resume(self) -> None:
        self._lock.release()


class _Tables(Transaction):
    shared = False

    def __init__(self) -> None:
        self.rows: dict[str, Any] = {}
        self.tail: deque[LedgerEntry] = deque(maxlen=ENTRIES_KEPT)
        self.public_keys: list[str] = []
        self._chain: Chain | None = None
        self._records: dict[str, list[bytes]] = {}
        self._uncertain: deque[str] = deque()

    def start_chain(self) -> Chain:
        self._chain = Chain(new_key())
        self.public_keys.append(public_key(self._chain.key))
        return self._chain

    def get(self, key: str, kind: type[Row]) -> Row | None:
        return self.rows.get(key)

    def put(self, key: str, row: tuple[Any, ...] | None) -> None:
        if row is None:
            self.rows.pop(key, None)
            return
        self.rows[key] = row
        if key.startswith(UNCERTAIN):
            self._uncertain.append(key)
            if len(self._uncertain) > UNCERTAIN_HOLDS_KEPT:
                self.rows.pop(self._uncertain.popleft(), None)  # It stays charged, but can no longer be corrected.

    def scan(self, prefix: str, kind: type[Row], after: str = "", containing: str = "") -> Iterator[tuple[str, Row]]:
        keys = sorted(key for key in self.rows if key.startswith(prefix) and key > after and containing in key)
        return ((key, self.rows[key]) for key in keys)

    def newest(self, prefix: str, kind: type[Row], limit: int, offset: int) -> list[Row]:
        rows = sorted((row for _, row in self.scan(prefix, kind)), key=attrgetter("updated_at"), reverse=True)
        return rows[offset : offset + limit]

    def sign(self, entry: dict[str, Any]) -> None:
        body, signature = (self._chain or self.start_chain()).sign(entry, self.now)
        self.tail.append(LedgerEntry(self.tail[-1].position + 1 if self.tail else 1, body, signature))

    def entries(self, after: int, before: int, limit: int, newest_first: bool) -> list[LedgerEntry]:
        ordered = reversed(self.tail) if newest_first else self.tail
        return list(islice((entry for entry in ordered if after < entry.position < before), limit))

    def add_records(self, uid: str, at: int, records: Sequence[bytes]) -> None:
        self._records.setdefault(uid, []).extend(records)

    def records(self, uid: str, start: int) -> list[bytes]:
        return self._records.get(uid, [])[start:]

    def drop_records(self, uid: str) -> None:
        self._records.pop(uid, None)

    def is_alive(self, writer: str) -> bool:
        return writer == self.writer
