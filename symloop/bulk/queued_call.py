"""One attempt at a call through a provider's queue."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, replace

from symloop.budget import Hold
from symloop.bulk.activity import Place
from symloop.bulk.queues import Queues
from symloop.bulk.ticket import Ticket, Uncollected, read_outcome
from symloop.bulk.tier_request import at_tier
from symloop.conversation import SessionRequest
from symloop.messages import Reply, Stop
from symloop.metering import PaidCall, Receipt
from symloop.providers import Progress, WireRequest
from symloop.providers.tiers import QueuedTier


@dataclass(kw_only=True, slots=True)
class QueuedCall:
    """`make` takes the hold, waits for the batch, and settles."""

    call: PaidCall
    request: SessionRequest
    tier: QueuedTier
    queues: Queues
    place: Place
    session_id: str | None
    give_up_at: float
    max_output_tokens: int
    ttl: str | None
    """For the markers, in place of the strategy's choice."""
    ticket: Ticket | None
    """Given where an earlier start of the job has submitted the request already."""
    _has_outcome: bool = False

    async def make(self) -> Reply | None:
        """The reply. None stands for one that was cut off only because its limit was lower than the agent's."""
        call, cache = self.call, self.call.cache
        queued = replace(
            call,
            request=at_tier(replace(self.request, max_output_tokens=self.max_output_tokens), self.tier, self._send),
            cache=replace(cache, policy=replace(cache.policy, ttl=self.ttl)) if self.ttl else cache,
            terms=replace(call.terms, is_queued=True),
            keep=self._keep,
        )
        try:
            reply = await queued.make(self.ticket.hold if self.ticket else None)
        finally:
            if self.ticket:
                self.ticket.release(has_ended=self._has_outcome)
        return None if self._is_cut_by_us(reply) else reply

    async def _send(self, request: WireRequest, hold: Hold, progress: Progress) -> Reply:
        if self.ticket is None:
            is_shortened = self.max_output_tokens < self.request.max_output_tokens
            self.ticket = Ticket(
                tier=self.tier, hold=hold, session_id=self.session_id, is_shortened=is_shortened, body=request.body
            )
            self.queues.add(self.ticket, request.headers, self.give_up_at)
        outcome = await self.place.rest(asyncio.shield(self.ticket.outcome))
        self._has_outcome = not isinstance(outcome, Uncollected)
        return read_outcome(self.tier, outcome, request)

    def _keep(self, receipt: Receipt) -> Reply:
        return receipt.reply if self._is_cut_by_us(receipt.reply) else self.call.keep(receipt)

    def _is_cut_by_us(self, reply: Reply) -> bool:
        return reply.stop is Stop.OUTPUT_LIMIT and self.ticket is not None and self.ticket.is_shortened
