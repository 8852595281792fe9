"""Starting durable runs, following them, and serving them."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any, Self

from temporalio import client as temporal
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.common import QueryRejectCondition
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from symloop.agent import Agent
from symloop.budget import check_tags
from symloop.cache import CachePolicy
from symloop.config import Budgets, UserPrompt, budgets_in
from symloop.conversation import find_session
from symloop.errors import ConfigError, SessionError, SymloopError
from symloop.messages import json_bytes
from symloop.results import Outcome
from symloop.runtime import Decisions, are_decisions
from symloop.session import Approval, Session
from symloop.temporal.activity import HEARTBEAT_S, LegRunner
from symloop.temporal.payloads import Payloads, shared_store
from symloop.temporal.workflow import Leg, LegReport, RunRequest, RunWorkflow

DEFAULT_ADDRESS = "localhost:7233"
FIRST_POLL_S, LONGEST_POLL_S = 0.05, 2.0
ASK_AGAIN_AFTER = timedelta(seconds=3)
"""A query that went to a worker as it died is never answered."""
_NO_WORKER = (RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.FAILED_PRECONDITION, RPCStatusCode.CANCELLED)


@dataclass(frozen=True, slots=True)
class DurableResult:
    """As `Result`, but for the whole run, on however many workers."""

    output: Any
    outcome: Outcome
    cost: Decimal | None
    uncertain_cost: Decimal | None
    steps: int
    session: Session


class DurableAgent:
    """An agent whose runs happen on workers. Clients and workers make it alike: same agent, store and queue."""

    def __init__(self, agent: Agent, client: temporal.Client, *, task_queue: str | None = None) -> None:
        self._store = shared_store(agent.compiled)
        if agent.compiled.settings.name == Agent.__name__:
            raise ConfigError(
                'A durable agent needs a name, or it would share a queue and pots with any other. Give name="...".'
            )
        self._agent, self._client = agent, client
        self.task_queue = task_queue or f"symloop.{agent.compiled.settings.name}"

    @classmethod
    async def connect(cls, agent: Agent, address: str | None = None, *, task_queue: str | None = None) -> Self:
        """Connect as the `temporal` command would: by TEMPORAL_ADDRESS, TEMPORAL_API_KEY and the like, or its file."""
        shared_store(agent.compiled)
        try:
            config = ClientConfig.load_client_connect_config()
        except RuntimeError as error:
            raise ConfigError(f"Temporal's settings cannot be read: {error}. Check the TEMPORAL_ variables.") from None
        config["target_host"] = address = address or config.get("target_host") or DEFAULT_ADDRESS
        try:
            client = await temporal.Client.connect(**config)
        except (RuntimeError, ValueError) as error:
            raise SymloopError(
                f"Temporal does not answer at {address!r}. Start it (`temporal server start-dev`), or give its "
                "HOST:PORT in TEMPORAL_ADDRESS."
            ) from error
        try:
            await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
        except RPCError as error:
            raise ConfigError(
                f"Temporal refuses namespace {client.namespace!r} ({error.status.name}). "
                "Check TEMPORAL_NAMESPACE and TEMPORAL_API_KEY."
            ) from None
        return cls(agent, client, task_queue=task_queue)

    async def start(
        self,
        prompt: UserPrompt,
        *,
        session: Session | str | None = None,
        user: str | None = None,
        budget: Budgets = None,
        cache: str | bool | None = None,
        tags: Mapping[str, str] | None = None,
        approval_timeout_s: float = 7 * 86_400,
        heartbeat_timeout_s: float = 30,
    ) -> DurableRun:
        """Hand a run to the workers. It does not wait for one."""
        for name, seconds in ("approval_timeout_s", approval_timeout_s), ("heartbeat_timeout_s", heartbeat_timeout_s):
            if not 0 < seconds <= 10**9:
                raise ConfigError(f"{name}={seconds!r} must be a number above zero, up to 10**9.")
        if not isinstance(cache, str | bool | None):
            raise ConfigError(f"cache={cache!r} cannot go to a worker. Give a strategy's name, or set it on the agent.")
        CachePolicy.of(cache)
        run_id = os.urandom(12).hex()
        found, _ = find_session(f"durable-{run_id}" if session is None else session, user, self._store)
        budgets = [each.to_json() for each in budgets_in(budget)]
        job = RunRequest(
            id=run_id,
            session=found.id,
            user=found.user,
            budgets=budgets,
            cache=cache,
            approval_timeout_s=approval_timeout_s,
            heartbeat_timeout_s=heartbeat_timeout_s,
            tags=check_tags(tags or {}),
        )
        payloads = Payloads(self._agent.compiled, run_id, found.id, found.user)
        await payloads.put_prompt(prompt)
        try:
            handle = await self._client.start_workflow(
                RunWorkflow.run, Leg(job), id=_workflow_id(found), task_queue=self.task_queue, memo={"run": run_id}
            )
        except WorkflowAlreadyStartedError:
            await payloads.drop_prompt()
            raise SessionError(
                f"Session {found.id!r} has a run under way. Wait for its result, or cancel it."
            ) from None
        return DurableRun(self._agent, self._client, found, run_id, handle.first_execution_run_id)

    async def find(self, session: Session | str, *, user: str | None = None) -> DurableRun:
        """The session's latest durable run, whichever process started it."""
        found, _ = find_session(session, user, self._store)
        with _unless_missing(f"Session {found.id!r} has no durable run. Check its id and its user."):
            latest = await self._client.get_workflow_handle(_workflow_id(found)).describe()
        return DurableRun(
            self._agent, self._client, found, await latest.memo_value("run"), latest.raw_info.first_run_id
        )

    def worker(self, *, deps: Any = None, max_runs: int = 100) -> Worker:
        """A worker, to use with `async with`. On leaving it, each run finishes its step and goes to another."""
        return Worker(
            self._client,
            task_queue=self.task_queue,
            workflows=[RunWorkflow],
            activities=[LegRunner(self._agent, deps).advance],
            max_concurrent_activities=max_runs,
            max_cached_workflows=0,  # Histories are short, and then no workflow waits for a dead worker's cache.
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_S),
            graceful_shutdown_timeout=timedelta(seconds=self._agent.tool_timeout_s),
        )


