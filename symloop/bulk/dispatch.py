"""One run's model calls within a job: when each is made, and at which tier. `PaidCall` still makes every one."""

from __future__ import annotations

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from symloop.budget import Exhausted
from symloop.bulk.activity import Activity, Place
from symloop.bulk.advisor import Advice, Advisor
from symloop.bulk.cap import MOST_AT_RISK, Cap
from symloop.bulk.experience import Experience
from symloop.bulk.forecast import Forecast
from symloop.bulk.queued_call import QueuedCall
from symloop.bulk.queues import Queues
from symloop.bulk.record import JobRecord
from symloop.bulk.smaller_holds import counted, is_cut_off, likely_hold, shortened, sufficient_limit
from symloop.bulk.ticket import Ticket
from symloop.bulk.tier_request import at_tier
from symloop.conversation import SessionRequest
from symloop.errors import ErrorCause, ProviderError
from symloop.messages import Reply
from symloop.metering import PaidCall, Payer
from symloop.metering.pacing import was_crowded_out
from symloop.money import NOTHING
from symloop.providers.tiers import QUEUE_IS_FULL, QueuedTier, Tier
from symloop.results import Outcome
from symloop.runtime import CompiledAgent
from symloop.runtime.step import Suspended

_WAIT_WHEN_STOPPED_S = 30
_TRIES_PER_TIER = 3
# Being turned away by a full queue or a rate limit counts as this much of a try.
_TRY_IF_TURNED_AWAY = 0.2
_PAUSE_FOR_CAPACITY_S = 2


@dataclass(kw_only=True, slots=True)
class JobParts:
    """What all the runs of a job share."""

    agent: CompiledAgent
    record: JobRecord | None
    activity: Activity
    experience: Experience
    advisor: Advisor
    queues: Queues
    can_wait: bool
    cap: Cap = field(default_factory=Cap)
    open_runs: int = 0
    """A run is open from the reading of its prompt until the caller has taken its result."""


