"""A job's requests on their way into the providers' queues: gathered, made into batches, and found again."""

from __future__ import annotations

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from symloop.bulk.activity import Activity, cancel_all
from symloop.bulk.batch import Batch
from symloop.bulk.experience import Experience
from symloop.bulk.ticket import Ticket, lost
from symloop.errors import ConfigError, ProviderError
from symloop.metering.settlement import settlement_after
from symloop.providers.tiers import QUEUE_IS_FULL, QueuedTier, Tier, not_run
from symloop.store import Store

# A job that is never at rest still submits what it has gathered.
_LONGEST_GATHERING_S = 60
# A batch is submitted at this size, far below the providers' limits, since its bytes are copied on their way out.
_FULL_BATCH_BYTES = 16_000_000
# For the id and the rest of the JSON around each request.
_WRAPPING_BYTES = 200
_WINDING_DOWN_S = 5


class _Gathered(NamedTuple):
    ticket: Ticket
    headers: Mapping[str, str]
    give_up_at: float


@dataclass(slots=True)
class _Queue:
    gathered: deque[_Gathered] = field(default_factory=deque)
    new_bytes: int = 0
    """Gathered since the last attempt to submit."""
    submitted: int = 0
    most_submitted: float = math.inf
    """Falls when the provider says that its queue for this account is full."""


