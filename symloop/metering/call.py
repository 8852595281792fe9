"""One attempt at a model call: place markers, reserve, send, parse, settle.

Steps, closing answers, summaries and keep-alives all come through here, and so does every retry and fallback.
Once the hold is taken, every path ends it exactly once.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from symloop import events
from symloop.budget import Hold, Settlement
from symloop.cache import CacheDriver, Miss, Plan
from symloop.errors import ProviderError
from symloop.messages import Reply
from symloop.metering.fan_out import Lead, lead_or_follow
from symloop.metering.payer import NothingToSave, Outbox, Payer
from symloop.metering.progress import ReplyProgress
from symloop.metering.quote import Quote
from symloop.metering.request import MarkedBody, MeteredRequest, Terms
from symloop.metering.settlement import settlement_after, settlement_for
from symloop.reporting import notify

WARN_AT_FRACTION = 0.8

_USUAL_TERMS = Terms()
_NOTHING_TO_SAVE = NothingToSave()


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
    outbox: Outbox = _NOTHING_TO_SAVE
    """Whatever `keep` adds to this is saved with the settlement, so that a crash cannot lose one without the other."""

    async def make(self, hold: Hold | None = None) -> Reply:
        """Make one attempt. Raises `Exhausted` if no hold fits, and `ProviderError` if the attempt fails.

        A `hold` is one that another process took for this request, whose reply is only now being collected.
        """
        request, payer = self.request, self.payer
        plan = self._place_markers()
        lead = await self._wait_for_shared_prefixes(plan) if plan.cold_prefixes else None
        try:
            body = request.encode(plan, prefers_stream=bool(lead and lead.followers))
            quote = Quote(request, plan, payer)
            hold = hold or await quote.reserve(body, self.terms, self.outbox)
            started_at = payer.clock.now()
            reply, settlement = await self._send(body, hold, plan=plan, quote=quote, lead=lead)
        finally:
            if lead:
                lead.end(wrote=False)  # If the response never began, one of the followers writes instead.
        try:
            if reply.usage and payer.on_usage:
                notify(payer.on_usage, request.model.platform, request.model.id, reply.usage)
            receipt = Receipt(
                reply=reply,
                hold=hold,
                settlement=settlement,
                plan=plan,
                miss=self.cache.record(request.outline, plan, settlement.usage, started_at=started_at),
                started_at=started_at,
                duration_s=payer.clock.now() - started_at,
            )
            reply = self.keep(receipt)
        finally:
            await self._settle(hold, settlement)
        await self._report(receipt, reply, quote)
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

    async def _wait_for_shared_prefixes(self, plan: Plan) -> Lead | None:
        """Wait while another request writes what this one would. Returns the lead if this one is to write it."""
        cache = (self.request.account, self.request.cache_namespace)
        lead = await lead_or_follow(
            {(cache, prefix): ttl_s for prefix, ttl_s in plan.cold_prefixes.items()}, self.payer.clock
        )
        if lead:
            try:
                await asyncio.sleep(0)  # Requests that started with this one arrive now, and become its followers.
            except BaseException:
                lead.end(wrote=False)
                raise
        return lead

    async def _send(
        self, body: MarkedBody, hold: Hold, *, plan: Plan, quote: Quote, lead: Lead | None
    ) -> tuple[Reply, Settlement]:
        """The reply, and how its hold is to end. If there is no reply, the hold has ended when this raises."""
        model, reporter = self.request.model, self.payer.reporter
        progress = ReplyProgress(lead, reporter if self.terms.reports_text else None)
        try:
            reporter.emit(
                events.CallStarted,
                hold_id=hold.id,
                provider=model.platform,
                model=model.id,
                purpose=self.terms.purpose,
                markers=plan.markers,
                held=hold.amount,
                max_output_tokens=hold.output_tokens,
            )
            reply = await body.send(hold, progress)
            progress.began()  # A reply that came whole never said so.
            return reply, settlement_for(reply, hold=hold, model=model)
        except BaseException as error:
            settlement = settlement_after(error, hold=hold, at_most=quote.at_most(hold, progress.prompt_usage))
            try:
                await self._settle(hold, settlement)
            finally:
                reporter.emit(
                    events.CallFailed,
                    hold_id=hold.id,
                    provider=model.platform,
                    model=model.id,
                    kind=settlement.reason,
                    status=error.status if isinstance(error, ProviderError) else None,
                    uncertain=settlement.amount,
                )
            raise

    async def _settle(self, hold: Hold, settlement: Settlement) -> None:
        payer = self.payer
        payer.count(settlement)
        payer.balances = await self.outbox.save_with(partial(payer.store.settle, hold, settlement))

    async def _report(self, receipt: Receipt, reply: Reply, quote: Quote) -> None:
        model, reporter, balances = self.request.model, self.payer.reporter, self.payer.balances
        hold, usage, charged = receipt.hold, receipt.settlement.usage, receipt.settlement.amount
        reporter.emit(
            events.CallFinished,
            hold_id=hold.id,
            provider=model.platform,
            model=model.id,
            purpose=self.terms.purpose,
            stop=reply.stop,
            usage=usage if receipt.settlement.kind == "settled" else None,
            charged=charged,
            duration_s=receipt.duration_s,
            balances=balances,
        )
        if receipt.miss:
            reporter.missed(receipt.miss)
        for balance in balances:
            if balance.used >= WARN_AT_FRACTION:
                reporter.warn(balance)
        is_dearer = hold.amount.pico is not None and (charged.pico or 0) > hold.amount.pico
        if usage and (is_dearer or charged.tokens > hold.amount.tokens):
            reporter.emit(events.HoldExceeded, hold.id, hold.amount, charged)
            await quote.learn_from_overrun(hold, usage, charged)
