"""The activity: the agent's own loop, from where the store says that the run is until it must wait.

It may be repeated at any point. The run's id keeps the prompt from being added twice, and the session's lease keeps
a worker that is only thought dead from running beside its successor.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from symloop.agent import Agent
from symloop.budget import Budget
from symloop.errors import ProviderError, SessionError, StoreError
from symloop.metering import pacing
from symloop.results import Outcome
from symloop.runtime import Run, Start, decide, execute
from symloop.session import Record, RunBegan, Step, Withdrawn
from symloop.temporal.payloads import Payloads
from symloop.temporal.workflow import ADVANCE, Leg, LegReport

HEARTBEAT_S = 1.0
"""A cancel reaches a worker only in the answer to a heartbeat."""
MAX_WAIT_S = 86_400


class LegRunner:
    """Holds the activity that a worker registers for one agent."""

    def __init__(self, agent: Agent, deps: Any) -> None:
        settings = agent.compiled.settings
        wait_s = settings.session_wait_s + settings.tool_timeout_s  # The last worker may still be finishing its step.
        self._agent, self._deps = agent.replace(session_wait_s=wait_s), deps

    @activity.defn(name=ADVANCE)
    async def advance(self, leg: Leg) -> LegReport:
        """Run the agent's loop until the run ends or must wait, with heartbeats meanwhile."""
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
        self._payloads = Payloads(agent.compiled, leg.job.id, leg.job.session, leg.job.user)

    def hand_over(self) -> None:
        """Have the loop end after this step, where another worker can take over with no outcome left unknown."""
        self._is_leaving = True
        if self._run:
            self._run.is_suspended = True

    async def make(self) -> LegReport:
        """Temporal records an error's whole chain, and the worker logs it. So ours have none, and quote no text."""
        try:
            failure: Exception | None = await self._payloads.error()
            if failure is None:  # A run that has failed is not tried again.
                try:
                    progress = await self._progress()
                    await self._payloads.drop_reasons(self._leg.decisions)
                    return progress
                except StoreError:
                    raise
                except Exception as error:
                    await self._payloads.put_error(failure := error)
        except StoreError as error:
            raise ApplicationError(str(error), type="StoreError") from None
        raise ApplicationError("The run failed.", type=type(failure).__name__, non_retryable=True)

    async def _progress(self) -> LegReport:
        agent, job, settings = self._agent, self._leg.job, self._agent.compiled.settings
        budgets = [Budget.from_json(budget) for budget in job.budgets]
        prompt = await self._payloads.prompt()
        start = Start(
            prompt=prompt,
            session=job.session,
            user=job.user,
            deps=self._deps,
            cache=job.cache,
            budget=budgets,
            tags=job.tags,
            run_id=job.id,
            before_loop=self._prepare,
            counters=(self._payloads.counter,),
            earlier_failures=self._leg.after.failures,
        )
        try:
            result = await execute(agent.compiled, start, loop=agent.loop, on_usage=agent.on_usage)
        except ProviderError as error:
            # The loop has already waited out shorter ones.
            wait_s = (error.retryable and error.retry_after_s) or 0
            if not pacing.MAX_PAUSE_S < wait_s <= MAX_WAIT_S or self._failures >= settings.max_attempts:
                raise
            return LegReport(wait_s=wait_s, failures=self._failures)
        if result.outcome is Outcome.AWAITING_APPROVAL:
            return LegReport(approvals=[approval.id for approval in result.approvals])
        if result.outcome is Outcome.MAX_STEPS and result.steps < settings.max_steps and self._is_leaving:
            return LegReport(failures=self._failures)
        progress = LegReport(result.steps, result.outcome.value, result.session.length)
        await self._payloads.put_output(result.output, result.session)
        return progress

    async def _prepare(self, run: Run) -> None:
        session = run.session
        if isinstance(session.log[-1], Withdrawn):
            raise SessionError("The prompt was rejected, and its worker was lost before it could say why.")
        await run.save()
        await self._payloads.drop_prompt()
        run.steps = _steps_of(run.id, await self._agent.sessions.records(session) if session.start else session.log)
        # Any that an earlier attempt has used no longer wait.
        given = self._leg.decisions
        if decisions := {each.id: given[each.id] for each in session.approvals if each.id in given}:
            decide(run, await self._payloads.with_reasons(decisions))
        self._run = run
        if self._is_leaving:
            self.hand_over()

    @property
    def _failures(self) -> int:
        """A call has `max_attempts` on its last model, however many timers come between them."""
        return self._run.conversation.failures if self._run else self._leg.after.failures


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