class Queues:
    """All of one job's batches."""

    def __init__(
        self, *, store: Store, activity: Activity, experience: Experience, receipts_key: tuple[str, ...], is_named: bool
    ) -> None:
        self._store, self._activity, self._experience, self._is_named = store, activity, experience, is_named
        self._receipts_key = receipts_key
        self._new_batch = partial(
            Batch, store=store, activity=activity, receipts_key=receipts_key, outlives_process=is_named
        )
        self._queues: defaultdict[QueuedTier, _Queue] = defaultdict(_Queue)
        self._batches: dict[asyncio.Task[None], Batch] = {}
        self._unclaimed: dict[str | None, Ticket] = {}
        self._gathering: asyncio.Future[None] | None = None
        self._is_closed = False
        self.all_claimed = asyncio.Event()
        """Set once each request that an earlier start submitted has found its run, or never will."""
        self.all_claimed.set()

    def add(self, ticket: Ticket, headers: Mapping[str, str], give_up_at: float) -> None:
        """Have a request submitted with the next batch."""
        queue = self._queues[ticket.tier]
        queue.gathered.append(_Gathered(ticket, headers, give_up_at))
        queue.new_bytes += len(ticket.body)
        if len(queue.gathered) >= ticket.tier.max_requests or queue.new_bytes >= _FULL_BATCH_BYTES:
            self.submit_gathered()
        elif self._gathering is None or self._gathering.done():
            self._gathering = self._activity.timer(self._activity.clock.now() + _LONGEST_GATHERING_S)
            self._gathering.add_done_callback(lambda timer: timer.cancelled() or self.submit_gathered())

    def submit_gathered(self) -> bool:
        """Submit as much as the providers will take, and say whether that was anything."""
        if self._gathering:
            self._gathering.cancel()
        before = len(self._batches)
        for tier, queue in self._queues.items():
            queue.new_bytes = 0
            while not self._is_closed and (taken := _next_batch(tier, queue)):
                tickets, until = [each.ticket for each in taken], min(each.give_up_at for each in taken)
                self._start(self._new_batch(tier=tier, tickets=tickets, give_up_at=until, headers=taken[0].headers))
        return len(self._batches) > before

    async def adopt(self, tiers: Iterable[Tier], give_up_at: float | None) -> None:
        """Go on with the batches that earlier starts of the job left. Without `give_up_at`, each keeps its own."""
        by_name = {(tier.provider.model.name, tier.name): tier for tier in tiers if isinstance(tier, QueuedTier)}
        for key, receipt, holds, _ in await self._store.adopt_receipts(self._receipts_key):
            if not holds:
                await self._store.drop_receipt(key)
                continue
            if (tier := by_name.get((receipt["model"], receipt["tier"]))) is None:
                raise ConfigError(f"The job has a batch at {receipt['model']}. Add that model to collect it.")
            tickets = [Ticket(tier=tier, hold=hold, **receipt["requests"][hold.id]) for hold in holds]
            self._unclaimed |= {ticket.session_id: ticket for ticket in tickets}
            self.all_claimed.clear()
            until = receipt["give_up_at"] if give_up_at is None else give_up_at
            self._start(self._new_batch(tier=tier, tickets=tickets, give_up_at=until, label=key[-1], receipt=receipt))

    def claim(self, session_id: str) -> Ticket | None:
        """The request that an earlier start of the job submitted for this session, if there is one."""
        ticket = self._unclaimed.pop(session_id, None)
        if not self._unclaimed:
            self.all_claimed.set()
        return ticket

    def end_claims(self) -> None:
        """The inputs are all read, so the remaining requests were for inputs that have changed or gone."""
        for ticket in self._unclaimed.values():
            ticket.release(has_ended=False)
        self._unclaimed.clear()
        self.all_claimed.set()
        for batch in self._batches.values():
            if all(ticket.released.done() for ticket in batch.tickets):
                batch.hurry()

    async def finish(self) -> None:
        """Every run has ended. Wait until every hold has too."""
        self.submit_gathered()
        for batch in self._batches.values():
            batch.hurry()
        if self._batches:
            await asyncio.wait(self._batches)

    async def close(self, runs: Collection[asyncio.Task[None]]) -> None:
        """Stop the runs and the batches. A named job leaves its batches for its next start. Any other cancels them."""
        self._is_closed, batches = True, dict(self._batches)
        # At once, or a named job's batch would take a stopped run's reply for one that nobody wants.
        await cancel_all([*runs, *(batches if self._is_named else ())])
        unsent = [each.ticket for queue in self._queues.values() for each in queue.gathered]
        await self._end_holds(unsent, not_run("not_sent"))
        if not self._is_named:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.finish(), _WINDING_DOWN_S)
            await cancel_all(batches := dict(self._batches))
        for batch in batches.values():
            still_open = [each for each in batch.tickets if not (each.released.done() and each.released.result())]
            if not batch.receipt:
                await self._end_holds(still_open, not_run("not_sent"))
            elif not self._is_named:
                await self._end_holds(still_open, lost())
                await self._store.drop_receipt((*self._receipts_key, batch.label))

    async def _end_holds(self, tickets: Sequence[Ticket], error: ProviderError) -> None:
        holds = [ticket.hold for ticket in tickets]
        await asyncio.gather(
            *(self._store.settle(hold, settlement_after(error, hold=hold, at_most=hold.amount)) for hold in holds)
        )

    def _start(self, batch: Batch) -> None:
        self._queues[batch.tier].submitted += len(batch.tickets)
        task = asyncio.create_task(self._see_through(batch))
        self._batches[task] = batch
        task.add_done_callback(self._batches.pop)

    async def _see_through(self, batch: Batch) -> None:
        clock, queue, is_new = self._activity.clock, self._queues[batch.tier], not batch.receipt
        started_at = clock.now()
        await batch.collect()
        outcome = batch.tickets[0].outcome.result()
        if isinstance(outcome, ProviderError) and outcome.kind == QUEUE_IS_FULL:
            queue.most_submitted = max(1, min(queue.most_submitted, queue.submitted) // 2)
        elif is_new and batch.receipt.get("id"):
            self._experience.queues[batch.tier.name].took_s = clock.now() - started_at
        queue.submitted -= len(batch.tickets)
        await batch.finish()


def _next_batch(tier: QueuedTier, queue: _Queue) -> list[_Gathered]:
    """Take as many gathered requests as fit one batch. They must share their headers."""
    gathered, most = queue.gathered, min(tier.max_requests, queue.most_submitted - queue.submitted)
    taken: list[_Gathered] = []
    others: list[_Gathered] = []
    size = 0
    while gathered and len(taken) < most:
        size += len(gathered[0].ticket.body) + _WRAPPING_BYTES
        if taken and size > tier.max_bytes:
            break
        (others if taken and gathered[0].headers != taken[0].headers else taken).append(gathered.popleft())
    gathered.extendleft(reversed(others))
    return taken
