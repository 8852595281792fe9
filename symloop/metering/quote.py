"""The worst case of a request, and the hold that covers it.

The prompt is priced as a miss, at the dearest write that its markers can cause, and the whole output limit is added.
"""

from __future__ import annotations

import copy
import os
from functools import partial

from symloop.budget import Exhausted, Hold, HoldRequest, Settlement
from symloop.budget.bound import Tariff, counted_bound, worst_tariff
from symloop.budget.correction import Correction
from symloop.cache import Plan
from symloop.errors import ConfigError
from symloop.metering.abandoned import charge_stranded_calls
from symloop.metering.corrections import correction_for, may_test_correction, revise_correction
from symloop.metering.payer import Outbox, Payer
from symloop.metering.plausibility import is_believable
from symloop.metering.request import FollowUp, MarkedBody, MeteredRequest, Terms
from symloop.metering.settlement import HoldParts
from symloop.money import NOTHING, Amount
from symloop.usage import Usage

# Below this, asking the provider to count cannot win back enough to be worth a request.
WORTH_COUNTING_TOKENS = 1024
# The room that is kept for a last answer grows with the prompt, since a task that has found little has little to say.
LEAST_ANSWER_TOKENS, MOST_ANSWER_TOKENS = 256, 1024
PROMPT_TOKENS_PER_ANSWER_TOKEN = 8
# For the message that asks for that answer.
CLOSING_NOTE_TOKENS = 256
# After each tool search the provider reads the prompt again, within the same call. Room for this many readings at the
# full price also covers the provider's own limit of ten searches, where the prompt is cached.
SEARCH_READINGS = 2


