"""What a server holds, and how it turns a request into a run."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from symloop import events
from symloop.agent import Agent
from symloop.budget import Budget
from symloop.messages import Stop
from symloop.results import Outcome, Result
from symloop.server.activity import Activity
from symloop.server.agents import Agents
from symloop.server.ask import Answer, Ask, Turn, output_text
from symloop.server.credentials import Credentials, User
from symloop.server.metrics import Metrics
from symloop.server.named import NamedSessions
from symloop.server.problems import Problem, as_problem
from symloop.server.unnamed import Unnamed, live_sessions
from symloop.session import Session
from symloop.store import SessionKey, Store

# Named, so these amounts only seed a new store. From then on the admin sets them.
BUDGETS = (
    Budget(usd=5, name="user-daily", per="user", period="day"),
    Budget(usd=50, name="server-daily", period="day"),
)

OnText = Callable[[str], Awaitable[None]]


class Service:
    def __init__(self, agents: Sequence[Agent], store: Store, credentials: Credentials) -> None:
        self.store = store
        self.credentials = credentials
        models = [provider.model for agent in agents for provider in agent.compiled.providers]
        self.activity = Activity(store, agents[0].clock, models)
        self.metrics = Metrics(self.activity)
        self.agents = Agents(agents, store, self.metrics.observe)
        self.sessions = NamedSessions(store)
        self._live = live_sessions()
        self._running: set[asyncio.Task[Answer]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._declare_budgets()
        for agent in self.agents.by_name.values():
            await asyncio.gather(agent.compiled.providers[0].prepare(), return_exceptions=True)  # Imports its SDK.
        async with self.activity.saving():
            try:
                yield
            finally:
                self.stop_runs()
                await asyncio.gather(*self._running, return_exceptions=True)
                await self.sessions.release_all()

    def stop_runs(self) -> None:
        for task in self._running:
            if not task.cancelling():
                task.cancel()

    def start(self, user: User, session_id: str | None, ask: Ask, on_text: OnText | None) -> asyncio.Task[Answer]:
        """Begin to answer. Cancelling the task ends the run, and shutting down waits until its holds have ended."""
        task = asyncio.create_task(self._answer(user, session_id, ask, on_text))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def _answer(self, user: User, session_id: str | None, ask: Ask, on_text: OnText | None) -> Answer:
        agent = self.agents.for_ask(ask, user.tenant)
        compiled = agent.compiled
        reading = _Reading(on_text, is_typed=compiled.answer is not None)
        cache = None if compiled.policy.turns_off else ask.cache  # Only code may turn on what the agent turned off.

        async def run(session: Session | str, turn: Turn) -> Answer:
            stream = agent.stream(
                turn.prompt, session=session, user=user.id, cache=cache, budget=BUDGETS, approvals=ask.approvals
            )
            async with aclosing(stream):
                async for event in stream:
                    await reading.take(event)
            return await reading.answer(session_id)

        try:
            if session_id is not None:
                async with self.sessions.turn(agent, SessionKey(user.id, session_id), ask) as turn:
                    return await run(session_id, turn)
            unnamed = Unnamed(self._live, self.store, user.id, ask)
            async with unnamed.open(agent) as session:
                answer = await run(session, Turn(blocks=ask.turn.blocks))
            if answer.result.approvals:  # The decision comes in another request, which needs an id.
                stored = await self.sessions.adopt(answer.result.session, ask.agent)
                return answer._replace(session_id=stored.id, result=replace(answer.result, approvals=stored.approvals))
            await unnamed.remember(answer)
            return answer
        except Exception as error:
            problem = as_problem(error)
            problem.retry &= not reading.has_run_tool  # The same request again would run it again.
            raise problem from None

    async def _declare_budgets(self) -> None:
        """Store the named limits now, so that the admin can see and change them before any is used."""
        stored = {limit.name for limit in await self.store.limits()}
        for budget in (*BUDGETS, *(each for agent in self.agents.by_name.values() for each in agent.compiled.budgets)):
            if budget.name and budget.name not in stored and (budget.usd, budget.tokens) != (None, None):
                stored.add(budget.name)
                await self.store.set_limit(
                    budget.name, usd=budget.usd, tokens=budget.tokens, per=budget.per, period=budget.period
                )


class _Reading:
    """A run's events as one reply: the text of all its steps, in paragraphs."""

    _result: Result

    def __init__(self, on_text: OnText | None, *, is_typed: bool) -> None:
        self.has_run_tool = False
        self._on_text, self._is_typed = on_text, is_typed
        self._settled: list[str] = []
        self._provisional: list[str] = []

    async def take(self, event: events.Event) -> None:
        match event:
            case events.TextDelta(text=text) if text and not self._is_typed:
                await self._say(text)
            case events.CallFailed() | events.CallFinished(stop=Stop.INVALID) if self._provisional and self._on_text:
                # Neither protocol can take text back, and another attempt would say it twice.
                raise Problem(502, "The model's reply broke off.", retry=True)
            case events.CallFailed() | events.CallFinished(stop=Stop.INVALID | Stop.REFUSED):
                self._provisional = []
            case events.CallFinished():
                self._settled += self._provisional
                self._provisional = []
            case events.ToolStarted():
                self.has_run_tool = True
            case events.RunFinished():
                self._result = event.result

    async def answer(self, session_id: str | None) -> Answer:
        result = self._result
        if result.outcome is Outcome.BUDGET_EXHAUSTED and result.output is None:
            raise Problem(402, "The budget is spent. Wait for its next period, or ask the admin to raise it.")
        if result.outcome in (Outcome.INVALID_OUTPUT, Outcome.UNKNOWN_STOP):
            raise Problem(502, f"The model gave no usable answer ({result.outcome}).")
        if not self._settled and (text := output_text(result.output)):
            await self._say(text)
        calls = result.session.open_calls if result.outcome is Outcome.AWAITING_TOOLS else []
        return Answer("".join(self._settled + self._provisional), calls, result, session_id)

    async def _say(self, text: str) -> None:
        if self._settled and not self._provisional:
            text = "\n\n" + text
        self._provisional.append(text)
        if self._on_text:
            await self._on_text(text)
