"""The agent: its loop, and the ways to start it."""

from __future__ import annotations

import copy
import functools
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypedDict, Unpack

from symloop.config.inputs import UserPrompt
from symloop.config.settings import NAMES, Budgets, CacheChoice, Settings, snapshot
from symloop.errors import ConfigError, ToolError
from symloop.events import Event
from symloop.messages import Message, Reply, Stop, ToolCall
from symloop.results import Outcome, Result
from symloop.runtime import steps, tool_calls
from symloop.runtime.blocking import run_blocking
from symloop.runtime.compiled import CompiledAgent
from symloop.runtime.lifecycle import Start, execute, held_open
from symloop.runtime.openings import Decisions
from symloop.runtime.run import Run
from symloop.runtime.sessions import Sessions, find_session
from symloop.runtime.streaming import Consumer, stream_of
from symloop.runtime.subagents import delegate_to
from symloop.session import Session
from symloop.tools import FunctionTool, Tool, tool
from symloop.tools.functions import ToolSettings
from symloop.usage import Usage

MAX_CORRECTIONS = 3
"""How often in a run the model may try again after a cut-off call, and after an invalid reply."""
MAX_PAUSES = 10


class RunOptions(TypedDict, total=False):
    user: str | None
    deps: Any
    cache: CacheChoice
    budget: Budgets