class Quote:
    """The most that one request can cost its payer."""

    def __init__(self, request: MeteredRequest, plan: Plan, payer: Payer) -> None:
        self._request, self._plan, self._payer = request, plan, payer
        self._size = request.size
        self._correction = correction_for(request.account, request.model, payer.clock.now())
        self._allowance = _allowance_for(request, payer)
        self._tests_correction = False
        self._held_tariff: Tariff | None = None
        self.least_input_tokens = request.size.least

    async def reserve(self, body: MarkedBody, terms: Terms, outbox: Outbox) -> Hold:
        """Take the hold, or raise `Exhausted`."""
        await charge_stranded_calls()
        try:
            return await self._reserve(body, terms, outbox)
        except Exhausted as refusal:
            # A correction that is too large for the whole limit would never meet an ordinary bill, and so never fade.
            if self._correction and _exceeds_whole_limit(refusal) and self._may_test_correction():
                self._correction, self._tests_correction = None, True
                return await self.reserve(body, terms, outbox)
            if terms.purpose != "refresh":  # Nobody is waiting for that one's reply.
                self._payer.refusal = copy.copy(refusal)  # Without the traceback, which refers to the whole request.
            raise

    async def _reserve(self, body: MarkedBody, terms: Terms, outbox: Outbox) -> Hold:
        """A tight budget first gets a closer count of the prompt, and then a lower output limit."""
        request, size = self._request, self._size
        hold_for = partial(self._hold_for, body, terms, outbox)
        if self._payer.budgets and _is_worth_counting(request):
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

    def parts_of(self, hold: Hold) -> HoldParts:
        """How much of the hold is for the output, and how much for the provider's own tools."""
        tariff = self._held_tariff or self._tariff(self._size.reported + self._size.bound)
        return HoldParts(tariff.of(0, hold.output_tokens).less(self._allowance), self._allowance)

    def at_most(self, hold: Hold, prompt_usage: Usage | None, output_tokens: int) -> Amount:
        """What a broken call may have cost, if it wrote no more than `output_tokens`.

        A stream's first event can report the input, but nothing reports the output before the end.
        """
        if prompt_usage is None or not is_believable(prompt_usage.input_tokens, self.least_input_tokens):
            tariff = self._held_tariff or self._tariff(self._size.reported + self._size.bound)
            return hold.amount.plus(tariff.per_output_token, output_tokens - hold.output_tokens)
        pico = self._request.model.cost(prompt_usage)
        known = Amount(self._correction.price(pico) if self._correction else pico, prompt_usage.input_tokens)
        return known.plus(self._tariff(prompt_usage.input_tokens).of(0, output_tokens))

    async def learn_from_bill(self, hold: Hold, settlement: Settlement, *, is_overrun: bool) -> None:
        """Enlarge the model's later holds after a bill above this one, and shrink them again as bills are ordinary."""
        request, usage, store = self._request, settlement.usage, self._payer.store
        # With the provider's own tools, it is the caller's allowance that was too small, and not our bound.
        if (
            usage is None
            or request.hosted_tools
            or usage.provider_tool_calls
            or not (is_overrun or self._correction or self._tests_correction)
        ):
            return
        needed = Correction.after(
            estimated=self._size.bound,
            counted=usage.input_tokens - self._size.reported,
            excess_output=usage.output_tokens - hold.output_tokens,
            expected_pico=self._listed_tariff(usage.input_tokens).of(usage.input_tokens, usage.output_tokens).pico or 0,
            billed_pico=settlement.amount.pico or 0,
        )
        if is_overrun or not settlement.reason:  # A report that was not believed says nothing about the bound.
            now = self._payer.clock.now()
            await revise_correction(
                store, request.account, request.model, needed=needed, now=now, is_test=self._tests_correction
            )

    def _may_test_correction(self) -> bool:
        return may_test_correction(self._request.account, self._request.model, self._payer.clock.now())

    async def _hold_for(self, body: MarkedBody, terms: Terms, outbox: Outbox, min_output_tokens: int) -> Hold:
        request, payer, size, labels = self._request, self._payer, self._size, self._payer.labels
        tokens = size.reported + (self._correction.tokens(size.bound) if self._correction else size.bound)
        tokens = min(tokens, request.model.rules.context_window or tokens)  # A longer prompt is rejected, unbilled.
        tariff = self._held_tariff = self._tariff(tokens)
        keep_free = NOTHING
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
            is_queued=terms.is_queued,
            agent=labels.agent,
            user=labels.user,
            session=labels.session,
            tags=labels.tags,
        )
        return await outbox.save_with(partial(payer.store.reserve, wanted, log_if_refused=terms.saves_if_refused))

    def _room_for(self, follow_up: FollowUp, tariff: Tariff, tokens: int, min_output_tokens: int) -> Amount:
        """What must stay free beyond this hold, so that the follow-up's own hold will fit."""
        answer_tokens = min(MOST_ANSWER_TOKENS, LEAST_ANSWER_TOKENS + tokens // PROMPT_TOKENS_PER_ANSWER_TOKEN)
        output_tokens = min(
            follow_up.max_output_tokens, self._request.min_output_tokens + follow_up.thinking_tokens + answer_tokens
        )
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
        if self._request.findable_tokens and self._request.max_output_tokens:
            read_again = SEARCH_READINGS * (tokens + self._request.findable_tokens) + self._request.findable_tokens
            tariff = tariff._replace(extra=tariff.of(read_again, 0))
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


def _is_worth_counting(request: MeteredRequest) -> bool:
    """Whether the bound is loose, or rests on a report of more tokens than any text of this size has."""
    guess = request.outline.blocks[-1].end if len(request.outline) else 0
    return request.size.bound > WORTH_COUNTING_TOKENS or request.size.reported > WORTH_COUNTING_TOKENS + 4 * guess


def _exceeds_whole_limit(refusal: Exhausted) -> bool:
    balance, needed = refusal.balance, refusal.needed
    pairs = ((needed.pico or 0, balance.limit_pico), (needed.tokens, balance.limit_tokens))
    return any(limit is not None and amount > limit for amount, limit in pairs)
