"""A call from the moment that it has its hold: sending it, ending the hold exactly once, and reporting that."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field
from functools import partial

from symloop import events
from symloop.budget import Hold, Settlement
from symloop.cache import Markers, Miss
from symloop.errors import ProviderError, UsageError
from symloop.messages import Reply
from symloop.metering.abandoned import finish_in_background
from symloop.metering.payer import NOTHING_TO_SAVE, Outbox, Payer
from symloop.metering.progress import ReplyProgress
from symloop.metering.quote import Quote
from symloop.metering.request import MarkedBody, Terms
from symloop.metering.settlement import saving_of, settlement_after, settlement_for
from symloop.models import Model
from symloop.money import NOTHING
from symloop.reporting import notify

WARN_AT_FRACTION = 0.8


@dataclass(kw_only=True, slots=True)
class OpenCall:
    """A hold that has not ended yet, with all that it takes to end it."""

    hold: Hold
    model: Model
    quote: Quote
    payer: Payer
    terms: Terms
    progress: ReplyProgress
    started_at: float = field(init=False)
    duration_s: float = field(init=False)
    cancellation: asyncio.CancelledError | None = None
    """Was put off until the reply has been saved. The caller must then raise it."""

    async def send(self, body: MarkedBody, markers: Markers) -> tuple[Reply, Settlement]:
        """The reply, and the settlement that the caller must now make. If this raises, the hold is taken care of."""
        hold, model = self.hold, self.model
        self.started_at = self.payer.clock.now()
        try:
            self.payer.reporter.emit(
                events.CallStarted,
                hold_id=hold.id,
                provider=model.platform,
                model=model.id,
                purpose=self.terms.purpose,
                markers=markers,
                held=hold.amount,
                max_output_tokens=hold.output_tokens,
            )
        except BaseException:  # Ctrl-C in a subscriber.
            await self.settle(Settlement("voided", NOTHING, reason="not_sent"))
            raise
        if self.terms.is_queued:
            return await self._outcome_of(body.send(hold, self.progress))
        # In a task of its own, the request can outlive a caller that is cancelled.
        sending = asyncio.create_task(body.send(hold, self.progress))
        try:
            await self._wait_for(sending)
        except BaseException:
            await self._abandon(sending)
            raise
        return await self._outcome_of(sending)

    async def settle(self, settlement: Settlement, outbox: Outbox = NOTHING_TO_SAVE) -> None:
        """End the hold, and save the outbox in the same transaction."""
        payer = self.payer
        payer.count(settlement)
        payer.balances = await outbox.save_with(partial(payer.store.settle, self.hold, settlement))

    async def report(self, settlement: Settlement, reply: Reply, miss: Miss | None = None) -> None:
        """Send the events of an answered call, and let later holds learn from its bill."""
        reporter, hold, usage, charged = self.payer.reporter, self.hold, settlement.usage, settlement.amount
        is_settled = settlement.kind == "settled"
        reporter.emit(
            events.CallFinished,
            hold_id=hold.id,
            provider=self.model.platform,
            model=self.model.id,
            purpose=self.terms.purpose,
            stop=reply.stop,
            usage=usage if is_settled else None,
            charged=charged,
            duration_s=self.duration_s,
            balances=self.payer.balances,
            unconfirmed=settlement.unconfirmed,
            response_id=reply.response_id,
            response_model=reply.response_model,
        )
        if miss:
            reporter.missed(miss)
        for balance in self.payer.balances:
            if balance.used >= WARN_AT_FRACTION:
                reporter.warn(balance)
        if usage:
            is_dearer = hold.amount.pico is not None and (charged.pico or 0) > hold.amount.pico
            if is_overrun := is_dearer or charged.tokens > hold.amount.tokens:
                reporter.emit(events.HoldExceeded, hold.id, hold.amount, charged)
            await self.quote.learn_from_bill(hold, settlement, is_overrun=is_overrun)

    async def _wait_for(self, sending: asyncio.Task[Reply]) -> None:
        try:
            await asyncio.wait([sending])
        except asyncio.CancelledError as cancellation:
            if not self.terms.keeps_reply_s:
                raise
            await asyncio.wait([sending], timeout=self.terms.keeps_reply_s)
            if not sending.done() or sending.cancelled() or sending.exception():
                raise
            self.cancellation = cancellation

    async def _outcome_of(self, sending: Awaitable[Reply]) -> tuple[Reply, Settlement]:
        """Wait for the request. If it has failed, end the hold and raise its error."""
        try:
            reply = await sending
            self.duration_s = self.payer.clock.now() - self.started_at
            self.progress.began()  # A reply that came whole never said so.
            settlement = self._settlement_for(reply)
        except BaseException as error:
            if not self.terms.is_queued or isinstance(error, ProviderError | UsageError):
                await self._fail(error)
            raise
        if reply.usage and self.payer.on_usage:
            notify(self.payer.on_usage, self.model.platform, self.model.id, reply.usage)
        return reply, settlement

    def _settlement_for(self, reply: Reply) -> Settlement:
        settlement = settlement_for(
            reply,
            hold=self.hold,
            model=self.model,
            parts=self.quote.parts_of(self.hold),
            least_input_tokens=self.quote.least_input_tokens,
        )
        if settlement.kind != "settled" or not (settlement.usage and settlement.amount.pico):
            return settlement
        saved_pico = saving_of(settlement.usage, self.model, is_refresh=self.terms.purpose == "refresh")
        return settlement._replace(saved_pico=saved_pico)

    async def _fail(self, error: BaseException) -> None:
        hold, output_tokens = self.hold, self.hold.output_tokens
        if isinstance(error, ProviderError) and error.ended_by_provider and not self.terms.is_queued:
            # The model has stopped writing, so it cannot have written more than there was time for.
            elapsed_s = self.payer.clock.now() - self.started_at
            output_tokens = min(output_tokens, self.progress.most_output_tokens(elapsed_s, self.model.rules))
        at_most = self.quote.at_most(hold, self.progress.prompt_usage, output_tokens)
        settlement = settlement_after(error, hold=hold, at_most=at_most)
        try:
            await self.settle(settlement)
        finally:
            self.payer.reporter.emit(
                events.CallFailed,
                hold_id=hold.id,
                provider=self.model.platform,
                model=self.model.id,
                kind=settlement.reason,
                status=error.status if isinstance(error, ProviderError) else None,
                uncertain=settlement.amount if settlement.kind == "uncertain" else NOTHING,
            )

    async def _abandon(self, sending: asyncio.Task[Reply]) -> None:
        """Nobody wants the reply any more. Only its end tells what it cost, so it is read on without the caller."""
        self.progress.mute()
        if not self.terms.reads_on_s:
            sending.cancel()
        if sending.done() or sending.cancelling():  # As when the event loop is closing, and would run no new task.
            await self._settle_unwanted(sending)
        else:
            in_full = Settlement("uncertain", self.hold.amount, reason="event_loop_stopped")
            finish_in_background(
                self._settle_unwanted(sending),
                sending=sending,
                clock=self.payer.clock,
                limit_s=self.terms.reads_on_s,
                charge_in_full=partial(self.payer.store.settle, self.hold, in_full),
            )

    async def _settle_unwanted(self, sending: asyncio.Task[Reply]) -> None:
        try:
            reply, settlement = await self._outcome_of(sending)
        except Exception:
            return  # Its hold has ended, and nobody is left to hear of the error.
        await self.settle(settlement)
        await self.report(settlement, reply)