class DurableRun:
    """A handle. Dropping it, or the process that holds it, does not affect the run."""

    def __init__(
        self, agent: Agent, client: temporal.Client, session: Session, run_id: str, first_execution: str | None
    ) -> None:
        self.session_id = session.id
        self.workflow_id = _workflow_id(session)
        self._agent, self._session, self._run_id = agent, session, run_id
        self._payloads = Payloads(agent.compiled, run_id, session.id, session.user)
        # A long run is a chain of executions. Messages go to its last, and its result is followed from its first.
        self._last = client.get_workflow_handle(self.workflow_id, first_execution_run_id=first_execution)
        self._first = client.get_workflow_handle(self.workflow_id, run_id=first_execution, result_type=LegReport)

    async def approvals(self, *, wait: bool = True) -> tuple[Approval, ...]:
        """The calls that need a decision. With `wait`, it is empty only once the run has ended."""
        pause_s = FIRST_POLL_S
        while (waiting := await self._waiting(wait)) is not None:
            session = await self._agent.sessions.get(self._session) if waiting else None
            if session and (approvals := tuple(each for each in session.approvals if each.id in waiting)):
                return approvals
            if not wait:
                break
            await asyncio.sleep(pause_s)
            pause_s = min(1.5 * pause_s, LONGEST_POLL_S)
        return ()

    async def decide(self, approvals: Decisions) -> None:
        """Map ids to True, False, or a reason for saying no. The run goes on once all of a turn's are decided."""
        if not are_decisions(approvals):
            raise ConfigError(f"{approvals!r:.80} must map ids to True, False, or a reason for saying no.")
        decisions = await self._payloads.put_reasons(approvals)
        try:
            with _unless_missing(f"The run on session {self.session_id!r} has ended, so no call waits."):
                await self._last.execute_update(RunWorkflow.decide, decisions)
        except (temporal.WorkflowUpdateFailedError, SessionError) as error:
            await self._payloads.drop_reasons(decisions)
            raise SessionError(str(error.__cause__ or error)) from None

    async def cancel(self) -> None:
        """Ask the run to stop. Its session keeps what was done, and `result` raises."""
        with suppress(SessionError), _unless_missing("It has ended already."):
            await self._last.cancel()

    async def result(self) -> DurableResult:
        """Wait for the end. A run that failed raises what `Agent.run` would have."""
        try:
            progress: LegReport = await self._first.result()
        except temporal.WorkflowFailureError as failure:
            await self._payloads.drop_prompt()
            error = await self._payloads.error() or SymloopError(_why_stopped(failure))
            error.session = self._session
            error.cost, error.uncertain_cost = await self._payloads.charges()
            raise error from failure
        session = Session(self._session.id, self._session.user, stored=True)
        session.extend((await self._agent.sessions.records(session))[: progress.session_length])
        output, charges = await self._payloads.output(session), await self._payloads.charges()
        outcome = Outcome(str(progress.outcome))
        return DurableResult(output, outcome, *charges, progress.steps, session)

    async def _waiting(self, is_patient: bool) -> list[str] | None:
        """None once the run has ended."""
        try:
            return await self._last.query(
                RunWorkflow.waiting,
                self._run_id,
                reject_condition=QueryRejectCondition.NOT_OPEN,
                rpc_timeout=ASK_AGAIN_AFTER if is_patient else None,
            )
        except temporal.WorkflowQueryRejectedError as error:
            return [] if error.status is temporal.WorkflowExecutionStatus.CONTINUED_AS_NEW else None
        except RPCError as error:
            if error.status not in _NO_WORKER:
                raise
            if is_patient:
                return []
            raise SymloopError("No worker answers. Start one with `symloop worker`.") from error


def _workflow_id(session: Session) -> str:
    """Temporal runs one workflow at a time under an id, so no other run can take the session of one that waits."""
    return f"symloop-{hashlib.sha256(json_bytes([session.user, session.id])).hexdigest()[:32]}"


def _why_stopped(error: BaseException) -> str:
    """For a run that left no error in the store."""
    if error.__cause__:
        return _why_stopped(error.__cause__)
    if isinstance(error, ApplicationError) and error.non_retryable:
        return f"The run failed with {error.type}, and this store does not say why. Check that all workers use it."
    return f"The run was stopped: {type(error).__name__} ({error})."


@contextmanager
def _unless_missing(message: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status is RPCStatusCode.NOT_FOUND:
            raise SessionError(message) from None
        raise
