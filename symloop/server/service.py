"""The parts of a running server, and how it turns a client's request into a run."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from dataclasses import replace
from typing import Protocol

from symloop.agent import Agent
from symloop.budget import Balance, Budget
from symloop.clock import Clock
from symloop.config import UserPrompt
from symloop.conversation import Sessions
from symloop.metering import finish_abandoned_calls
from symloop.models import ttl_seconds
from symloop.runtime import PromptFunction
from symloop.server.activity import Activity
from symloop.server.agents import ServedAgents
from symloop.server.client_request import ClientReply, ClientRequest
from symloop.server.credentials import Credentials, User
from symloop.server.limits import InFlight
from symloop.server.metrics import Metrics
from symloop.server.problems import Problem, as_problem
from symloop.server.reply_builder import OnText, ReplyBuilder
from symloop.server.revocations import Revocations
from symloop.server.stateless import RecentSessions, StatelessConversation
from symloop.server.storage import Storage
from symloop.server.stored_sessions import StoredTurn, save_paused_request, store_conversation
from symloop.session import Session
from symloop.store import SessionKey, Store

USER_BUDGET_NAME = "user-daily"
# These amounts are only the starting values for a new store. The budgets have names, so the admin can change them.
BUDGETS = (
    Budget(usd=5, name=USER_BUDGET_NAME, per="user", period="day"),
    Budget(usd=50, name="server-daily", period="day"),
)
_LAST_REPLIES_S = 5
_GATEWAY_TTLS = ("5m", "30m", "1h", "12h")
"""Those of Claude and of GPT, since the gateway's users choose the model."""


class GatewayCalls(Protocol):
    """What the service needs of a gateway in order to start and stop it."""

    clock: Clock

    def running(self) -> AbstractAsyncContextManager[None]:
        """Serve while the block runs."""

    def stop_calls(self) -> None:
        """Cancel every call in progress."""


