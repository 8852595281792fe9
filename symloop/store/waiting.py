"""First come, first served, for a pot or a session.

Waiters queue in their own process. Only the first of each queue asks the store again, and keeps a ticket there for
other processes to respect. Tickets lapse, so a stopped process holds nobody up. All waiters are in one order of
arrival, so those who wait for several pots never wait for each other in a circle.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import threading
import time
from bisect import insort
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import attrgetter

from symloop.store.backends.backend import Backend, Transaction
from symloop.store.rows import TICKETS, TicketsRow

TICKET_LIFE_S = 2.0
FIRST_POLL_S, LONGEST_POLL_S = 0.005, 0.2

_arrivals = itertools.count()


class Queues:
    """This process's waiters on one backend, by the key of what they wait for."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._start_in_process()

    def new_waiter(self) -> Waiter:
        """A waiter for the running task. It is in no queue yet, and must `leave` when it is done."""
        if self._writer != self._backend.writer:  # This is a forked child, and the waiters were its parent's.
            self._start_in_process()
        return Waiter(self, self._backend)

    def first(self, key: str, but: Waiter | None = None) -> Waiter | None:
        """The waiter that has waited longest for this key."""
        if key not in self.by_key:
            return None
        with self._lock:
            waiting = (waiter for waiter in self.by_key.get(key, ()) if not waiter.loop.is_closed())
            return next((waiter for waiter in waiting if waiter is not but), None)

    def wake(self, keys: Iterable[str]) -> None:
        """Have the first in each of these queues ask again."""
        for key in keys:
            if waiter := self.first(key):
                waiter.wake()

    def add(self, waiter: Waiter, keys: Sequence[str]) -> None:
        """Put a waiter in those of these queues that it is not in yet."""
        with self._lock:
            for key in keys:
                # A cancelled caller can leave while its transaction is still running.
                if key not in waiter.keys and not waiter.has_left:
                    waiter.keys.append(key)
                    insort(self.by_key.setdefault(key, []), waiter, key=attrgetter("place"))

    def remove(self, waiter: Waiter) -> None:
        """Take a waiter out of all its queues, and wake those who were behind it."""
        with self._lock:
            for key in waiter.keys:
                self.by_key[key].remove(waiter)
                if not self.by_key[key]:
                    del self.by_key[key]
        self.wake(waiter.keys)

    def _start_in_process(self) -> None:
        self._writer = self._backend.writer
        self._lock = threading.Lock()
        self.by_key: dict[str, list[Waiter]] = {}


class Waiter:
    """One caller's place in every queue that it has had to join."""

    def __init__(self, queues: Queues, backend: Backend) -> None:
        self.keys: list[str] = []
        self.loop = asyncio.get_running_loop()
        self.place: tuple[float, int] = (0.0, -1)
        """When it first asked, and a number that orders those who asked at the same time."""
        self.has_left = False
        self._queues = queues
        self._backend = backend
        self._has_tickets = False
        self._poll_s = FIRST_POLL_S

    def is_behind(self, tx: Transaction, key: str) -> bool:
        """Whether someone in any process has waited longer for this key."""
        if self.place[1] < 0:
            self.place = (tx.now, next(_arrivals))
        first = self._queues.first(key)
        if first and first.place < self.place:
            return True
        tickets = tx.get(TICKETS + key, TicketsRow) if tx.shared else None
        return tickets is not None and any(
            (ticket["arrived_at"], writer) < (self.place[0], tx.writer)
            for writer, ticket in tickets.by_writer.items()
            if writer != tx.writer and ticket["lapses_at"] > tx.now
        )

    def join(self, tx: Transaction, keys: Sequence[str]) -> None:
        """Join these queues. Doing so inside the transaction that found no room means that no wake-up is missed."""
        if not self.keys:
            self._woken = asyncio.Event()
        self._queues.add(self, keys)
        if tx.shared:
            self._has_tickets = True
            self._post_tickets(tx, but=None)

    def pass_tickets_on(self, tx: Transaction) -> None:
        """Give this process's tickets to the waiters that are next."""
        if self._has_tickets:
            self._post_tickets(tx, but=self)
            self._has_tickets = False

    def leave(self) -> None:
        """Leave every queue, for good."""
        self.has_left = True
        self._queues.remove(self)
        if self._has_tickets:
            self._backend.run_later(self.pass_tickets_on, locks=self.keys, until_done=False)

    def wake(self) -> None:
        """End `wait`. Any thread may call this."""
        with suppress(RuntimeError):  # Its loop has closed.
            self.loop.call_soon_threadsafe(self._woken.set)

    async def wait(self, at_most_s: float = math.inf) -> None:
        """Wait until it is worth asking again. Nothing tells us of other processes, so the first in a queue polls."""
        deadline = time.monotonic() + at_most_s
        while not self._woken.is_set() and (left_s := deadline - time.monotonic()) > 0:
            is_first = all(self._queues.first(key) is self for key in self.keys)
            # The others check now and then, in case the first one's event loop was closed before it could wake them.
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left_s, self._poll_s if is_first else TICKET_LIFE_S)):
                    await self._woken.wait()
            if is_first:
                self._poll_s = min(self._poll_s * 1.5, LONGEST_POLL_S)
                break
        self._woken.clear()

    def _post_tickets(self, tx: Transaction, but: Waiter | None) -> None:
        for key in self.keys:
            row = tx.get(TICKETS + key, TicketsRow)
            posted = row.by_writer if row else {}
            tickets = {writer: ticket for writer, ticket in posted.items() if ticket["lapses_at"] > tx.now}
            ours = tickets.pop(tx.writer, None)
            if first := self._queues.first(key, but):
                arrived_at = first.place[0]
                if not (ours and ours["arrived_at"] == arrived_at and ours["lapses_at"] > tx.now + TICKET_LIFE_S / 2):
                    ours = {"arrived_at": arrived_at, "lapses_at": tx.now + TICKET_LIFE_S}
                tickets[tx.writer] = ours
            if tickets and tickets != posted:
                tx.put(TICKETS + key, TicketsRow(tickets))
            elif posted and not tickets:
                tx.delete(TICKETS + key, TicketsRow)
