"""How a run ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum
from typing import Any, Generic

from typing_extensions import TypeVar

from symloop.budget import Exhausted
from symloop.cache import Miss, Notice, Policy
from symloop.session import Approval, Session
from symloop.usage import Usage

Output = TypeVar("Output", default=Any, covariant=True)


class Outcome(StrEnum):
    """Why a run ended. Only `DONE` means that the model gave a whole answer."""

    DONE = "done"
    BUDGET_EXHAUSTED = "budget_exhausted"
    MAX_STEPS = "max_steps"
    TRUNCATED = "truncated"
    REFUSED = "refused"
    AWAITING_APPROVAL = "awaiting_approval"
    AWAITING_TOOLS = "awaiting_tools"
    INVALID_OUTPUT = "invalid_output"
    TOOL_FAILED = "tool_failed"
    UNKNOWN_STOP = "unknown_stop"


@dataclass(frozen=True, kw_only=True, slots=True)
class Result(Generic[Output]):
    """What a run gave, and what it cost."""

    output: Output | None
    """The answer: text, or an instance of the agent's `output_type`. None when there is no answer."""
    outcome: Outcome
    cost: Decimal | None
    """USD settled by this call of `run` or `resume`, sub-agents included. None when a model has no price."""
    uncertain_cost: Decimal | None
    """USD that stays charged for attempts whose bill is unknown, on top of `cost`."""
    usage: Usage
    session: Session
    steps: int
    policy: Policy = field(repr=False)
    """The cache policy that applied. Its `source` is the level that turned caching on or off."""
    misses: tuple[Miss, ...] = ()
    approvals: tuple[Approval, ...] = ()
    tool_errors: tuple[BaseException, ...] = ()
    """What tools raised, other than `ToolError`. The model saw only the types."""
    agent: str = ""
    """The name of the agent that ended the run. After a handoff, that is not the one that was called."""
    budget_refusal: Exhausted | None = None
    """When the outcome is `budget_exhausted`: which budget refused, what is left, and what the call needed."""
    refusal_category: str | None = None
    """When the outcome is `refused`, the provider's label for why, such as "cyber", if it gave one."""
    refusal_explanation: str | None = None
    """The provider's own words on that refusal."""
    notices: tuple[Notice, ...] = ()
    """Where the run did less than was asked, such as a prompt too short to cache or a tool that was left out."""
