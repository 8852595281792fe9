"""First come, first served, for a pot or a session.

Waiters stand in line in their own process. Only the first of each line asks the store again, and keeps a ticket
there for other processes to respect. Tickets lapse, so a stopped process holds nobody up. All waiters are in one
order of arrival, so those who wait for several pots never wait for each other in a circle.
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
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from symloop.store.engine import Transaction

TICKET_LIFE_S = 2.0
FIRST_POLL_S, LONGEST_POLL_S = 0.005, 0.2

_arrivals = itertools.count()


class Tickets(NamedTuple):
    by_writer: dict[str, tuple[float, float]]
    """When each process's first waiter arrived, and when its ticket lapses."""


def tickets_key(key: str) -> str:
    return f"line/{key}"


class Lines:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_key: dict[str, list[Turn]] = {}

    def first(self, key: str, but: Turn | None = None) -> Turn | None:
        if key not in self.by_key:
            return None
        with self.lock:
            waiting = (turn for turn in self.by_key.get(key, ()) if not turn.loop.is_closed())
            return next((turn for turn in waiting if turn is not but), None)

    def wake(self, keys: Iterable[str]) -> None:
        for key in keys:
            if turn := self.first(key):
                turn.wake()


class Turn:
    """One caller's place in every line that it has had to join."""

    def __init__(self, lines: Lines) -> None:
        self.keys: list[str] = []
        self.has_tickets = False
        self._lines = lines
        self._place: tuple[float, int] = (0.0, -1)
        self._poll_s = FIRST_POLL_S

    def is_behind(self, tx: Transaction, key: str) -> bool:
        if self._place[1] < 0:
            self._place = (tx.now, next(_arrivals))
        first = self._lines.first(key)
        if first and first._place < self._place:
            return True
        tickets = tx.get(tickets_key(key), Tickets) if tx.shared else None
        return tickets is not None and any(
            writer != tx.writer and lapses > tx.now and (arrived, writer) < (self._place[0], tx.writer)
            for writer, (arrived, lapses) in tickets.by_writer.items()
        )

    def join(self, tx: Transaction, keys: Sequence[str], loop: asyncio.AbstractEventLoop) -> None:
        """Joining inside the transaction that found no room means that no wake-up is missed."""
        if not self.keys:
            self.loop, self._woken = loop, asyncio.Event()
        with self._lines.lock:
            for key in keys:
                if key not in self.keys:
                    self.keys.append(key)
                    insort(self._lines.by_key.setdefault(key, []), self, key=lambda turn: turn._place)
        if tx.shared:
            self.has_tickets = True
            self._post_tickets(tx, but=None)

    def hand_on(self, tx: Transaction) -> None:
        """Give this turn's tickets to those next in line."""
        if self.has_tickets:
            self._post_tickets(tx, but=self)
            self.has_tickets = False

    def leave(self) -> None:
        if not self.keys:
            return
        with self._lines.lock:
            for key in self.keys:
                self._lines.by_key[key].remove(self)
                if not self._lines.by_key[key]:
                    del self._lines.by_key[key]
        self._lines.wake(self.keys)

    def wake(self) -> None:
        with suppress(RuntimeError):  # Its loop has closed.
            self.loop.call_soon_threadsafe(self._woken.set)

    async def wait(self, at_most_s: float = math.inf) -> None:
        """Until it is worth asking again. Nothing tells us of other processes, so the first in line polls."""
        deadline = time.monotonic() + at_most_s
        while not self._woken.is_set() and (left_s := deadline - time.monotonic()) > 0:
            is_first = all(self._lines.first(key) is self for key in self.keys)
            # The others look up now and then, in case the first went with its event loop and woke nobody.
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left_s, self._poll_s if is_first else TICKET_LIFE_S)):
                    await self._woken.wait()
            if is_first:
                self._poll_s = min(self._poll_s * 1.5, LONGEST_POLL_S)
                break
        self._woken.clear()

    def _post_tickets(self, tx: Transaction, but: Turn | None) -> None:
        for key in self.keys:
            row = tx.get(tickets_key(key), Tickets)
            posted = row.by_writer if row else {}
            tickets = {writer: ticket for writer, ticket in posted.items() if ticket[1] > tx.now}
            ours = tickets.pop(tx.writer, None)
            if first := self._lines.first(key, but):
                fresh = ours and ours[0] == first._place[0] and ours[1] > tx.now + TICKET_LIFE_S / 2
                tickets[tx.writer] = ours if ours and fresh else (first._place[0], tx.now + TICKET_LIFE_S)
            if tickets != posted:
                tx.put(tickets_key(key), Tickets(tickets) if tickets else None)