class Service:
    """What the routes share: the agents, the store, the credentials and the runs in progress."""

    def __init__(
        self,
        agents: Sequence[Agent],
        *,
        store: Store,
        credentials: Credentials,
        storage: Storage,
        gateway: GatewayCalls | None = None,
    ) -> None:
        self.store = store
        self.credentials = credentials
        self.storage = storage
        self.revocations = Revocations(store)
        self.in_flight = InFlight()
        self.stop_by: float | None = None
        """When shutting down, the monotonic time until which the work of cancelled runs may still finish."""
        self.is_simulated = False
        """Whether the page must say that its dollars are not real."""
        models = [provider.model for agent in agents for provider in agent.compiled.providers]
        self.activity = Activity(store, gateway.clock if gateway and not agents else agents[0].clock, models)
        self.metrics = Metrics(self.activity)
        self.agents = ServedAgents(agents, store, self.metrics.observe)
        ttls = [ttl for model in models for ttl in model.rules.ttls]
        self.ttls = sorted({*ttls, *(_GATEWAY_TTLS if gateway else ())}, key=ttl_seconds)
        """The cache lifetimes that a preference may name."""
        self._gateway = gateway
        self._recent = RecentSessions()
        self._running: set[asyncio.Task[ClientReply]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the server's background work. At the end, cancel the runs and wait until their holds are settled."""
        await self._declare_budgets()
        for agent in self.agents.by_name.values():
            await asyncio.gather(agent.compiled.providers[0].prepare(), return_exceptions=True)  # Imports its SDK.
        async with self.activity.saving(), self.storage.expiring_sessions():
            try:
                async with self._gateway.running() if self._gateway else nullcontext():
                    yield
            finally:
                self.stop_runs()
                await asyncio.gather(*self._running, return_exceptions=True)
                left_s = _LAST_REPLIES_S if self.stop_by is None else max(0, self.stop_by - time.monotonic())
                await asyncio.gather(
                    finish_abandoned_calls(left_s), *(agent.shut_down(left_s) for agent in self.agents.by_name.values())
                )

    async def authenticate(self, token: str) -> User:
        """The user whom the token names, or a 401 that says what is wrong with it."""
        verified = await self.credentials.verify(token)
        revoked_at = await self.revocations.revoked_at(verified.user.id)
        if revoked_at is not None and verified.issued_at <= revoked_at:
            raise Problem(401, "The token has been revoked. Ask for a new one.")
        return verified.user

    async def shared_balances(self, user: User | None = None) -> list[Balance]:
        """The pots of the served budgets that everyone shares and, for a user, those that their tenant shares."""
        tenant = user and user.tenant
        names = {
            budget.name for budget in self._named_budgets() if budget.per is None or (tenant and budget.per == "tenant")
        }
        found = [
            pot for name in sorted(filter(None, names)) for pot in await self.store.balances(name=name, limit=None)
        ]
        return [pot for pot in found if pot.parts.owner in (None, tenant)]

    async def delete_user(self, user: str) -> int:
        """Delete a user's sessions and preferences from the store and from memory, and count the sessions."""
        self._recent.forget_user(user)
        self.agents.forget_copies()
        return await Sessions(self.store).delete_user(user)

    def stop_runs(self) -> None:
        """Cancel every run and gateway call in progress."""
        if self._gateway:
            self._gateway.stop_calls()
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
        # Without an id, nothing says that the conversation will go on, so keep-alives would mostly be wasted.
        agent = self.agents.for_request(request, tenant=user.tenant, keep_open=session_id is not None)
        compiled = agent.compiled
        runs_tools = bool(compiled.tools or agent.tools) and not request.tools
        builder = ReplyBuilder(on_text, only_output=bool(compiled.answer or (request.output_format and runs_tools)))

        async def run(prompt: UserPrompt | PromptFunction | None, session: Session | str) -> ClientReply:
            stream = agent.stream(
                prompt,
                session=session,
                approvals=request.approvals,
                user=user.id,
                tags=user.tags,
                budget=BUDGETS,
                # A client cannot turn on caching that the agent's author turned off.
                cache=None if compiled.policy.turns_off else request.cache,
                idempotency_key=request.idempotency_key,
                keep_unsent=False,
            )
            async with aclosing(stream):
                async for event in stream:
                    await builder.add(event)
            return await builder.finish(session_id)

        try:
            if session_id is None:
                if runs_tools:  # A call that needs approval would have to be stored.
                    await self.storage.check_room(user.id, 0)
                reply = await self._answer_stateless(request, user=user, run=run)
            else:
                info = await self.store.session_info(SessionKey(user.id, session_id))
                turn = StoredTurn(request, agent=agent, storage=self.storage, on_arrival=info)
                reply = await run(None if request.approvals else turn.prompt, session_id)
            if reply.result.approvals and reply.session_id:
                await save_paused_request(self.store, SessionKey(user.id, reply.session_id), request)
            return reply
        except Exception as error:
            problem = as_problem(error)
            problem.retry &= not builder.has_run_tool  # A retry would run the tool a second time.
            raise problem from None

    async def _answer_stateless(
        self, request: ClientRequest, *, user: User, run: Callable[[UserPrompt | None, Session], Awaitable[ClientReply]]
    ) -> ClientReply:
        conversation = StatelessConversation(request, user=user.id, recent=self._recent, store=self.store)
        async with conversation.open() as session:
            reply = await run(list(request.new_input.blocks) or None, session)
        if not reply.result.approvals:
            await conversation.remember(reply)
            return reply
        # The decision comes in another request, which needs an id.
        stored = await store_conversation(session, agent=request.agent, store=self.store)
        return reply._replace(session_id=stored.id, result=replace(reply.result, approvals=stored.approvals))

    async def _declare_budgets(self) -> None:
        """Store the named limits now, so that the admin can see and change them before any is used."""
        for budget in self._named_budgets():
            if (budget.usd, budget.tokens) != (None, None):
                await self.store.declare(budget)

    def _named_budgets(self) -> list[Budget]:
        declared = [budget for agent in self.agents.by_name.values() for budget in agent.compiled.budgets]
        return [budget for budget in (*BUDGETS, *declared) if budget.name]
