"""One attempt at a call through a provider's queue."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, replace

from symloop.budget import Hold
from symloop.bulk.activity import Place
from symloop.bulk.queues import Queues
from symloop.bulk.ticket import Ticket, Uncollected, read_outcome
from symloop.bulk.tier_request import at_tier
from symloop.messages import Reply
from symloop.metering import PaidCall
from symloop.providers import Progress, WireRequest
from symloop.providers.tiers import QueuedTier


@dataclass(kw_only=True, slots=True)
class QueuedCall:
    """`make` takes the hold, waits for the batch, and settles."""

    call: PaidCall
    tier: QueuedTier
    queues: Queues
    place: Place
    session_id: str | None
    give_up_at: float
    is_shortened: bool
    ttl: str | None
    """For the markers, in place of the strategy's choice."""
    ticket: Ticket | None
    """Given where an earlier start of the job has submitted the request already."""
    _has_outcome: bool = False

    async def make(self) -> Reply:
        """The reply, once it is paid for."""
        call, cache = self.call, self.call.cache
        queued = replace(
            call,
            request=at_tier(call.request, self.tier, self._send),
            cache=replace(cache, policy=replace(cache.policy, ttl=self.ttl)) if self.ttl else cache,
            terms=replace(call.terms, is_queued=True),
        )
        try:
            return await queued.make(self.ticket.hold if self.ticket else None)
        finally:
            if self.ticket:
                self.ticket.release(has_ended=self._has_outcome)

    async def _send(self, request: WireRequest, hold: Hold, progress: Progress) -> Reply:
        if self.ticket is None:
            self.ticket = Ticket(
                tier=self.tier,
                hold=hold,
                session_id=self.session_id,
                is_shortened=self.is_shortened,
                body=request.body,
            )
            self.queues.add(self.ticket, request.headers, self.give_up_at)
        request = request._replace(body=b"")
        outcome = await self.place.rest(asyncio.shield(self.ticket.outcome))
        self._has_outcome = not isinstance(outcome, Uncollected)
        return read_outcome(self.tier, outcome, request)