@dataclass(kw_only=True, eq=False, slots=True)
class RunDispatcher:
    """The `Dispatcher` of one run."""

    job: JobParts
    place: Place
    session_id: str | None = None
    """Known in a named job."""
    adopted: Ticket | None = None
    """The run's next request, if an earlier start of the job has submitted it."""
    payer: Payer | None = None
    """Set by the first call."""
    earlier_ending: Outcome | None = None
    """How an earlier start of the job ended this run, where the run itself would go on."""
    _forecast: Forecast = field(init=False)

    async def make(self, call: PaidCall) -> Reply:
        """Make the call at the cheapest tier that serves it."""
        request, job = call.request, self.job
        assert isinstance(request, SessionRequest)
        if self.payer is None:
            await self._begin(call)
        is_step = call.terms.purpose == "step"
        if self.adopted and not (is_step and self.adopted.tier.provider.model.name == request.model.name):
            self._leave_adopted()
        try:
            reply = await (self._step(call, request) if is_step else call.make())
        except Exhausted as error:
            job.cap.refused(error, has_begun=self._forecast.step > 0)
            raise
        job.cap.paid(call.payer)
        if job.record:
            await job.record.save_task()
        await self.place.take()
        return reply

    def end(self, outcome: Outcome | None) -> None:
        """The run is over. With no outcome, it has failed."""
        if self.adopted and outcome is None:
            self.adopted.is_for_next_start = True
        self._leave_adopted()
        if self.payer:
            self.job.cap.ended(self.payer, is_whole=outcome is Outcome.DONE and not self._forecast.is_resumed)
        self.place.leave()

    def _leave_adopted(self) -> None:
        if ticket := self.adopted:
            self.adopted = None
            ticket.release(has_ended=False)

    async def _begin(self, call: PaidCall) -> None:
        job, answer = self.job, self.job.agent.answer
        self.payer = call.payer
        self._forecast = forecast = Forecast(job.experience, call.request, answer.name if answer else None)
        if forecast.is_resumed and job.record and self.session_id:
            self.earlier_ending = await job.record.ending(self.session_id)
            if self.earlier_ending:
                raise Suspended
        await job.cap.read(call.payer)
        if not self.adopted and not job.queues.all_claimed.is_set():
            # Those requests may fill the budget. Waiting for room now would keep their runs from being started.
            await self.place.rest(job.queues.all_claimed.wait())
        if forecast.is_resumed or self.adopted:
            job.cap.go_on(call.payer)
        elif job.cap.applies:
            if forecast.has_tools:
                guess = forecast.high_guess(call.request, job.agent.settings.max_steps)
                if not (admitted := job.cap.ask_to_begin(call.payer, guess)).done():
                    await self.place.rest(admitted)
            job.cap.check_open(call.payer)

    async def _step(self, call: PaidCall, request: SessionRequest) -> Reply:
        job, tries = self.job, defaultdict[Tier | None, float](float)
        tiers = job.advisor.usable(request, call.payer.reporter) if job.can_wait else []
        while True:
            advice = Advice(self.adopted.tier if self.adopted else None)
            if not self.adopted:
                await self.place.take()
                if left := [tier for tier in tiers if tries.get(tier, 0) < _TRIES_PER_TIER]:
                    advice = await job.advisor.choose(partial(self._forecast.of, call), left, self.place)
            try:
                if reply := await self._try(self._informed(call), advice, may_shorten=not tries):
                    return reply
                tries[advice.tier] += 1
            except ProviderError as error:
                if advice.tier is None or error.cause is ErrorCause.SAFETY:
                    raise
                tries[advice.tier] += await self._tries_used_by(error, advice.tier, call)
            finally:
                if advice.is_trial:
                    job.advisor.end_trial()

    def _informed(self, call: PaidCall) -> PaidCall:
        """The call, with what the job knows: whether another will follow, and how long a whole reply is."""
        cache = replace(call.cache, chance_of_next=self._forecast.chance_of_next)
        useful_tokens = self.job.experience.longest_reply_tokens
        if not self.job.cap.applies or useful_tokens <= call.terms.useful_output_tokens:
            return replace(call, cache=cache)
        return replace(call, cache=cache, terms=replace(call.terms, useful_output_tokens=useful_tokens))

    async def _try(self, call: PaidCall, advice: Advice, *, may_shorten: bool) -> Reply | None:
        """One attempt. None stands for a reply that was cut off only because we lowered its limit."""
        job, tier, expected = self.job, advice.tier, self._forecast.of(call)
        ticket, self.adopted = self.adopted, None
        limit = wanted = call.request.max_output_tokens
        if may_shorten and self._is_cap_tight(call, tier):
            limit = sufficient_limit(call.request, job.experience)
            call = counted(call) if isinstance(tier, QueuedTier) and not ticket else call
        if is_shortened := ticket.is_shortened if ticket else limit < wanted:
            call = shortened(call, limit)
        if isinstance(tier, QueuedTier):
            queue, policy = job.experience.queues[tier.name], call.cache.policy
            ttl = None if policy.ttl or policy.tools_ttl else expected.ttl_in_queue(queue.took_s)
            queued = QueuedCall(
                call=call,
                tier=tier,
                queues=job.queues,
                place=self.place,
                session_id=self.session_id,
                give_up_at=advice.give_up_at,
                is_shortened=is_shortened,
                ttl=ttl,
                ticket=ticket,
            )
            reply = await queued.make()
            job.cap.queued_hold = queued.ticket.hold.amount if queued.ticket else NOTHING
            # What an earlier start's request could have read is not known.
            readable = 0 if ticket else expected.readable(took_s=queue.took_s or 0, ttl=ttl)
            hit_rate = queue.hit_rate
        else:
            if job.record:  # The next start would otherwise pay for the same reply again.
                call = replace(call, terms=replace(call.terms, keeps_reply_s=_WAIT_WHEN_STOPPED_S))
            async with job.cap.at_risk(likely_hold(call.request)) if job.record else nullcontext():
                reply = await (replace(call, request=at_tier(call.request, tier)) if tier else call).make()
            readable = expected.readable()
            hit_rate = job.experience.live_hit_rate(is_own=readable > expected.shared)
        if is_shortened and is_cut_off(reply):
            return None
        if reply.usage:
            self._forecast.count_hit(expected, reply.usage, readable=readable, hit_rate=hit_rate)
            self._forecast.add_reply(call, expected, reply, reply.usage)
            if tier:
                job.advisor.answered(tier, reply.usage, call.payer.reporter)
        return reply

    def _is_cap_tight(self, call: PaidCall, tier: Tier | None) -> bool:
        """Whether the size of their holds would keep the job's calls waiting for each other."""
        job = self.job
        if not job.cap.applies or not (job.record or isinstance(tier, QueuedTier)):
            return False
        holds = job.open_runs if isinstance(tier, QueuedTier) else job.open_runs / MOST_AT_RISK
        return not job.cap.can_hold(likely_hold(call.request), times=holds)

    async def _tries_used_by(self, error: ProviderError, tier: Tier, call: PaidCall) -> float:
        if error.kind == QUEUE_IS_FULL or was_crowded_out(error):
            return _TRY_IF_TURNED_AWAY
        self.job.advisor.failed(tier, error, call.payer.reporter)
        if not error.retryable or error.maybe_billed:  # If the request itself is at fault, a live call says why.
            return _TRIES_PER_TIER
        if not isinstance(tier, QueuedTier):
            await self.place.rest(self.job.activity.timer(call.payer.clock.now() + _PAUSE_FOR_CAPACITY_S))
        return 1
