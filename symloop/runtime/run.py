"""What an agent's loop is given."""

from __future__ import annotations

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, Generic

from typing_extensions import TypeVar

from symloop.budget import Scope
from symloop.config import Settings
from symloop.conversation import Conversation, ModelList
from symloop.errors import ConfigError
from symloop.messages import Message, Reply
from symloop.metering import Payer
from symloop.money import Amount
from symloop.providers import Provider
from symloop.reporting import Reporter
from symloop.results import Outcome, Result
from symloop.runtime.budgets import RunBudgets
from symloop.runtime.compiled import CompiledAgent
from symloop.runtime.recall import recall_cleared
from symloop.runtime.start import Deps
from symloop.session import Session
from symloop.tools import AnswerTool, Context
from symloop.usage import Usage

Output = TypeVar("Output", default=Any)


@dataclass(slots=True)
class ToolActivity:
    """Where a run's tool calls stand, beyond what the session's log says."""

    running: set[str] = field(default_factory=set)
    """The ids of the calls that have started and have no result."""
    is_approved: bool = False
    """The open calls were approved just now. Never stored, so that a yes cannot outlive a crash and count twice."""
    errors: list[BaseException] = field(default_factory=list)
    """What tools have raised, those of sub-agents included."""
    failures_in_a_row: dict[str, int] = field(default_factory=dict)
    """For each tool, in how many turns in a row all its calls have failed."""
    finishing: list[asyncio.Task[None]] = field(default_factory=list)
    """The calls that run on although the run was cancelled."""
    finish_output: tuple[object, ...] = ()
    """Holds the output with which a tool has ended the run, once one has."""


@dataclass(kw_only=True, eq=False, repr=False)
class Run(Generic[Deps, Output]):
    """One call of `run` or `resume`, while it lasts.

    A loop reads `session`, `deps`, `tags`, `settings`, `steps`, `usage` and `spent`, calls `use`, and sets `output`.
    """

    id: str
    session: Session
    deps: Deps
    steps: int = 0
    """How many replies the run has had."""
    output: Output | None = None
    prompt: Message | None = None
    """The user's message that began the run. None if it was resumed."""
    last_reply: Reply | None = None
    """The latest reply that this run has had."""

    # The parts that do the run's work. Each keeps its own state.
    agent: CompiledAgent
    agents: tuple[str, ...]
    """The names of the agents through which the conversation has come, ending with that one's."""
    conversation: Conversation
    payer: Payer
    reporter: Reporter
    budgets: RunBudgets
    scope: Scope
    on_save: Callable[[Session], object] | None = None
    allowed_tools: frozenset[str] | None = None
    """The only tools that the model may call, if `use` has chosen some."""
    tool_activity: ToolActivity = field(default_factory=ToolActivity)

    parent: Run[Any, Any] | None = None
    """The run whose tool started this one."""
    event_loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    has_ended: bool = False
    is_suspended: bool = False
    """Set this to end the run before its next model call, as `max_steps`. It can then be resumed anywhere."""
    _counts: Counter[Hashable] = field(default_factory=Counter)

    @property
    def settings(self) -> Settings:
        """The agent's settings as they were when it took up the run. They are read-only: see `use`."""
        return self.agent.settings

    @property
    def answer_tool(self) -> AnswerTool | None:
        """The tool that takes typed output, if the agent has an `output_type`."""
        return self.agent.answer

    @property
    def tags(self) -> Mapping[str, str]:
        """The run's tags, those that it has inherited included."""
        return self.scope.tags

    @property
    def usage(self) -> Usage:
        """The tokens that the run and its sub-agents have used so far."""
        return self.payer.usage

    @property
    def spent(self) -> Amount:
        """What the run and its sub-agents have been charged so far, apart from uncertain charges."""
        return self.payer.spent

    def use(
        self,
        *,
        model: str | Provider | Sequence[str | Provider] | EllipsisType | None = ...,
        tools: Collection[str] | EllipsisType | None = ...,
    ) -> None:
        """Choose the model, or the names of the tools that it may call, from the next step on. None undoes a choice.

        Another model has a cache of its own, so it is sent the whole prompt at full price. Choosing tools keeps the
        cache: all stay declared, the model is told which it may call, and calls of the others never run.
        """
        conversation = self.conversation
        if tools is not ... and tools is not None:
            known = conversation.tools.keys()
            if unknown := [tools] if isinstance(tools, str) else [name for name in tools if name not in known]:
                raise ConfigError(f"tools= takes a list of names among {list(known)}, and {unknown[0]!r} is not that.")
            ours = [name for name, tool in conversation.tools.items() if tool in (self.answer_tool, recall_cleared)]
            self.allowed_tools = frozenset([*tools, *ours])
        elif tools is None:
            self.allowed_tools = None
        if model is not ...:
            providers = self.agent.providers if model is None else self.agent.providers_for(model)
            if providers != conversation.models.providers:  # Choosing the same again must not undo a failover.
                conversation.models = ModelList(providers, is_agents_own=providers == self.agent.providers)

    def context(self, call_id: str = "") -> Context[Deps]:
        """What a tool, or a function among the instructions, is given."""
        return Context(self.deps, self.session.user, self.session.id, call_id, self.tags)

    def allows(self, what: Hashable, times: int) -> bool:
        """Count one more of something, and tell whether that is still within `times` for this run."""
        self._counts[what] += 1
        return self._counts[what] <= times

    async def save(self) -> None:
        """Save what has been added to the session now, instead of with the next model call."""
        await self.conversation.save()

    async def hand_to_caller(self) -> None:
        """Give the session to the caller's `on_save`, if there is one."""
        if self.on_save and inspect.isawaitable(saving := self.on_save(self.session)):
            await saving

    def lineage(self) -> list[Run[Any, Any]]:
        """This run, its parent, and so on up to the one that no tool started."""
        return [self, *self.parent.lineage()] if self.parent else [self]

    def result(self, outcome: Outcome) -> Result[Output]:
        """What the caller gets when the run ends this way."""
        return Result(
            output=self.output,
            outcome=outcome,
            cost=self.payer.spent.usd,
            uncertain_cost=self.payer.uncertain.usd,
            usage=self.payer.usage,
            session=self.session,
            steps=self.steps,
            policy=self.conversation.policy,
            misses=tuple(self.reporter.misses),
            approvals=self.session.approvals,
            tool_errors=tuple(self.tool_activity.errors),
            agent=self.settings.name,
            budget_refusal=self.payer.refusal if outcome is Outcome.BUDGET_EXHAUSTED else None,
            refusal_category=self.last_reply.refusal_category if self.last_reply else None,
            refusal_explanation=self.last_reply.refusal_explanation if self.last_reply else None,
            notices=tuple(self.reporter.notices.values()),
        )
