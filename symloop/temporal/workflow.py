"""The workflow: it has a worker run the agent's loop until the run must wait, and does the waiting.

Its history holds ids, limits, and each yes or no. Prompts, replies, tool data and reasons are only in the store.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

ADVANCE = "symloop.advance"
MAX_HISTORY_EVENTS = 500
NO_DECISION = "Nobody decided in time."

# Only a lost worker or store is retried here. Whatever the loop has retried itself comes as a final error.
_RECOVERY = RetryPolicy(maximum_interval=timedelta(minutes=1), maximum_attempts=30)
_LONGEST_LEG = timedelta(days=365)


@dataclass(frozen=True)
class RunRequest:
    """What a durable run was started with, apart from its prompt."""

    id: str
    session: str
    user: str | None
    budgets: list[dict[str, Any]]
    cache: bool | str | None
    approval_timeout_s: float
    heartbeat_timeout_s: float
    tags: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LegReport:
    """Where a leg stopped. With no outcome, there is another."""

    steps: int = 0
    outcome: str | None = None
    session_length: int = 0
    approvals: list[str] = field(default_factory=list)
    wait_s: float = 0
    failures: int = 0
    """The attempts used up by the model call that waits."""


@dataclass(frozen=True)
class Leg:
    """The part of a run between two waits."""

    job: RunRequest
    after: LegReport = field(default_factory=LegReport)
    decisions: dict[str, bool | str] = field(default_factory=dict)


# The sandbox would import symloop again for each run, to guard code that touches nothing outside this file.
@workflow.defn(name="symloop.run", sandboxed=False)
class RunWorkflow:
    """One durable run: legs on workers, with the waits for timers and approvals between them."""

    @workflow.init
    def __init__(self, leg: Leg) -> None:
        self._job = leg.job
        self._waiting: list[str] = []
        self._decisions: dict[str, bool | str] = {}

    @workflow.run
    async def run(self, leg: Leg) -> LegReport:
        while True:
            progress: LegReport = await workflow.execute_activity(
                ADVANCE,
                leg,
                result_type=LegReport,
                start_to_close_timeout=_LONGEST_LEG,
                heartbeat_timeout=timedelta(seconds=self._job.heartbeat_timeout_s),
                retry_policy=_RECOVERY,
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
            if progress.outcome:
                return progress
            if workflow.cancellation_reason() is not None:  # The leg ended by itself before it heard of the cancel.
                raise asyncio.CancelledError
            if progress.wait_s:
                await workflow.sleep(progress.wait_s)
            leg = Leg(self._job, progress, await self._decisions_on(progress.approvals))
            if workflow.info().get_current_history_length() >= MAX_HISTORY_EVENTS:
                workflow.continue_as_new(leg)

    @workflow.query
    def waiting(self, job_id: str) -> list[str] | None:
        """The approvals that need a decision, or None if the session has gone on to another run."""
        return self._waiting if job_id == self._job.id else None

    @workflow.update
    def decide(self, decisions: dict[str, bool | str]) -> None:
        self._decisions |= decisions
        self._waiting = [each for each in self._waiting if each not in decisions]

    @decide.validator
    def _check(self, decisions: dict[str, bool | str]) -> None:
        """What is refused here leaves nothing in the history."""
        if unknown := decisions.keys() - set(self._waiting):
            raise ApplicationError(
                f"No call waits for approval {min(unknown)!r:.40}. Those that wait: {self._waiting or 'none'}."
            )
        if not decisions:
            raise ApplicationError("Give at least one decision.")

    async def _decisions_on(self, approvals: list[str]) -> dict[str, bool | str]:
        self._waiting, self._decisions = list(approvals), {}
        if approvals:
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: not self._waiting, timeout=self._job.approval_timeout_s)
        self._waiting = []
        return {each: self._decisions.get(each, NO_DECISION) for each in approvals}
