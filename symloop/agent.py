"""The agent: its loop, and the ways to start it."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Self, Unpack, cast, get_args, get_origin, overload

from typing_extensions import TypeForm, TypeVar

from symloop.budget import Budget
from symloop.bulk import Job, JobOptions, Prompts
from symloop.config import (
    AgentKeywords,
    Budgets,
    Settings,
    UserPrompt,
    check_keywords,
    check_subclass,
    read_parts,
    snapshot,
    tool_methods,
)
from symloop.conversation import Sessions, find_session, kept_open, live
from symloop.errors import ConfigError, ToolError
from symloop.events import Event
from symloop.messages import Message, Reply, Stop, ToolCall
from symloop.metering import finish_abandoned_calls
from symloop.reporting import StreamReader, stream_of
from symloop.results import Outcome, Result
from symloop.runtime import (
    CompiledAgent,
    Decisions,
    PromptFunction,
    Run,
    RunOptions,
    Start,
    execute,
    finish_tool_calls,
    run_blocking,
    running_copy,
    step,
    tool_calls,
)
from symloop.runtime.compiled import partial_answer
from symloop.runtime.subagents import delegate_to
from symloop.session import Session
from symloop.tools import Tool, ToolSettings, tool
from symloop.usage import Usage

Deps = TypeVar("Deps", default=Any)
Output = TypeVar("Output", default=str)

MAX_CORRECTIONS = 3
"""How often in a run the model may try again after a cut-off call, and after an invalid reply."""
MAX_PAUSES = 10
"""How often in a run the provider may pause its own tools and be asked to go on."""


class Agent(Settings, Generic[Deps, Output]):
    """A model with instructions and tools. Subclass it, or pass any setting as a keyword.

    One instance serves any number of conversations at once. `Agent[Deps, Output]` gives the types of a run's `deps`
    and of its answer. A plain `Agent` takes any deps, and answers in text.
    """

    # `output_type` is named apart from the other settings, so that a type checker can infer `Output` from it.
    @overload
    def __init__(self, **settings: Unpack[AgentKeywords]) -> None: ...
    @overload
    def __init__(self, *, output_type: TypeForm[Output], **settings: Unpack[AgentKeywords]) -> None: ...
    def __init__(self, *, output_type: Any = None, **settings: Unpack[AgentKeywords]) -> None:
        check_keywords(settings)
        vars(self).update(settings)
        if output_type is not None:
            self.output_type = output_type
        # Now, and not at the first run, so that every process gives a budget that agents share to the same one.
        declared = inspect.getattr_static(self, "budget")  # A subclass's property may not work yet.
        for budget in declared if isinstance(declared, list | tuple) else [declared]:
            if isinstance(budget, Budget):
                budget.belong_to(self.name or type(self).__name__)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        check_subclass(cls, Agent)
        for base in vars(cls).get("__orig_bases__", ()):
            if cls.output_type is str:
                cls.output_type = _output_type_in(base)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    # The loop. Override any of these: paying happens below them, so no override can skip a settlement.

    async def loop(self, run: Run[Deps, Output]) -> Outcome:
        """Run the tools that the last reply called, see whether that reply ends the run, and ask for another."""
        reply = run.session.last_reply  # Set when the run is resumed.
        while True:
            if waiting := await self.run_tools(run):
                return waiting
            if reply and (outcome := self.conclude(run, reply)):
                return outcome
            if run.steps >= run.settings.max_steps:
                return Outcome.MAX_STEPS
            reply = await self.ask_model(run)

    async def ask_model(self, run: Run[Deps, Output]) -> Reply:
        """Get the next reply. It is paid for and saved by the time that this returns."""
        return await step.next_reply(run, self.before_step)

    def before_step(self, run: Run[Deps, Output]) -> object:
        """Is called before each reply is asked for. Choose its model or tools with `run.use`. It may be async."""

    async def run_tools(self, run: Run[Deps, Output]) -> Outcome | None:
        """Answer the calls of the last reply, or say who they wait for."""
        return await tool_calls.answer_open_calls(run, self.run_tool)

    async def run_tool(self, run: Run[Deps, Output], call: ToolCall) -> object:
        """Run one call. What it returns, or the text of a `ToolError`, goes back to the model."""
        return await tool_calls.invoke(run, call)

    def conclude(self, run: Run[Deps, Output], reply: Reply) -> Outcome | None:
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
        run.output = partial_answer(reply.message, run.answer_tool)
        return {Stop.BUDGET: Outcome.BUDGET_EXHAUSTED, Stop.UNKNOWN: Outcome.UNKNOWN_STOP}.get(
            reply.stop, Outcome.TRUNCATED
        )

    def take_answer(self, run: Run[Deps, Output], message: Message) -> Outcome | None:
        """Set `run.output` from a reply that ended normally. Return None if it holds no answer yet, to go on."""
        answer = run.answer_tool
        if not (answer.is_attempted(message) if answer else not message.calls):
            return None
        if answer and answer.is_premature(message, run.session.unanswered_results):
            run.session.append(Message.note("Another call of that turn did not succeed. Give your answer again."))
            return None
        try:
            run.output = answer.read(message) if answer else cast(Output, message.text)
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
        self, prompt: UserPrompt, *, session: Session | str | None = None, **options: Unpack[RunOptions[Deps]]
    ) -> Result[Output]:
        """Work on a prompt until there is an answer, a limit is reached, or someone else must act.

        `session` goes on with a conversation: pass an earlier `result.session`, or an id if the agent has a store.
        Reaching a limit is not an error, so check `result.outcome`. A `SymloopError` carries the session and the cost.
        """
        return await self._execute(Start.of(prompt, session, options))

    async def resume(
        self, session: Session | str, *, approvals: Decisions | None = None, **options: Unpack[RunOptions[Deps]]
    ) -> Result[Output]:
        """Go on without a prompt. `approvals` maps an approval's id to True, False, or a reason for saying no."""
        return await self._execute(Start.of(None, session, options, approvals))

    def stream(
        self,
        prompt: UserPrompt | PromptFunction | None = None,
        *,
        session: Session | str | None = None,
        approvals: Decisions | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> AsyncGenerator[Event]:
        """Yield the run's events, the last being `RunFinished`. Without a prompt it resumes the session."""
        return stream_of(functools.partial(self._execute, Start.of(prompt, session, options, approvals)))

    def run_sync(
        self, prompt: UserPrompt, *, session: Session | str | None = None, **options: Unpack[RunOptions[Deps]]
    ) -> Result[Output]:
        """`run`, for code that is not async. It also works in a notebook, whose event loop is already running."""
        return run_blocking(self.run(prompt, session=session, **options))

    def resume_sync(
        self, session: Session | str, *, approvals: Decisions | None = None, **options: Unpack[RunOptions[Deps]]
    ) -> Result[Output]:
        """`resume`, for code that is not async."""
        return run_blocking(self.resume(session, approvals=approvals, **options))

    async def run_many(self, prompts: Prompts, **options: Unpack[JobOptions[Deps]]) -> list[Result[Output] | Exception]:
        """Run each prompt in a conversation of its own, and give the results in order, with errors in their places.

        `budget` is for the whole job. With a store and `job="NAME"`, a second call goes on where the first one was.
        `max_wait_s` says how long the job may take, and lets its calls use the provider's slower, cheaper tiers.
        """
        return await Job(self.compiled, self._execute, prompts, options).in_order()

    def run_many_sync(self, prompts: Prompts, **options: Unpack[JobOptions[Deps]]) -> list[Result[Output] | Exception]:
        """`run_many`, for code that is not async."""
        return run_blocking(self.run_many(prompts, **options))

    def run_as_completed(
        self, prompts: Prompts, **options: Unpack[JobOptions[Deps]]
    ) -> AsyncGenerator[tuple[int, Result[Output] | Exception]]:
        """Like `run_many`, but yield each prompt's position and result as it finishes, and keep none of them."""
        return Job(self.compiled, self._execute, prompts, options).as_completed()

    def steer(self, session: Session | str, prompt: UserPrompt, *, user: str | None = None) -> bool:
        """Add a person's message to the run that is under way on a session. The model sees it at its next step.

        Returns False, and adds nothing, if no such run is under way in this process. Then send it with `run`.
        """
        parts = read_parts(prompt, "message")
        if parts.results or not parts.blocks:
            raise ConfigError("A message for a running run must be text or Media, and not empty.")
        compiled = self.compiled
        found = running_copy(session, agent=compiled.settings.name, user=user)
        if found is None and isinstance(session, str) and compiled.store is None:
            return False
        found = found or find_session(session, user, compiled.store)[0]
        return live(found).inbox.put(Message("user", tuple(parts.blocks)))

    async def shut_down(self, within_s: float = 30) -> None:
        """Call this before a server exits. It ends keep-alives, and waits for work that outlived a cancelled run."""
        await self.sessions.stop_keeping_open()
        await asyncio.gather(finish_tool_calls(within_s), finish_abandoned_calls(within_s))

    def session(
        self, session: Session | str | None = None, *, user: str | None = None
    ) -> AbstractAsyncContextManager[Session]:
        """Keep a session open, so that its cache can be kept alive between turns and during approvals."""
        compiled = self.compiled
        found, _ = find_session(session, user, compiled.store)
        return kept_open(found, compiled.store, agent=compiled.settings.name)

    @property
    def sessions(self) -> Sessions:
        """Lists, reads, forks and deletes the sessions in the agent's store."""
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

    def replace(self, *, output_type: TypeForm[Output] | None = None, **settings: Unpack[AgentKeywords]) -> Self:
        """A copy with some settings changed. It shares what this agent has learned."""
        vars(self).setdefault("_learned", {})
        other = copy.copy(self)
        Agent.__init__(other, output_type=cast(Any, output_type), **settings)
        return other

    @property
    def digest(self) -> str:
        """Changes when the models, instructions, tools, options, output limit or cache policy do."""
        return self.compiled.digest()

    @property
    def compiled(self) -> CompiledAgent:
        """The settings as runs use them, checked. It is rebuilt when a setting has changed."""
        output_type, state = self.output_type, vars(self)
        if output_type is str and "__orig_class__" in state:  # Python notes `Agent[D, X](...)` there.
            output_type = _output_type_in(state["__orig_class__"])
        settings = snapshot(self, output_type=output_type)
        if "_compiled" not in state or vars(state["_compiled"].settings) != vars(settings):
            state["_compiled"] = CompiledAgent(settings, tool_methods(self, Agent), state.setdefault("_learned", {}))
        compiled: CompiledAgent = state["_compiled"]
        return compiled

    async def _execute(self, start: Start, reader: StreamReader | None = None) -> Result[Output]:
        return await execute(self.compiled, start, loop=self.loop, on_usage=self.on_usage, reader=reader)


def _output_type_in(annotation: Any) -> Any:
    """The `X` of `Agent[Deps, X]`, so that what a type checker is told also holds at run time. Otherwise `str`."""
    output = get_args(annotation)[-1] if get_origin(annotation) is Agent else str
    return str if output is Any or isinstance(output, TypeVar) else output
