"""The activity: the agent's own loop, from where the store says that the run is until it must wait.

It may be repeated at any point. The run's id keeps the prompt from being added twice, and the session's lease keeps
a worker that is only thought dead from running beside its successor.
"""

from __future__ import annotations

import asyncio
import copy
import hashlib
from collections.abc import Sequence
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from symloop.agent import Agent
from symloop.budget import Budget
from symloop.errors import ProviderError, SessionError, StoreError
from symloop.results import Outcome
from symloop.runtime import openings, retries
from symloop.runtime.lifecycle import Start, execute
from symloop.runtime.run import Run
from symloop.session import Record, RunBegan, Step, Withdrawn
from symloop.temporal.locker import Locker
from symloop.temporal.workflow import ADVANCE, Leg, Progress

HEARTBEAT_S = 1.0
"""A cancel reaches a worker only in the answer to a heartbeat."""
MAX_WAIT_S = 86_400


class Advancer:
    def __init__(self, agent: Agent, deps: Any) -> None:
        settings = agent.setup.settings
        budgets = [_same_everywhere(each, f"{settings.name}/{n}") for n, each in enumerate(agent.setup.budgets)]
        self._agent, self._deps = agent.replace(budget=budgets), deps

    @activity.defn(name=ADVANCE)
    async def advance(self, leg: Leg) -> Progress:
        heart = asyncio.create_task(_beat(min(HEARTBEAT_S, leg.job.heartbeat_timeout_s / 4)))
        locker = Locker(self._agent.setup, leg.job.id)
        try:
            return await _Attempt(self._agent, leg, locker).make(self._deps)
        except StoreError:
            raise
        except Exception as error:
            await locker.put_error(error)  # Its text may quote the prompt.
            await locker.drop_prompt()
            raise ApplicationError("The run failed.", type=type(error).__name__, non_retryable=True) from None
        finally:
            heart.cancel()


class _Attempt:
    def __init__(self, agent: Agent, leg: Leg, locker: Locker) -> None:
        self._agent, self._leg, self._locker = agent, leg, locker
        self._steps = leg.after.steps

    async def make(self, deps: Any) -> Progress:
        agent, job, settings = self._agent, self._leg.job, self._agent.setup.settings
        budgets = [Budget.from_json(budget) for budget in job.budgets]
        start = Start(await self._locker.prompt(), job.session, job.user, deps, job.cache, budgets, run_id=job.id)
        try:
            result = await execute(agent.setup, self._loop, agent.on_usage, start)
        except ProviderError as error:
            # The loop has already waited out shorter ones, and made all its attempts.
            wait_s = (error.retryable and error.retry_after_s) or 0
            waits = 1 + (self._leg.after.waits if self._steps == self._leg.after.steps else 0)
            if not retries.MAX_RETRY_AFTER_S < wait_s <= MAX_WAIT_S or waits >= settings.max_attempts:
                raise
            return Progress(self._steps, wait_s=wait_s, waits=waits)
        if result.outcome is Outcome.AWAITING_APPROVAL:
            return Progress(result.steps, approvals=[approval.id for approval in result.approvals])
        if result.outcome is Outcome.MAX_STEPS and result.steps < settings.max_steps and activity.is_worker_shutdown():
            return Progress(result.steps)
        progress = Progress(result.steps, result.outcome.value, result.session.length)
        await self._locker.put_output(result.output, result.session)
        return progress

    async def _loop(self, run: Run) -> Outcome:
        session = run.session
        if isinstance(session.log[-1], Withdrawn):
            raise SessionError("The prompt was rejected, and its worker was lost before it could say why.")
        await run.journal.save()
        await self._locker.drop_prompt()
        run.meters = (self._locker.meter,)
        run.steps = _steps_of(run.id, await self._agent.sessions.records(session) if session.start else session.log)
        # Any that an earlier attempt has used no longer wait.
        given = self._leg.decisions
        if decisions := {each.id: given[each.id] for each in session.approvals if each.id in given}:
            openings.pick_up(run, decisions, is_retry=True)
        handover = asyncio.create_task(_stop_at_shutdown(run))
        try:
            return await self._agent.loop(run)
        finally:
            handover.cancel()
            self._steps = run.steps


async def _beat(every_s: float) -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(every_s)


async def _stop_at_shutdown(run: Run) -> None:
    """Have the loop end after this step, where another worker can take over with no outcome left unknown."""
    await activity.wait_for_worker_shutdown()
    run.settings = copy.copy(run.settings)
    run.settings.max_steps = 0


def _steps_of(run_id: str, log: Sequence[Record]) -> int:
    began = next((n for n, record in enumerate(log) if isinstance(record, RunBegan) and record.id == run_id), 0)
    return sum(isinstance(record, Step) and record.purpose in ("step", "closing") for record in log[began:])


def _same_everywhere(budget: Budget, place: str) -> Budget:
    """One object is one pot, and each worker has an object of its own. A run that moved would find a full pot."""
    shared = copy.copy(budget)
    shared.id = hashlib.sha256(place.encode()).hexdigest()[:24]
    return shared
