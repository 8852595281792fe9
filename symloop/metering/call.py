"""One attempt at a model call: place markers, reserve, send, parse, settle.

Steps, closing answers, summaries and keep-alives all come through here, and so does every retry and fallback.
Once the hold is taken, `OpenCall` sees that every path ends it exactly once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from symloop.budget import Hold, Settlement
from symloop.cache import CacheDriver, Miss, Plan
from symloop.messages import Reply
from symloop.metering.clearance import cleared_to_send
from symloop.metering.open_call import OpenCall
from symloop.metering.payer import NOTHING_TO_SAVE, Outbox, Payer
from symloop.metering.progress import ReplyProgress
from symloop.metering.quote import Quote
from symloop.metering.request import MeteredRequest, Terms

_USUAL_TERMS = Terms()


@dataclass(frozen=True, kw_only=True, slots=True)
class Receipt:
    """A call that has been answered, and is about to be settled."""

    reply: Reply
    hold: Hold
    settlement: Settlement
    plan: Plan
    miss: Miss | None
    started_at: float
    duration_s: float


@dataclass(kw_only=True, slots=True)
class PaidCall:
    """One request, with who pays for it and what becomes of its reply. `make` carries it out."""

    request: MeteredRequest
    payer: Payer
    cache: CacheDriver
    terms: Terms = _USUAL_TERMS
    keep: Callable[[Receipt], Reply] = attrgetter("reply")
    """Is given the reply before the settlement is saved, and returns it as the caller should get it."""
    outbox: Outbox = NOTHING_TO_SAVE
    """Whatever `keep` adds to this is saved with the settlement, so that a crash cannot lose one without the other."""

    async def make(self, hold: Hold | None = None) -> Reply:
        """Make one attempt. Raises `Exhausted` if no hold fits, and `ProviderError` if the attempt fails.

        A `hold` is one that another process took for this request, whose reply is only now being collected.
        """
        request, payer, terms = self.request, self.payer, self.terms
        plan = self._place_markers()
        async with cleared_to_send(request, plan, terms, payer.clock) as clearance:
            body = request.encode(plan, prefers_stream=clearance.has_followers)
            quote = Quote(request, plan, payer)
            hold = hold or await quote.reserve(body, terms, self.outbox)
            progress = ReplyProgress(clearance, payer.reporter, terms)
            call = OpenCall(hold=hold, model=request.model, quote=quote, payer=payer, terms=terms, progress=progress)
            reply, settlement = await call.send(body, plan.markers)
        try:
            # The provider ran a queued request at some time up to now, and its time in the queue teaches nothing.
            ran_at = call.started_at + call.duration_s if terms.is_queued else call.started_at
            miss = self.cache.record(request.outline, plan, settlement.usage, started_at=ran_at)
            reply = self.keep(
                Receipt(
                    reply=reply,
                    hold=hold,
                    settlement=settlement,
                    plan=plan,
                    miss=miss,
                    started_at=call.started_at,
                    duration_s=call.duration_s,
                )
            )
        finally:
            await call.settle(settlement, self.outbox)
        await call.report(settlement, reply, miss)
        if call.cancellation:
            raise call.cancellation
        return reply

    def _place_markers(self) -> Plan:
        request = self.request
        plan = self.cache.plan(
            request.outline,
            now=self.payer.clock.now(),
            purpose=self.terms.purpose,
            pinned=request.pinned,
            pinned_automatic=request.pinned_automatic,
            lasting=request.lasting_blocks,
        )
        for notice in plan.notices:
            self.payer.reporter.notice(notice)
        return plan
