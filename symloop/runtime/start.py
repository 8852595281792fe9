"""The arguments with which a run starts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypedDict, TypeVar

from symloop.budget import Pot
from symloop.config import Budgets, CacheChoice, Parts, UserPrompt, read_parts
from symloop.conversation import Dispatcher
from symloop.errors import ConfigError
from symloop.session import Session

Deps = TypeVar("Deps", default=Any)

Decisions = Mapping[str, bool | str]
"""Maps the id of each approval to True, False, or a reason for saying no."""


class RunOptions(TypedDict, Generic[Deps], total=False):
    """The keywords that every way of starting a run takes."""

    user: str | None
    """Whom the run is for. It chooses the session, the per-user budgets and the stored cache preference."""
    deps: Deps
    """Anything that the tools need. They get it as `context.deps`."""
    cache: CacheChoice
    """A cache policy for this run alone."""
    budget: Budgets
    """Budgets that apply on top of the agent's own."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Start:
    """The arguments of `run` or `resume`, and those that only a durable run or a job gives."""

    prompt: UserPrompt | None
    session: Session | str | None = None
    user: str | None = None
    deps: Any = None
    cache: CacheChoice = None
    budget: Budgets = None
    approvals: Decisions | None = None

    run_id: str | None = None
    """Made by a caller that may ask twice. If that run has begun, it goes on as if it had never been interrupted."""
    counters: tuple[Pot, ...] = ()
    """Pots with no limit, which total in the ledger what the run and its sub-agents are charged."""
    dispatcher: Dispatcher | None = None
    """Makes the run's own model calls, but not its sub-agents'."""
    earlier_failures: int = 0
    """How many of `max_attempts` the run's next model call has used up elsewhere."""

    @classmethod
    def of(
        cls,
        prompt: UserPrompt | None,
        session: Session | str | None,
        options: Mapping[str, Any],
        approvals: Decisions | None = None,
    ) -> Start:
        """From a caller's keywords, which must be those of `RunOptions`."""
        if unknown := options.keys() - RunOptions.__annotations__.keys():
            raise ConfigError(
                f"A run takes session, {', '.join(RunOptions.__annotations__)}, and not {min(unknown)}. "
                "To change a setting for one run, use agent.replace(...)."
            )
        return cls(prompt=prompt, session=session, approvals=approvals, **options)

    def read_prompt(self) -> Parts:
        """The prompt, checked. It has no parts when the session is to be resumed."""
        if self.prompt is None:
            if self.session is None:
                raise ConfigError("Give a prompt, or a session to resume.")
            return Parts.empty()
        prompt = read_parts(self.prompt, "prompt")
        if not prompt.blocks and not prompt.results:
            raise ConfigError("The prompt is empty. To go on without one, use resume(session).")
        if self.approvals:
            raise ConfigError(
                "A new prompt declines the calls that wait. Pass approvals to resume(), without a prompt."
            )
        return prompt
