"""The arguments with which a run starts."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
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
PromptFunction = Callable[[Session], Awaitable[UserPrompt | None]]
"""Gives the prompt, or None to resume, once the run is the session's only writer and has all that others added."""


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
    tags: Mapping[str, str] | None
    """Labels such as `{"tenant": "acme"}`, for `Budget(per="tenant")` and for reports. Sub-agents inherit them."""
    idempotency_key: str | None
    """Names this submission within its session. Sent twice, even to two processes, the prompt is run once."""
    keep_unsent: bool
    """With False, a run that ends before its first model call, as when a budget refuses it, stores nothing."""
    on_save: Callable[[Session], object] | None
    """Writes the session to your own database: before approved calls start, and at the end, however the run ends."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Start:
    """The arguments of `run` or `resume`, and those that only a durable run or a job gives."""

    prompt: UserPrompt | PromptFunction | None
    session: Session | str | None = None
    user: str | None = None
    deps: Any = None
    cache: CacheChoice = None
    budget: Budgets = None
    tags: Mapping[str, str] | None = None
    idempotency_key: str | None = None
    keep_unsent: bool = True
    on_save: Callable[[Session], object] | None = None
    approvals: Decisions | None = None

    run_id: str | None = None
    """Made by a caller that may ask twice. If that run has begun, it goes on as if it had never been interrupted."""
    counters: tuple[Pot, ...] = ()
    """Pots with no limit, which total in the ledger what the run and its sub-agents are charged."""
    before_loop: Callable[[Any], Awaitable[None]] | None = None
    """Is given the `Run` once the prompt is in its session, whichever agent's loop then works on it."""
    dispatcher: Dispatcher | None = None
    """Makes the run's own model calls, but not its sub-agents'."""
    earlier_failures: int = 0
    """How many of `max_attempts` the run's next model call has used up elsewhere."""

    @classmethod
    def of(
        cls,
        prompt: UserPrompt | PromptFunction | None,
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

    def read_prompt(self) -> Parts | None:
        """The prompt, checked. It has no parts when the session is to be resumed, and is None if it is a function."""
        if self.on_save is not None and not callable(self.on_save):
            raise ConfigError(f"on_save={self.on_save!r:.80} must be a function that takes the session.")
        key = self.idempotency_key
        if key is not None and not (isinstance(key, str) and key and self.session and self.prompt is not None):
            raise ConfigError(f"idempotency_key={key!r:.80} must be a string, and go with a prompt and a session.")
        return None if callable(self.prompt) else self._checked(self.prompt)

    async def prompt_for(self, session: Session) -> Parts:
        """The prompt that the caller's function gives for the session, checked."""
        return self._checked(await self.prompt(session) if callable(self.prompt) else self.prompt)

    def _checked(self, given: UserPrompt | None) -> Parts:
        if given is None:
            if self.session is None:
                raise ConfigError("Give a prompt, or a session to resume.")
            return Parts.empty()
        prompt = read_parts(given, "prompt")
        if not prompt.blocks and not prompt.results:
            raise ConfigError("The prompt is empty. To go on without one, use resume(session).")
        if self.approvals:
            raise ConfigError(
                "A new prompt declines the calls that wait. Pass approvals to resume(), without a prompt."
            )
        return prompt
