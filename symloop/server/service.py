"""The parts of a running server, and how it turns a client's request into a run."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from symloop.agent import Agent
from symloop.budget import Budget
from symloop.server.activity import Activity
from symloop.server.agents import ServedAgents
from symloop.server.client_request import ClientReply, ClientRequest, NewInput
from symloop.server.credentials import Credentials, User
from symloop.server.limits import InFlight
from symloop.server.metrics import Metrics
from symloop.server.problems import Problem, as_problem
from symloop.server.reply_builder import OnText, ReplyBuilder
from symloop.server.revocations import Revocations
from symloop.server.stateless import RecentSessions, StatelessConversation
from symloop.server.stored_sessions import StoredSessions
from symloop.session import Session
from symloop.store import SessionKey, Store

# These amounts are only the starting values for a new store. The budgets have names, so the admin can change them.
BUDGETS = (
    Budget(usd=5, name="user-daily", per="user", period="day"),
    Budget(usd=50, name="server-daily", period="day"),
)


class Service:
    """What the routes share: the agents, the store, the credentials and the runs in progress."""

    def __init__(self, agents: Sequence[Agent], store: Store, credentials: Credentials) -> None:
        self.store = store
        self.credentials = credentials
        self.revocations = Revocations(store)
        self.in_flight = InFlight()
        self.is_simulated = False
        """Whether the page must say that its dollars are not real."""
        models = [provider.model for agent in agents for provider in agent.compiled.providers]
        self.activity = Activity(store, agents[0].clock, models)
        self.metrics = Metrics(self.activity)
        self.agents = ServedAgents(agents, store, self.metrics.observe)
        self.ttls = self.agents.ttls
        """The cache lifetimes that a preference may name."""
        self.sessions = StoredSessions(store)
        self._recent = RecentSessions()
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

    async def authenticate(self, token: str) -> User:
        """The user whom the token names, or a 401 that says what is wrong with it."""
        verified = await self.credentials.verify(token)
        revoked_at = await self.revocations.revoked_at(verified.user.id)
        if revoked_at is not None and verified.issued_at <= revoked_at:
            raise Problem(401, "The token has been revoked. Ask for a new one.")
        return verified.user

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
        has_several_steps = bool(compiled.tools or agent.tools) and not request.tools
        builder = ReplyBuilder(
            on_text, only_output=bool(compiled.answer or (request.output_format and has_several_steps))
        )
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
            async with conversation.open() as session:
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
