"""The worst case of a request, and the hold that covers it.

The prompt is priced as a miss, at the dearest write that its markers can cause, and the whole output limit is added.
"""

from __future__ import annotations

import os
from functools import partial

from symloop.budget import Exhausted, Hold, HoldRequest
from symloop.budget.bound import Tariff, counted_bound, worst_tariff
from symloop.budget.correction import Correction
from symloop.cache import Plan
from symloop.errors import ConfigError
from symloop.metering.corrections import add_correction, correction_for
from symloop.metering.payer import Outbox, Payer
from symloop.metering.request import FollowUp, MarkedBody, MeteredRequest, Terms
from symloop.money import NOTHING, Amount
from symloop.usage import Usage

# Below this, asking the provider to count cannot win back enough to be worth a request.
WORTH_COUNTING_TOKENS = 1024
# The room that is kept for a last answer grows with the prompt, since a task that has found little has little to say.
LEAST_ANSWER_TOKENS, MOST_ANSWER_TOKENS = 256, 1024
PROMPT_TOKENS_PER_ANSWER_TOKEN = 8
# For the message that asks for that answer.
CLOSING_NOTE_TOKENS = 256


class Quote:
    """The most that one request can cost its payer."""

    def __init__(self, request: MeteredRequest, plan: Plan, payer: Payer) -> None:
        self._request, self._plan, self._payer = request, plan, payer
        self._size = request.size
        self._correction = correction_for(request.account, request.model)
        self._allowance = _allowance_for(request, payer)

    async def reserve(self, body: MarkedBody, terms: Terms, outbox: Outbox) -> Hold:
        """Take the hold, or raise `Exhausted`. A tight budget first gets a closer count, and then a lower limit."""
        request, size = self._request, self._size
        hold_for = partial(self._hold_for, body, terms, outbox)
        if self._payer.budgets and size.bound > WORTH_COUNTING_TOKENS:
            if not size.has_document:  # Even where its bound fits, that would crowd out other calls.
                try:
                    return await hold_for(request.max_output_tokens)
                except Exhausted:
                    pass
            counted = await body.count_tokens()
            if counted and counted_bound(counted) < size.reported + size.bound:
                self._size = size._replace(reported=0, bound=counted_bound(counted))
        return await hold_for(
            min(request.max_output_tokens, request.min_output_tokens - 1 + terms.useful_output_tokens)
        )

    def at_most(self, hold: Hold, prompt_usage: Usage | None) -> Amount:
        """What a broken call may have cost. A stream's first event can report its input, but never its output."""
        if prompt_usage is None:
            return hold.amount
        pico = self._request.model.cost(prompt_usage)
        known = Amount(self._correction.price(pico) if self._correction else pico, prompt_usage.input_tokens)
        return known.plus(self._tariff(prompt_usage.input_tokens).of(0, hold.output_tokens))

    async def learn_from_overrun(self, hold: Hold, usage: Usage, charged: Amount) -> None:
        """The bill exceeded the hold, so make this model's later holds large enough."""
        request = self._request
        if request.hosted_tools:  # Then it is the caller's allowance that was too small, not our bound.
            return
        correction = Correction.after(
            estimated=self._size.bound,
            counted=usage.input_tokens - self._size.reported,
            excess_output=usage.output_tokens - hold.output_tokens,
            expected_pico=self._listed_tariff(usage.input_tokens).of(usage.input_tokens, usage.output_tokens).pico or 0,
            billed_pico=charged.pico or 0,
        )
        await add_correction(self._payer.store, request.account, request.model, correction)

    async def _hold_for(self, body: MarkedBody, terms: Terms, outbox: Outbox, min_output_tokens: int) -> Hold:
        request, payer, size = self._request, self._payer, self._size
        tokens = size.reported + (self._correction.tokens(size.bound) if self._correction else size.bound)
        tokens = min(tokens, request.model.rules.context_window or tokens)  # A longer prompt is rejected, unbilled.
        tariff, keep_free = self._tariff(tokens), NOTHING
        if terms.follow_up and payer.budgets:
            keep_free = self._room_for(terms.follow_up, tariff, tokens, min_output_tokens)
        wanted = HoldRequest(
            id=os.urandom(12).hex(),
            pots=payer.pots(),
            model=request.model.name,
            purpose=terms.purpose,
            fixed=tariff.of(tokens, 0),
            per_output_token=tariff.per_output_token,
            max_output_tokens=request.max_output_tokens,
            min_output_tokens=min_output_tokens,
            keep_free=keep_free,
            request_hash=body.sha256,
            wait=terms.waits_for_room,
        )
        return await outbox.save_with(partial(payer.store.reserve, wanted))

    def _room_for(self, follow_up: FollowUp, tariff: Tariff, tokens: int, min_output_tokens: int) -> Amount:
        """What must stay free beyond this hold, so that the follow-up's own hold will fit."""
        answer_tokens = min(MOST_ANSWER_TOKENS, LEAST_ANSWER_TOKENS + tokens // PROMPT_TOKENS_PER_ANSWER_TOKEN)
        output_tokens = min(follow_up.max_output_tokens, self._request.min_output_tokens + answer_tokens)
        room = tariff.of(tokens + follow_up.added_tokens + CLOSING_NOTE_TOKENS, output_tokens)
        has_lost_its_cache = self._plan.ours and not self._plan.entries
        if follow_up.last_charge is None or has_lost_its_cache:
            return room
        # This call will probably cost what the last one did, plus what is new, and so give back most of its hold.
        # The follow-up is best effort, unlike the cap, so it may count on that.
        likely = follow_up.last_charge.plus(tariff.of(max(0, tokens - self._request.size.reported), 0))
        return room.less(tariff.of(tokens, min_output_tokens).less(likely))

    def _listed_tariff(self, tokens: int) -> Tariff:
        return worst_tariff(self._request.model, tokens, self._plan.ttls, self._request.surcharges)

    def _tariff(self, tokens: int) -> Tariff:
        tariff = self._listed_tariff(tokens)
        if self._correction:
            tariff = self._correction.tariff(tariff)
        return tariff if self._allowance is NOTHING else tariff._replace(extra=tariff.extra.plus(self._allowance))


def _allowance_for(request: MeteredRequest, payer: Payer) -> Amount:
    if not request.hosted_tools:
        return NOTHING
    if payer.budgets and request.allowance is None:
        raise ConfigError(
            f"The provider runs {', '.join(request.hosted_tools)} itself, so the request does not bound its cost. "
            "Under a budget, state the most that it may add to one call: "
            'allowance=Allowance(usd="0.25", tokens=100_000).'
        )
    # A request for no output runs no tool.
    return request.allowance.amount if request.allowance and request.max_output_tokens else NOTHING
