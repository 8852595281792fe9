"""The activity: the agent's own loop, from where the store says that the run is until it must wait.

It may be repeated at any point. The run's id keeps the prompt from being added twice, and the session's lease keeps
a worker that is only thought dead from running beside its successor.
"""

from __future__ import annotations

import asyncio
import copy
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from symloop import events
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
        settings = agent.compiled.settings
        budgets = [_same_everywhere(each, f"{settings.name}/{n}") for n, each in enumerate(agent.compiled.budgets)]
        wait_s = settings.session_wait_s + settings.tool_timeout_s  # The last worker may still be finishing its step.
        self._agent, self._deps = agent.replace(budget=budgets, session_wait_s=wait_s), deps

    @activity.defn(name=ADVANCE)
    async def advance(self, leg: Leg) -> Progress:
        attempt = _Attempt(self._agent, leg, self._deps)
        work = asyncio.create_task(attempt.make())
        shutdown = asyncio.create_task(activity.wait_for_worker_shutdown())
        shutdown.add_done_callback(lambda _: attempt.hand_over())
        try:
            while not work.done():
                activity.heartbeat()
                await asyncio.wait([work], timeout=min(HEARTBEAT_S, leg.job.heartbeat_timeout_s / 4))
        except asyncio.CancelledError:
            attempt.hand_over()
            if not await _is_only_thought_dead():  # Otherwise the call under way is still wanted, and paid for.
                work.cancel()
            await asyncio.gather(work, return_exceptions=True)
            raise
        finally:
            shutdown.cancel()
        return work.result()


class _Attempt:
    _run: Run | None = None
    _is_leaving = False

    def __init__(self, agent: Agent, leg: Leg, deps: Any) -> None:
        self._agent, self._leg, self._deps = agent, leg, deps
        self._locker = Locker(agent.compiled, leg.job.id, leg.job.session, leg.job.user)
        self._failures = leg.after.failures

    def hand_over(self) -> None:
        """Have the loop end after this step, where another worker can take over with no outcome left unknown."""
        self._is_leaving = True
        if self._run:
            self._run.settings.max_steps = 0

    async def make(self) -> Progress:
        """Temporal records an error's whole chain, and the worker logs it. So ours have none, and quote no text."""
        try:
            failure: Exception | None = await self._locker.error()
            if failure is None:  # A run that has failed is not tried again.
                try:
                    progress = await self._progress()
                    await self._locker.drop_reasons(self._leg.decisions)
                    return progress
                except StoreError:
                    raise
                except Exception as error:
                    await self._locker.put_error(failure := error)
        except StoreError as error:
            raise ApplicationError(str(error), type="StoreError") from None
        raise ApplicationError("The run failed.", type=type(failure).__name__, non_retryable=True)

    async def _progress(self) -> Progress:
        agent, job, settings = self._agent, self._leg.job, self._agent.compiled.settings
        budgets = [Budget.from_json(budget) for budget in job.budgets]
        prompt = await self._locker.prompt()
        start = Start(prompt, job.session, job.user, self._deps, job.cache, budgets, run_id=job.id)
        try:
            result = await execute(agent.compiled, self._loop, agent.on_usage, start)
        except ProviderError as error:
            # The loop has already waited out shorter ones.
            wait_s = (error.retryable and error.retry_after_s) or 0
            if not retries.MAX_RETRY_AFTER_S < wait_s <= MAX_WAIT_S or self._failures >= settings.max_attempts:
                raise
            return Progress(wait_s=wait_s, failures=self._failures)
        if result.outcome is Outcome.AWAITING_APPROVAL:
            return Progress(approvals=[approval.id for approval in result.approvals])
        if result.outcome is Outcome.MAX_STEPS and result.steps < settings.max_steps and self._is_leaving:
            return Progress(failures=self._failures)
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
        run.settings = copy.copy(run.settings)
        run.settings.max_attempts = max(1, run.settings.max_attempts - self._failures)
        run.subscribers.append(functools.partial(self._count_failures, run))
        # Any that an earlier attempt has used no longer wait.
        given = self._leg.decisions
        if decisions := {each.id: given[each.id] for each in session.approvals if each.id in given}:
            openings.pick_up(run, await self._locker.with_reasons(decisions), is_retry=True)
        self._run = run
        if self._is_leaving:
            self.hand_over()
        return await self._agent.loop(run)

    def _count_failures(self, run: Run, event: events.Event) -> None:
        """A call has `max_attempts` on its last model, however many timers come between them."""
        if event.run_id == run.id and isinstance(event, events.CallFinished):
            self._failures, run.settings.max_attempts = 0, run.compiled.settings.max_attempts
        elif event.run_id == run.id and isinstance(event, events.CallFailed) and len(run.providers) == 1:
            self._failures += 1


async def _is_only_thought_dead() -> bool:
    """After missed heartbeats Temporal forgets the activity, just as it does when the workflow is terminated."""
    details, info = activity.cancellation_details(), activity.info()
    if details is None or details.cancel_requested or details.worker_shutdown:
        return False
    try:
        workflow = activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        return (await workflow.describe()).status is WorkflowExecutionStatus.RUNNING
    except RPCError:
        return True


def _steps_of(run_id: str, log: Sequence[Record]) -> int:
    began = next((n for n, record in enumerate(log) if isinstance(record, RunBegan) and record.id == run_id), 0)
    return sum(isinstance(record, Step) and record.purpose in ("step", "closing") for record in log[began:])


def _same_everywhere(budget: Budget, place: str) -> Budget:
    """One object is one pot, and each worker has an object of its own. A run that moved would find a full pot."""
    shared = copy.copy(budget)
    shared.id = hashlib.sha256(place.encode()).hexdigest()[:24]
    return shared
