"""What an agent's loop is given."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from symloop.config import Settings
from symloop.conversation import Conversation
from symloop.messages import Message, Reply
from symloop.metering import Payer
from symloop.money import Amount
from symloop.reporting import Reporter
from symloop.results import Outcome, Result
from symloop.runtime.budgets import RunBudgets
from symloop.runtime.start import Deps
from symloop.session import Session
from symloop.tools import AnswerTool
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


@dataclass(kw_only=True, eq=False, repr=False)
class Run(Generic[Deps, Output]):
    """One call of `run` or `resume`, while it lasts.

    A loop reads `session`, `deps`, `settings`, `steps`, `usage` and `spent`, and sets `output`.
    """

    id: str
    session: Session
    deps: Deps
    settings: Settings
    """The agent's settings as they were when the run began."""
    steps: int = 0
    """How many replies the run has had."""
    output: Output | None = None
    prompt: Message | None = None
    """The user's message that began the run. None if it was resumed."""
    last_reply: Reply | None = None
    """The latest reply that this run has had."""

    # The parts that do the run's work. Each keeps its own state.
    conversation: Conversation
    payer: Payer
    reporter: Reporter
    budgets: RunBudgets
    answer_tool: AnswerTool | None
    tool_activity: ToolActivity = field(default_factory=ToolActivity)

    parent: Run[Any, Any] | None = None
    """The run whose tool started this one."""
    event_loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    has_ended: bool = False
    is_suspended: bool = False
    """Set this to end the run before its next model call, as `max_steps`. It can then be resumed anywhere."""
    _counts: Counter[Hashable] = field(default_factory=Counter)

    @property
    def usage(self) -> Usage:
        """The tokens that the run and its sub-agents have used so far."""
        return self.payer.usage

    @property
    def spent(self) -> Amount:
        """What the run and its sub-agents have been charged so far, apart from uncertain charges."""
        return self.payer.spent

    def allows(self, what: Hashable, times: int) -> bool:
        """Count one more of something, and tell whether that is still within `times` for this run."""
        self._counts[what] += 1
        return self._counts[what] <= times

    async def save(self) -> None:
        """Save what has been added to the session now, instead of with the next model call."""
        await self.conversation.save()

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
            refusal_category=self.last_reply.refusal_category if self.last_reply else None,
            refusal_explanation=self.last_reply.refusal_explanation if self.last_reply else None,
            notices=tuple(self.reporter.notices.values()),
        )
