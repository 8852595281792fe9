"""The one way that money is spent: place markers, reserve, send, parse, settle.

Steps, closing answers, summaries and keep-alives all come through here, and so does every retry and fallback.
Once `Quote.reserve` has returned, every path ends the hold exactly once.
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from symloop import events
from symloop.budget import Hold, Settlement
from symloop.cache import Miss
from symloop.errors import ProviderError, UsageError
from symloop.messages import Reply
from symloop.money import NOTHING, Amount, to_usd
from symloop.runtime import learning, replies
from symloop.runtime.drafts import Draft, Order, draft
from symloop.runtime.fan_out import Lead, lead_or_follow
from symloop.runtime.holds import Quote
from symloop.runtime.retries import with_retries
from symloop.runtime.run import WARN_AT_FRACTION, Run, notify
from symloop.session import Compaction, Step
from symloop.usage import Usage


async def paid_call(run: Run, order: Order) -> Reply:
    """Raises `Exhausted` when no hold fits, and `ProviderError` when every attempt on every model has failed."""
    if order.purpose == "refresh":  # Late is as good as never, and another model has nothing to keep alive.
        return await _attempt(run, order)
    while True:
        try:
            return await with_retries(partial(_attempt, run, order), run.settings)
        except ProviderError as error:
            if len(run.providers) == 1 or error.blames_request:
                raise
            del run.providers[0]  # For the rest of the run: going back would lose the cache again.


async def _attempt(run: Run, order: Order) -> Reply:
    await run.providers[0].prepare()
    ready = draft(run, order)
    lead = None if ready.plan.entries else await _start_cold(run, ready)
    try:
        if lead:
            await asyncio.sleep(0)  # Runs that started with us arrive now.
            ready.streamed |= bool(lead.followers)  # Only a stream shows when the response begins.
        return await _Attempt(run, ready, lead).make()
    finally:
        if lead:
            lead.end(wrote=False)


async def _start_cold(run: Run, ready: Draft) -> Lead | None:
    run.journal.planner.open(ready.prompt.outline, ready.plan, run.settings.clock.now())
    await learning.observe(run, ready.policy)
    cache = (ready.provider.account, ready.tenant)
    ttls_s: dict[Hashable, float] = {(cache, prefix): ttl_s for prefix, ttl_s in ready.plan.cold_prefixes.items()}
    return await lead_or_follow(ttls_s, run.settings.clock)


class _Attempt:
    """One request under one hold. It is also the `Progress` that the provider reports to."""

    _hold: Hold
    _started_at: float

    def __init__(self, run: Run, ready: Draft, lead: Lead | None) -> None:
        self._run, self._draft, self._lead = run, ready, lead
        self._model, self._purpose = ready.provider.model, ready.order.purpose
        self._quote = Quote(run, ready)
        self._prompt_usage: Usage | None = None

    async def make(self) -> Reply:
        run, ready, model = self._run, self._draft, self._model
        self._hold = hold = await self._quote.reserve()
        self._started_at = run.settings.clock.now()
        call = (hold.id, model.platform, model.id)
        try:
            run.emit(events.CallStarted, *call, self._purpose, ready.plan.markers, hold.amount, hold.output_tokens)
            reply = await ready.provider.send(ready.request(hold.output_tokens), self)
            ending = self._ending(reply)
        except BaseException as error:
            ending = self._ending_after(error)
            status = error.status if isinstance(error, ProviderError) else None
            try:
                await self._end(ending)
            finally:
                run.emit(events.CallFailed, *call, ending.reason, status, ending.amount)
            raise
        try:
            self.began()
            if reply.usage:
                notify(run.observer, model.platform, model.id, reply.usage)
            is_lowered = hold.output_tokens < ready.max_output_tokens
            reply = replies.usable(reply, is_closing=self._purpose == "closing", is_lowered=is_lowered)
            epoch_reason = self._epoch_reason()
            step, miss = self._record(reply, ending)
        finally:
            await self._end(ending)
        usage = reply.usage if ending.kind == "settled" else None
        run.emit(
            events.CallFinished, *call, self._purpose, reply.stop, usage, ending.amount, step.duration_s, run.balances
        )
        await self._report(ending, miss, epoch_reason)
        return reply

    def began(self, prompt_usage: Usage | None = None) -> None:
        self._prompt_usage = prompt_usage
        if self._lead:
            self._lead.end(wrote=True)

    def text(self, delta: str) -> None:
        if self._purpose != "summary":
            self._run.emit(events.TextDelta, delta)

    def thinking(self, delta: str) -> None:
        if self._purpose != "summary":
            self._run.emit(events.ThinkingDelta, delta)

    def _ending(self, reply: Reply) -> Settlement:
        usage, held = reply.usage, self._hold.amount
        if usage is None or not usage.total_tokens:  # No real call counts nothing: zeros mean unreported.
            return Settlement("uncertain", held, reason="no_usage")
        amount = Amount(self._model.cost(usage), usage.total_tokens) if reply.billed else NOTHING
        if amount.pico is None and held.pico is not None:  # The provider called a model that has no known price.
            return Settlement("uncertain", Amount(held.pico, amount.tokens), usage, "no_price")
        return Settlement("settled", amount, usage)

    def _ending_after(self, error: BaseException) -> Settlement:
        reason = error.kind if isinstance(error, ProviderError) else type(error).__name__
        if isinstance(error, ProviderError) and not error.maybe_billed:
            return Settlement("voided", NOTHING, reason=reason)
        # Once any count has proved false, the earlier ones are no evidence either.
        prompt_usage = None if isinstance(error, UsageError) else self._prompt_usage
        return Settlement("uncertain", self._quote.narrowed(self._hold, prompt_usage), reason=reason)

    def _record(self, reply: Reply, ending: Settlement) -> tuple[Step, Miss | None]:
        """Add the call and its reply to the session, to be saved with the settlement."""
        run, ready, planner, now = self._run, self._draft, self._run.journal.planner, self._run.settings.clock.now()
        miss = planner.record(ready.prompt.outline, ready.plan, ending.usage, started_at=self._started_at)
        if self._purpose in ("step", "closing"):
            planner.wait_began(replies.wait_kind(run.toolbox, reply), now)
        kept_notes = [ready.order.note] if ready.order.note and self._purpose == "closing" else []
        messages = ready.order.messages + len(kept_notes)
        step = Step(
            self._purpose,
            self._model.name,
            self._started_at,
            now - self._started_at,
            messages,
            ready.prompt.fingerprint(messages),
            tuple([(marker.index, marker.ttl) for marker in ready.plan.markers]),
            reply.stop,
            ending.usage,
            ending.amount.pico,
            miss.to_json() if miss else None,
            planner.snapshot(),
        )
        run.session.extend([*([ready.new_epoch] if ready.new_epoch else []), *kept_notes, step])
        run.session.extend(ready.order.keep(reply))
        return step, miss

    async def _end(self, ending: Settlement) -> None:
        run = self._run
        amounts = (NOTHING, ending.amount) if ending.kind == "uncertain" else (ending.amount, NOTHING)
        run.charge(ending.usage, *amounts)
        unsaved = run.journal.unsaved()
        run.balances = await run.store.settle(self._hold, ending, unsaved)
        run.journal.mark_saved(unsaved)

    def _epoch_reason(self) -> events.EpochReason | None:
        session = self._run.session
        if self._draft.new_epoch is None:
            return None
        if session.epoch is None:
            return "compaction" if any(isinstance(record, Compaction) for record in session.log) else None
        return "prefix" if session.epoch.model == self._model.name else "model"

    async def _report(self, ending: Settlement, miss: Miss | None, epoch_reason: events.EpochReason | None) -> None:
        run, hold, usage, charged = self._run, self._hold, ending.usage, ending.amount
        if epoch_reason:
            prices = self._model.prices
            pico = prices.cost(replace(usage, output_tokens=0)) if usage and prices else None
            run.emit(events.EpochStarted, epoch_reason, to_usd(pico))
        if miss:
            run.misses.append(miss)
            run.emit(events.CacheMissed, miss)
        for balance in run.balances:
            if balance.used >= WARN_AT_FRACTION:
                run.warn(balance)
        is_dearer = hold.amount.pico is not None and (charged.pico or 0) > hold.amount.pico
        if usage and (is_dearer or charged.tokens > hold.amount.tokens):
            run.emit(events.HoldExceeded, hold.id, hold.amount, charged)
            if not run.toolbox.provider_tools:  # Then it is the allowance that was too small, not our bound.
                await self._quote.learn_from_overrun(hold, usage, charged)
        await learning.observe(run, self._draft.policy)
