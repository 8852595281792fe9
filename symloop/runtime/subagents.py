"""Runs inside runs. Any agent that starts while a tool call is under way is a sub-agent of that call's run."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from symloop.errors import ConfigError, SessionError, ToolError
from symloop.results import Outcome, Result
from symloop.runtime.compiled import CompiledAgent
from symloop.runtime.run import Run
from symloop.runtime.start import Start
from symloop.session import Session
from symloop.store import Store


@dataclass(slots=True)
class Caller:
    """The tool call in which code is running."""

    run: Run
    call_id: str
    is_over: bool = False
    """The tool has returned. A task that it started can outlive it, and go on to work for someone else."""
    is_abandoned: bool = False
    """Cancelled or timed out. A sync tool's thread runs on, but must start no more runs."""
    blocking: set[asyncio.Task[Any]] = field(default_factory=set)
    """The runs that its thread waits for."""
    process_id: int = field(default_factory=os.getpid)

    @property
    def shares_its_user(self) -> bool:
        """Whether the code that is running works for this call's user. The call's run pays for it either way."""
        return not (self.is_over or ON_STARTED_THREAD.get())

    def seen_from_elsewhere(self) -> RemoteCaller | None:
        """What another process needs to know of this call. With no budget at stake, that is nothing."""
        return RemoteCaller(self.run.settings.name) if self.run.payer.budgets and not self.run.has_ended else None


class RemoteCaller(NamedTuple):
    """A tool call in another process, whose run has budgets."""

    agent: str


CALLER: ContextVar[Caller | RemoteCaller | None] = ContextVar("symloop_caller", default=None)
ON_STARTED_THREAD: ContextVar[bool | None] = ContextVar("symloop_on_started_thread", default=None)
"""Whether this is a thread that a tool started. Unlike a pool's job, it may be a worker that serves anyone."""


def local_caller() -> Caller | None:
    """The tool call that started this code, even if its run is over. Raises `ConfigError` if it cannot be charged."""
    caller = CALLER.get()
    if isinstance(caller, Caller) and caller.process_id != os.getpid():  # After a fork.
        caller = caller.seen_from_elsewhere()
    if isinstance(caller, RemoteCaller):
        raise ConfigError(
            f"A tool of {caller.agent} started this process, and that run's budgets cannot follow a model call into "
            "another process. Make the call in a thread or a task instead."
        )
    return caller


def current_caller() -> Caller | None:
    """The tool call that this code is a part of, while that call's run lasts."""
    caller = local_caller()
    if caller and caller.is_abandoned:  # Its thread runs on, and by now its run may have no budget left to charge.
        raise SessionError(
            "The tool call that this is a part of was cancelled or timed out, so no model may be called."
        )
    return None if caller is None or caller.run.has_ended else caller


def inherit_arguments(start: Start, caller: Caller | None) -> Start:
    """The arguments with the parent's user and deps in place of those that were left out."""
    if caller is None or not caller.shares_its_user:
        return start
    parent = caller.run
    user = parent.session.user if start.user is None and not isinstance(start.session, Session) else start.user
    return replace(start, user=user, deps=parent.deps if start.deps is None else start.deps)


def own_store_for(agent: CompiledAgent, parent: Run | None) -> Store | None:
    """The store that the agent or an ancestor has set, if any."""
    if parent is None or agent.store is None:
        return agent.store or (parent.conversation.own_store if parent else None)
    if parent.payer.budgets and agent.store is not parent.payer.store:
        raise ConfigError(
            f"Sub-agent {agent.settings.name} has another store than its parent, so one hold cannot cover both "
            "agents' budgets. Give both the same store, or leave the sub-agent's unset."
        )
    return agent.store


def check_nesting(caller: Caller, session: Session, agent_name: str) -> None:
    """Refuse a sub-agent that would wait for its own parent's session, or that is nested too deeply."""
    for depth, ancestor in enumerate(caller.run.lineage(), 1):
        if ancestor.session is session and not caller.is_over:
            raise SessionError(f"Session {session.id!r} is in use by the run that called this tool. Use another.")
        if depth > ancestor.settings.max_depth:
            raise ConfigError(f"{agent_name} is nested deeper than max_depth={ancestor.settings.max_depth}.")


def delegate_to(run_agent: Callable[[str], Awaitable[Result[Any]]]) -> Callable[[str], Awaitable[object]]:
    """The function behind `Agent.as_tool`."""

    async def delegate(task: str) -> object:
        """Hand a task to another agent.

        Args:
            task: What to do, with all the context that it needs. It sees nothing else of this conversation.
        """
        if not task.strip():
            raise ToolError("The task is empty.")
        result = await run_agent(task)
        if result.outcome is Outcome.DONE:
            return result.output
        so_far = "" if result.output is None else f" Its answer so far: {result.output}"
        raise ToolError(f"The agent stopped early ({result.outcome}).{so_far}")

    return delegate