class Agent(Settings):
    """Subclass it, or pass any setting as a keyword. One instance serves any number of conversations at once."""

    def __init__(self, **settings: Any) -> None:
        if unknown := settings.keys() - {*NAMES, "on_usage"}:
            raise ConfigError(f"An agent has no setting {min(unknown)!r}. The settings are: {', '.join(NAMES)}.")
        vars(self).update(settings)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if taken := next((name for name in _declared_tools(cls) if hasattr(Agent, name)), None):
            raise ConfigError(f'The tool method {taken} hides part of Agent. Rename it, and use @tool(name="{taken}").')

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    # The loop. Override any of these: paying happens below them, so no override can skip a settlement.

    async def loop(self, run: Run) -> Outcome:
        reply = run.session.last_reply  # Set when the run is resumed.
        while True:
            if waiting := await self.run_tools(run):
                return waiting
            if reply and (outcome := self.conclude(run, reply)):
                return outcome
            if run.steps >= run.settings.max_steps:
                return Outcome.MAX_STEPS
            reply = await self.ask_model(run)

    async def ask_model(self, run: Run) -> Reply:
        """Get the next reply. It is paid for and saved by the time that this returns."""
        return await steps.next_reply(run)

    async def run_tools(self, run: Run) -> Outcome | None:
        """Answer the calls of the last reply, or say who they wait for."""
        return await tool_calls.answer_open_calls(run, self.run_tool)

    async def run_tool(self, run: Run, call: ToolCall) -> object:
        """Run one call. What it returns, or the text of a `ToolError`, goes back to the model."""
        return await tool_calls.invoke(run, call)

    def conclude(self, run: Run, reply: Reply) -> Outcome | None:
        """How the run ends with this reply, or None to go on."""
        match reply.stop:
            case Stop.END | Stop.TOOL_USE:
                return self.take_answer(run, reply.message)
            case Stop.PAUSED:
                return None if run.allows("pause", MAX_PAUSES) else Outcome.MAX_STEPS
            case Stop.INVALID:
                return None if run.allows("invalid", MAX_CORRECTIONS) else Outcome.INVALID_OUTPUT
            case Stop.REFUSED:
                return Outcome.REFUSED
            case Stop.OUTPUT_LIMIT if reply.message.calls and run.allows("cut off", MAX_CORRECTIONS):
                return None
        run.output = run.compiled.partial_answer(reply.message)
        return {Stop.BUDGET: Outcome.BUDGET_EXHAUSTED, Stop.UNKNOWN: Outcome.UNKNOWN_STOP}.get(
            reply.stop, Outcome.TRUNCATED
        )

    def take_answer(self, run: Run, message: Message) -> Outcome | None:
        answer = run.compiled.answer
        if not (answer.is_attempted(message) if answer else not message.calls):
            return None
        if answer and answer.is_premature(message, run.session.unanswered_results):
            run.session.append(Message.note("Another call of that turn did not succeed. Give your answer again."))
            return None
        try:
            run.output = answer.read(message) if answer else message.text
        except ToolError as error:
            if not run.allows("invalid", MAX_CORRECTIONS):
                return Outcome.INVALID_OUTPUT
            if not message.calls:  # A call has had the error as its result.
                run.session.append(Message.note(f"Give your answer by calling final_answer. {error}"))
            return None
        return Outcome.DONE

    def on_usage(self, provider: str, model: str, usage: Usage) -> None:
        """Sees each call's usage before it is settled. If it raises, the run goes on."""

    # Starting it.

    async def run(
        self, prompt: UserPrompt, *, session: Session | str | None = None, **options: Unpack[RunOptions]
    ) -> Result:
        return await self._execute(Start.of(prompt, session, options))

    async def resume(
        self, session: Session | str, *, approvals: Decisions | None = None, **options: Unpack[RunOptions]
    ) -> Result:
        """Go on without a prompt. `approvals` maps an approval's id to True, False, or a reason for saying no."""
        return await self._execute(Start.of(None, session, options, approvals))

    def stream(
        self,
        prompt: UserPrompt | None = None,
        *,
        session: Session | str | None = None,
        approvals: Decisions | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncGenerator[Event]:
        """Yield the run's events, the last being `RunFinished`. Without a prompt it resumes the session."""
        return stream_of(functools.partial(self._execute, Start.of(prompt, session, options, approvals)))

    def run_sync(
        self, prompt: UserPrompt, *, session: Session | str | None = None, **options: Unpack[RunOptions]
    ) -> Result:
        return run_blocking(self.run(prompt, session=session, **options))

    def resume_sync(
        self, session: Session | str, *, approvals: Decisions | None = None, **options: Unpack[RunOptions]
    ) -> Result:
        return run_blocking(self.resume(session, approvals=approvals, **options))

    def session(
        self, session: Session | str | None = None, *, user: str | None = None
    ) -> AbstractAsyncContextManager[Session]:
        """Hold a session open, so that its cache can be kept alive between turns and during approvals."""
        return held_open(find_session(session, user, self.compiled.store)[0], self.compiled)

    @property
    def sessions(self) -> Sessions:
        return Sessions(self.compiled.store)

    def as_tool(self, *, budget: Budgets = None, **settings: Unpack[ToolSettings]) -> Tool:
        """This agent as another's tool. What it spends counts against `budget`, its own, and every ancestor's."""
        if asking := [each.name for each in self.compiled.tools if each.approval]:
            raise ConfigError(
                f"{asking[0]} needs approval, which nobody can give inside a tool call. "
                "Give that tool to the parent, or approve the whole task with as_tool(approval=True)."
            )
        settings.setdefault("name", self.compiled.settings.name)
        if description := vars(type(self))["__doc__"] if type(self) is not Agent else None:
            settings.setdefault("description", description.strip())
        return tool(delegate_to(functools.partial(self.run, budget=budget)), **settings)

    def replace(self, **settings: Any) -> Self:
        """A copy with some settings changed. It shares what this agent has learned."""
        vars(self).setdefault("_learned", {})
        other = copy.copy(self)
        Agent.__init__(other, **settings)
        return other

    @property
    def digest(self) -> str:
        """Changes when the models, instructions, tools, options, output limit or cache policy do."""
        return self.compiled.digest()

    @property
    def compiled(self) -> CompiledAgent:
        """The settings as runs use them, checked. It is rebuilt when a setting has changed."""
        settings, state = snapshot(self), vars(self)
        if "_compiled" not in state or vars(state["_compiled"].settings) != vars(settings):
            state["_compiled"] = CompiledAgent(settings, _tool_methods(self), state.setdefault("_learned", {}))
        compiled: CompiledAgent = state["_compiled"]
        return compiled

    async def _execute(self, start: Start, consumer: Consumer | None = None) -> Result:
        return await execute(self.compiled, self.loop, self.on_usage, start, consumer)


def _declared_tools(cls: type[Agent]) -> dict[str, FunctionTool]:
    members = (member for base in reversed(cls.__mro__) for member in vars(base).items())
    return {name: value for name, value in members if isinstance(value, FunctionTool)}


def _tool_methods(agent: Agent) -> list[Tool]:
    """The agent's `@tool` methods. A plain method that overrides one stays a tool."""
    declared = _declared_tools(type(agent))
    current = {name: getattr(agent, name) for name in declared}
    return [
        value if isinstance(value, Tool) else declared[name].with_function(value)
        for name, value in current.items()
        if value is not None
    ]
