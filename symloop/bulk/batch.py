"""One batch, from its submission to the last settlement, whichever processes that takes.

The store gets a receipt for the batch's holds before the provider hears of it, and the batch's id as soon as there is
one. So at whatever moment a process dies, the next start of the job knows of every request that may be billed.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from symloop.budget import Hold
from symloop.bulk.activity import Activity
from symloop.bulk.ticket import Ticket, Uncollected, lost, read_outcome
from symloop.errors import ProviderError, SymloopError
from symloop.logs import log
from symloop.metering.settlement import settlement_after, settlement_for
from symloop.providers import WireRequest
from symloop.providers.tiers import QUEUE_IS_FULL, Outcomes, QueuedTier, not_run
from symloop.store import Store

T = TypeVar("T")

_FIRST_POLL_S, _POLL_FRACTION = 0.1, 0.1
_SUBMIT_TRIES = 6
# A submission whose sender has died may still be on its way into the provider's list.
_LISTED_WITHIN_S = 2
_REFUSALS_TO_GIVE_UP = 5
_LONGEST_CANCELLING_S = 3600


@dataclass(eq=False, kw_only=True)
class Batch:
    """Requests that are submitted together."""

    tier: QueuedTier
    tickets: list[Ticket]
    give_up_at: float
    store: Store
    activity: Activity
    receipts_key: tuple[str, ...]
    outlives_process: bool
    """Whether a later start of the job could collect it."""
    headers: Mapping[str, str] = field(default_factory=dict)
    label: str = field(default_factory=lambda: os.urandom(12).hex())
    receipt: dict[str, Any] = field(default_factory=dict)
    """Empty until the batch is about to be submitted."""
    _ended: Mapping[str, Any] | None = None
    _sleeping: asyncio.Future[None] | None = None

    async def collect(self) -> None:
        """Submit the batch, unless an earlier process has, and give every ticket its outcome."""
        try:
            outcomes = await (self._pick_up() if self.receipt else self._submit())
        except Exception as error:  # Whatever it is, the runs must not wait for ever.
            log("warning", "batch_not_collected", tier=self.tier.name, error=type(error).__name__)
            outcomes = {}
            if self.outlives_process and not (isinstance(error, ProviderError) and error.status == 404):
                message = f"A batch could not be collected. Start the job again to collect it. {error}"
                outcomes = dict.fromkeys(self._ids, Uncollected(message))
        for ticket in self.tickets:
            ticket.outcome.set_result(outcomes.get(ticket.hold.id) or lost())

    async def finish(self) -> None:
        """Once the runs have settled their holds, end those that no run wanted, and forget the batch."""
        for ticket in self.tickets:
            outcome = ticket.outcome.result()
            if isinstance(outcome, Uncollected):
                return  # The holds stay on their receipt.
            if not await asyncio.shield(ticket.released):
                if ticket.is_for_next_start:
                    return
                await self._settle_unwanted(ticket.hold, outcome)
        async with self.activity.talking():
            await self.store.drop_receipt((*self.receipts_key, self.label))
            if self._ended:
                with suppress(ProviderError):
                    await self.tier.discard(self._ended)

    async def _settle_unwanted(self, hold: Hold, outcome: object) -> None:
        try:
            reply = read_outcome(self.tier, outcome, WireRequest(b"", {}, streamed=False))
            settlement = settlement_for(reply, hold=hold, model=self.tier.provider.model)
        except SymloopError as error:
            settlement = settlement_after(error, hold=hold, at_most=hold.amount)
        await self.store.settle(hold, settlement)

    async def _submit(self) -> Outcomes:
        error = not_run("out_of_time")
        for tries in range(_SUBMIT_TRIES):
            if self._is_out_of_time():
                break
            try:
                batch_id = await self._try_to_submit()
            except ProviderError as failure:
                error = failure
                if error.maybe_billed or (error.status or 0) >= 500:
                    found = await self._find()
                    if found is not None and (found or error.maybe_billed):
                        return found
                if not error.retryable:
                    break
                await self._sleep(error.retry_after_s or 2**tries)
            else:
                return await self._wait_for(batch_id)
        is_too_many = error.status == 413 or (error.status == 429 and error.retryable)
        refusal = ProviderError(str(error), kind=error.kind, retryable=error.retryable, maybe_billed=False)
        return dict.fromkeys(self._ids, not_run(QUEUE_IS_FULL) if is_too_many else refusal)

    async def _try_to_submit(self) -> str:
        async with self.activity.talking():
            if not self.receipt:
                requests = {
                    ticket.hold.id: {"session_id": ticket.session_id, "is_shortened": ticket.is_shortened}
                    for ticket in self.tickets
                }
                tier = {"model": self.tier.provider.model.name, "tier": self.tier.name}
                self.receipt = {"version": 1, **tier, "give_up_at": self.give_up_at, "requests": requests}
                self.receipt |= {"after": None, "id": None}
                with suppress(ProviderError):  # It only narrows the search for a batch whose id was lost.
                    self.receipt["after"] = await self.tier.newest()
                await self._save_receipt([ticket.hold for ticket in self.tickets])
            bodies = {ticket.hold.id: ticket.body for ticket in self.tickets}
            batch_id = self.receipt["id"] = await self.tier.submit(self.label, bodies, self.headers)
            await self._save_receipt([])
        for ticket in self.tickets:
            ticket.body = b""
        return batch_id

    async def _save_receipt(self, holds: list[Hold]) -> None:
        # Until then the holds keep others from spending that money, so this is shorter than results are kept.
        days = 7 if self.outlives_process else 2
        key = (*self.receipts_key, self.label)
        await self.store.attach_receipt(key, holds, dict(self.receipt), expires_in_s=days * 86_400)

    async def _pick_up(self) -> Outcomes:
        if self.receipt["id"]:
            return await self._wait_for(self.receipt["id"])
        found = await self._find()
        return dict.fromkeys(self._ids, not_run("not_sent")) if found is None else found

    async def _find(self) -> Outcomes | None:
        """The outcomes of a batch whose id was lost: empty if they cannot be known, and None if it never arrived."""
        await self._sleep(_LISTED_WITHIN_S)
        count, after = len(self.receipt["requests"]), self.receipt["after"]
        candidates = await self._patiently(lambda: self.tier.find(self.label, count=count, after=after))
        for batch_id in candidates or ():
            outcomes = await self._wait_for(batch_id, is_ours=self.tier.has_labels)
            if outcomes or self.tier.has_labels:
                return outcomes
        return {} if candidates is None else None

    async def _wait_for(self, batch_id: str, *, is_ours: bool = True) -> Outcomes:
        """Poll until the batch has ended. One that may be someone else's is never cancelled."""
        clock, cancelled_at = self.activity.clock, None
        since = clock.now()
        while not (ended := await self._patiently(lambda: self.tier.poll(batch_id))):
            now = clock.now()
            if self._is_out_of_time() and cancelled_at is None:
                with suppress(ProviderError):  # It may have ended just now.
                    if is_ours:
                        async with self.activity.talking():
                            await self.tier.cancel(batch_id)
                    cancelled_at = since = now
            if now > max(self.give_up_at, since) + _LONGEST_CANCELLING_S:
                raise ProviderError("The batch did not end in time.", kind="timeout")
            pause_s = min(max(_FIRST_POLL_S, (now - since) * _POLL_FRACTION), self.tier.longest_poll_s)
            await self._sleep(pause_s if now >= self.give_up_at else min(pause_s, self.give_up_at - now))
        outcomes = await self._patiently(lambda: self.tier.outcomes(ended, self._ids))
        self._ended = ended if is_ours else None
        return outcomes

    async def _patiently(self, ask: Callable[[], Awaitable[T]]) -> T:
        """Ask until there is an answer. Results that are paid for are worth waiting out an outage."""
        refusals, pause_s = 0, _FIRST_POLL_S
        last_try_at = max(self.give_up_at, self.activity.clock.now()) + _LONGEST_CANCELLING_S
        while True:
            try:
                async with self.activity.talking():
                    return await ask()
            except ProviderError as error:
                refusals += not error.retryable
                if refusals >= _REFUSALS_TO_GIVE_UP or self.activity.clock.now() > last_try_at:
                    raise
                pause_s = min(2 * pause_s, self.tier.longest_poll_s)
                await self._sleep(error.retry_after_s or pause_s)

    def hurry(self) -> None:
        """Cancel the batch now."""
        self.give_up_at = self.activity.clock.now()
        if self._sleeping and not self._sleeping.done():
            self._sleeping.set_result(None)

    async def _sleep(self, seconds: float) -> None:
        self._sleeping = self.activity.timer(self.activity.clock.now() + seconds)
        await self._sleeping

    def _is_out_of_time(self) -> bool:
        return self.activity.clock.now() >= self.give_up_at

    @property
    def _ids(self) -> set[str]:
        return {ticket.hold.id for ticket in self.tickets}
