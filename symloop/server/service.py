"""The parts of a running server, and how it turns a client's request into a run."""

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
from symloop.server.agents import ServedAgents
from symloop.server.client_request import ClientReply, ClientRequest, NewInput, output_text
from symloop.server.credentials import Credentials, User
from symloop.server.metrics import Metrics
from symloop.server.problems import Problem, as_problem
from symloop.server.stateless import StatelessConversation, recent_sessions
from symloop.server.stored_sessions import StoredSessions
from symloop.session import Session
from symloop.store import SessionKey, Store

# These amounts are only the starting values for a new store. The budgets have names, so the admin can change them.
BUDGETS = (
    Budget(usd=5, name="user-daily", per="user", period="day"),
    Budget(usd=50, name="server-daily", period="day"),
)

OnText = Callable[[str], Awaitable[None]]


class Service:
    """What the routes share: the agents, the store, the credentials and the runs in progress."""

    def __init__(self, agents: Sequence[Agent], store: Store, credentials: Credentials) -> None:
        self.store = store
        self.credentials = credentials
        models = [provider.model for agent in agents for provider in agent.compiled.providers]
        self.activity = Activity(store, agents[0].clock, models)
        self.metrics = Metrics(self.activity)
        self.agents = ServedAgents(agents, store, self.metrics.observe)
        self.sessions = StoredSessions(store)
        self._recent = recent_sessions()
        self._running: set[asyncio.Task[ClientReply]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the server's background work. At the end, cancel the runs and wait until their holds are settled."""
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
        """Cancel every run in progress."""
        for task in self._running:
            if not task.cancelling():
                task.cancel()

    def start(
        self, request: ClientRequest, *, user: User, session_id: str | None, on_text: OnText | None = None
    ) -> asyncio.Task[ClientReply]:
        """Begin to answer. Cancelling the task ends the run, and shutting down waits until its holds have ended."""
        task = asyncio.create_task(self._answer(request, user=user, session_id=session_id, on_text=on_text))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def _answer(
        self, request: ClientRequest, *, user: User, session_id: str | None, on_text: OnText | None
    ) -> ClientReply:
        agent = self.agents.for_request(request, user.tenant)
        compiled = agent.compiled
        builder = ReplyBuilder(on_text, is_typed=compiled.answer is not None)
        # A client cannot turn on caching that the agent's author turned off.
        cache = None if compiled.policy.turns_off else request.cache

        async def run(session: Session | str, new_input: NewInput) -> ClientReply:
            stream = agent.stream(
                new_input.prompt,
                session=session,
                user=user.id,
                cache=cache,
                budget=BUDGETS,
                approvals=request.approvals,
            )
            async with aclosing(stream):
                async for event in stream:
                    await builder.add(event)
            return await builder.finish(session_id)

        try:
            if session_id is not None:
                async with self.sessions.turn(agent, SessionKey(user.id, session_id), request) as new_input:
                    return await run(session_id, new_input)
            conversation = StatelessConversation(request, user=user.id, recent=self._recent, store=self.store)
            async with conversation.open(agent) as session:
                reply = await run(session, NewInput(blocks=request.new_input.blocks))
            if reply.result.approvals:  # The decision comes in another request, which needs an id.
                stored = await self.sessions.adopt(reply.result.session, request.agent)
                return reply._replace(session_id=stored.id, result=replace(reply.result, approvals=stored.approvals))
            await conversation.remember(reply)
            return reply
        except Exception as error:
            problem = as_problem(error)
            problem.retry &= not builder.has_run_tool  # A retry would run the tool a second time.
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


class ReplyBuilder:
    """Collects a run's events into one reply, with a paragraph for the text of each step."""

    _result: Result

    def __init__(self, on_text: OnText | None, *, is_typed: bool) -> None:
        self.has_run_tool = False
        self._on_text, self._is_typed = on_text, is_typed
        self._settled: list[str] = []
        self._provisional: list[str] = []

    async def add(self, event: events.Event) -> None:
        """Take in the run's next event."""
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

    async def finish(self, session_id: str | None) -> ClientReply:
        """The reply to a run that has ended, or the error that its outcome calls for."""
        result = self._result
        if result.outcome is Outcome.BUDGET_EXHAUSTED and result.output is None:
            raise Problem(402, "The budget is spent. Wait for its next period, or ask the admin to raise it.")
        if result.outcome in (Outcome.INVALID_OUTPUT, Outcome.UNKNOWN_STOP):
            raise Problem(502, f"The model gave no usable answer ({result.outcome}).")
        if not self._settled and (text := output_text(result.output)):
            await self._say(text)
        calls = result.session.open_calls if result.outcome is Outcome.AWAITING_TOOLS else []
        return ClientReply(
            text="".join(self._settled + self._provisional), calls=calls, result=result, session_id=session_id
        )

    async def _say(self, text: str) -> None:
        if self._settled and not self._provisional:
            text = "\n\n" + text
        self._provisional.append(text)
        if self._on_text:
            await self._on_text(text)
