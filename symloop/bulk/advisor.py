"""Choosing each call's tier, while the job is still finding out how the tiers behave.

Where the choice depends on something that is not yet known, such as the hit rate in a batch, a few calls go ahead as a
*trial*, and the others wait for what those show. So a bad tier costs little, and a good one is used for nearly all.
"""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from symloop.bulk.activity import Activity, Place
from symloop.bulk.choice import Call, Deadline, cheapest, price_factor
from symloop.bulk.experience import Experience
from symloop.cache import Notice
from symloop.conversation import SessionRequest
from symloop.errors import ProviderError
from symloop.logs import log
from symloop.providers import Provider
from symloop.providers.tiers import QueuedTier, Tier, tiers_of
from symloop.reporting import Reporter
from symloop.usage import Usage

_FIRST_TRIAL, _TRIAL_GROWTH = 16, 4
# Calls wait for trials only in this first part of the job's time.
_TIME_FOR_TRIALS = 1 / 6
# A tier that fails so many calls in a row is left alone for a while.
_FAILURES_TO_REST, _REST_S = 20, 600


class Advice(NamedTuple):
    """Where a call should go. No tier means that it is made as any other call."""

    tier: Tier | None
    give_up_at: float = math.inf
    is_trial: bool = False


class Advisor:
    """Knows which tiers one job can use."""

    def __init__(
        self, providers: Sequence[Provider], deadline: Deadline, experience: Experience, activity: Activity
    ) -> None:
        self.tiers = {provider: tiers_of(provider) for provider in providers}
        self._deadline, self._experience, self._activity = deadline, experience, activity
        self._trials_end_at = deadline.started_at + deadline.max_wait_s * _TIME_FOR_TRIALS
        self._trials = 0
        self._lesson: asyncio.Future[None] | None = None
        self._failures = Counter[Tier]()
        self._resting_until: dict[Tier, float] = {}

    def usable(self, request: SessionRequest, reporter: Reporter) -> list[Tier]:
        """The tiers that have a price for this request. If there are none, the run gets a notice that says why."""
        options = request.encoded.wire.options
        if options.get("speed") == "fast" or options.get("service_tier") in ("flex", "priority", "fast", "ultrafast"):
            why = "The agent's options choose a speed or a tier themselves."
        elif not (tiers := self.tiers.get(request.provider)):
            why = f"No cheaper tier is known on {request.model.platform}."
        elif priced := [tier for tier in tiers if (price_factor(tier, request.model) or 1) < 1]:
            return priced
        else:
            why = f'No tier of {request.model.name} has a price. Give one: Prices.per_million(tiers={{"batch": 0.5}}).'
        reporter.notice(Notice("no_cheaper_tier", f"max_wait_s saves nothing here. {why}"))
        return []

    async def choose(self, forecast: Callable[[], Call], tiers: Collection[Tier], place: Place) -> Advice:
        """The cheapest of these tiers that there is time for. For a trial, the caller must call `end_trial`."""
        experience, deadline = self._experience, self._deadline
        while True:
            call = forecast()
            now = call.now
            awake = [tier for tier in tiers if self._resting_until.get(tier, 0) <= now]
            allowed = [tier for tier in awake if deadline.allows(tier, awake, experience, now)]
            tier, is_trial = cheapest(call, allowed, experience, outlook=1), False
            if isinstance(tier, QueuedTier) and cheapest(call, allowed, experience, outlook=-1) is not tier:
                samples = experience.queues[tier.name].hit_rate.samples
                if now >= self._trials_end_at:
                    tier = cheapest(call, allowed, experience, outlook=0)
                elif self._trials < max(_FIRST_TRIAL, _TRIAL_GROWTH * samples):
                    self._trials, is_trial = self._trials + 1, True
                else:
                    await place.rest(asyncio.shield(self._next_lesson()))
                    await place.take()
                    continue
            give_up_at = deadline.give_up_at(tier, awake, now) if isinstance(tier, QueuedTier) else math.inf
            return Advice(tier, give_up_at, is_trial)

    def end_trial(self) -> None:
        """A trial's outcome is in the job's experience."""
        self._trials -= 1

    def wake_if_trials_ended(self) -> bool:
        """Let the calls that wait for trials choose again, and say whether there were any."""
        if self._trials or not self._lesson or self._lesson.done():
            return False
        self._lesson.set_result(None)
        return True

    def answered(self, tier: Tier, usage: Usage, reporter: Reporter) -> None:
        """A call that asked for this tier has its reply."""
        if tier.surcharge in usage.surcharges:
            self._failures[tier] = 0
        else:
            self.failed(tier, None, reporter)

    def failed(self, tier: Tier, error: ProviderError | None, reporter: Reporter) -> None:
        """The tier has failed a call. No error means that it served the call at the usual price."""
        # A queue's failures come together, and say little about the next batch unless they are for good.
        self._failures[tier] += not (isinstance(tier, QueuedTier) and error and error.retryable)
        if self._failures[tier] >= _FAILURES_TO_REST:
            self._resting_until[tier], self._failures[tier] = self._activity.clock.now() + _REST_S, 0
            log("warning", "tier_unavailable", tier=tier.name, kind=error.kind if error else "not_served")
        why = str(error) if error else "It answered at the usual price."
        reporter.notice(Notice("tier_failed", f"The {tier.name} tier did not serve a call. {why}"))

    def _next_lesson(self) -> asyncio.Future[None]:
        if self._lesson is None or self._lesson.done():
            self._lesson = self._activity.timer(self._trials_end_at)
        return self._lesson
