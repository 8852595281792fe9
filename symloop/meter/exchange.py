"""One request of a client's, from its body to its settlement."""

from __future__ import annotations

import asyncio
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import httpx2

from symloop.budget import Exhausted
from symloop.cache import CacheDriver, CachePolicy, Notice, Policy, WaitKind, resolve_policy
from symloop.errors import ConfigError, PlacementError, ProviderError, StoreError, UsageError
from symloop.logs import log
from symloop.messages import Reply, Stop
from symloop.meter.billing import Billing, CallScope
from symloop.meter.body import Body
from symloop.meter.bounds import output_limit, prompt_size
from symloop.meter.conversations import Answered, Conversation
from symloop.meter.engine import Documents, Engine
from symloop.meter.held import held_after, history_id
from symloop.meter.markers import MarkerUse, OwnMarkers, own_markers
from symloop.meter.reading import Reading, read_request
from symloop.meter.refusals import Refusal
from symloop.meter.relay import Delivery
from symloop.meter.request import ClientRequest
from symloop.meter.traces import trace_step
from symloop.meter.upstream import Head, Upstream
from symloop.metering import PaidCall, Payer, Receipt, Terms
from symloop.runtime import Run

_CACHE_OFF = resolve_policy(agent=CachePolicy(enabled=False))
# Frameworks take typed output as a call of such a tool, and nothing follows it until the user speaks again.
_ANSWER_TOOL = re.compile(r"final_(result|answer)")

_running: set[asyncio.Task[None]] = set()


@dataclass(kw_only=True, eq=False, repr=False)
class Exchange:
    """`run` gives the delivery a whole response, whatever happens."""

    engine: Engine
    http: httpx2.Request
    body: Body
    scope: CallScope
    caller: Run[Any, Any] | None
    """The run in whose tool the client is used."""
    upstream: Upstream
    delivery: Delivery
    waits_for_room: bool = True
    _reply_id: str = ""
    _held_ids: Documents = field(default_factory=dict)
    _trace: Documents = field(default_factory=dict)

    async def run(self) -> None:
        """Make the call, or refuse it. Cancel this when the client leaves: its reply is then read on without it."""
        try:
            await self._call()
        except (ProviderError, UsageError):
            pass  # The client has what the provider sent, and the hold has ended.
        except (Refusal, Exhausted, ConfigError, PlacementError, StoreError) as error:
            self._refuse(Refusal.of(error, has_budget=self.engine.billing.has_budget(self.scope, self.caller)))
        except Exception as error:
            log("warning", "meter_failed", error=type(error).__name__)
            self.delivery.send(error)
        finally:
            self.delivery.close()

    def _refuse(self, refusal: Refusal) -> None:
        log("info", "request_refused", meter=self.engine.billing.name, code=refusal.code)
        if not self.delivery.has_begun:
            response = refusal.response()
            for part in (Head(response.status_code, response.headers.raw, is_ours=True), response.content, None):
                self.delivery.send(part)

    async def _call(self) -> None:
        engine = self.engine
        payer = engine.billing.payer(self.scope, self.caller)
        policy = await engine.caching.policy_for(payer.labels.user)
        reading = await read_request(engine, self.http, self.body, payer=payer, scope=self.scope, policy=policy)
        conversation = reading.conversation
        try:
            await engine.caching.stop_keeping_alive(conversation)
            await self._pay(reading, payer, policy)
        finally:
            engine.conversations.release(conversation, reading.prompt)
            engine.billing.totals.take_reports(payer.reporter)
        await engine.save(held_ids=self._held_ids, trace=self._trace)
        await engine.caching.save_learning()

    async def _pay(self, reading: Reading, payer: Payer, policy: Policy) -> None:
        caching, conversation, target = self.engine.caching, reading.conversation, reading.target
        # One meter serves any model, so it does what it can of its policy on each.
        policy, notices = policy.for_model(target.model, lenient=True)
        for notice in notices:
            payer.reporter.notice(notice)
        use, own = self._choose_markers(reading, policy, payer)
        request = self._request(reading, payer, use, own)
        if use is MarkerUse.UNTOUCHED and target.model.rules.slots:
            policy = _CACHE_OFF
        cache = caching.driver(
            conversation, policy, can_refresh=self._can_refresh(request, conversation, policy, payer)
        )
        terms = Terms(
            purpose="refresh" if reading.is_ping else "step", waits_for_room=self.waits_for_room, reports_text=False
        )
        keep = partial(self._keep, request, conversation, cache, payer)
        reply = await PaidCall(request=request, payer=payer, cache=cache, terms=terms, keep=keep).make()
        # The settlement may have shown a limit in tokens. And a keep-alive would resume a tool that is paused.
        if self._can_refresh(request, conversation, policy, payer) and reply.stop is not Stop.PAUSED:
            new_payer = partial(_keep_alive_payer, self.engine.billing, self.scope, self.caller)
            caching.keep_alive(conversation, request, cache, user=payer.labels.user, new_payer=new_payer)

    def _choose_markers(self, reading: Reading, policy: Policy, payer: Payer) -> tuple[MarkerUse, OwnMarkers]:
        is_whole = history_id(self.body) is None and "thread" not in self.body.options
        places = policy.enabled and bool(reading.target.model.rules.slots)
        if places and is_whole and reading.prompt.outline.markable and self.engine.caching.names_strategy(policy):
            return MarkerUse.REPLACED, OwnMarkers()
        own = own_markers(self.body, reading.prompt, can_be_placed=is_whole)
        if places and not own.are_understood:
            why = "its own markers are not ones that we can add to" if is_whole else "the provider holds its history"
            payer.reporter.notice(Notice("left_unmarked", f"A request got no markers of ours, since {why}."))
        return MarkerUse.ADDED if places and own.are_understood else MarkerUse.UNTOUCHED, own

    def _request(self, reading: Reading, payer: Payer, use: MarkerUse, own: OwnMarkers) -> ClientRequest:
        body, prompt, target, last = self.body, reading.prompt, reading.target, reading.conversation.last
        limit = output_limit(body, target)
        if target.model.prices is None:
            message = f"{target.model.name} has no known price, so its calls are left out of the meter's cost."
            payer.reporter.notice(Notice("unknown_price", message))
        return ClientRequest(
            http=self.http,
            body=body,
            prompt=prompt,
            target=target,
            upstream=self.upstream,
            delivery=self.delivery,
            marker_use=use,
            needs_limit=limit.is_ours and bool(payer.budgets),
            on_response=partial(self._note_ids, payer.labels.user, reading.hosted_tools),
            model=target.model,
            account=target.account,
            outline=prompt.outline,
            size=prompt_size(body, prompt, sent=reading.sent, last=last, held=reading.held, target=target),
            max_output_tokens=limit.most,
            min_output_tokens=limit.least,
            surcharges=target.wire.surcharges,
            hosted_tools=reading.hosted_tools,
            allowance=self.engine.allowance,
            pinned=own.pinned,
            pinned_automatic=own.automatic,
            lasting_blocks=len(last.prompt.outline) if reading.is_ping and last else None,
            cache_namespace=self.scope.cache_namespace,
        )

    def _can_refresh(self, request: ClientRequest, conversation: Conversation, policy: Policy, payer: Payer) -> bool:
        limit = request.target.wire.refresh_output_tokens
        could_run_tool = bool(request.hosted_tools and limit)
        if limit is None or could_run_tool or conversation.is_pinged_by_client:
            return False
        # A refresh reads the whole prompt, which is cheap in dollars and full price in tokens.
        return not payer.has_token_limit if policy.keep_alive is None else policy.keep_alive

    def _note_ids(self, user: str | None, hosted_tools: tuple[str, ...], response: Any, reply: Reply) -> None:
        held = held_after(self.body, response, reply.usage, hosted_tools)
        self._reply_id = response["id"] if response.get("id") in held else ""
        self._held_ids = self.engine.held_ids.add(user, held)

    def _keep(
        self, request: ClientRequest, conversation: Conversation, cache: CacheDriver, payer: Payer, receipt: Receipt
    ) -> Reply:
        """Remember the request, so that the next one can be recognised."""
        reply, settlement = receipt.reply, receipt.settlement
        if (granted := receipt.hold.output_tokens) < request.max_output_tokens:
            message = f"The budget lowered an output limit from {request.max_output_tokens:,} to {granted:,} tokens."
            payer.reporter.notice(Notice("output_limit_lowered", message))
        if receipt.plan.purpose == "refresh":
            return reply
        wait = _wait_after(reply)
        cache.wait(wait, receipt.started_at + receipt.duration_s)
        is_true = settlement.kind == "settled" and not settlement.reason
        answered = Answered(
            prompt=request.prompt,
            options_bytes=self.body.options_bytes,
            usage=settlement.usage if is_true else None,
            wait=wait,
            reply_ids=[each[:200] for each in (self._reply_id, *[call.id for call in reply.message.calls[:1]]) if each],
        )
        if (store := self.engine.billing.store) and store.durable:  # In memory they would only pile up.
            self._trace = trace_step(conversation, answered, receipt, payer.labels)
        conversation.steps += 1
        self.engine.conversations.remember(conversation, answered)
        return reply


def start(exchange: Exchange) -> asyncio.Task[None]:
    """Run an exchange in a task of its own, so that it gets to its end whether or not its response is read."""

    def end(task: asyncio.Task[None]) -> None:
        _running.discard(task)
        if task.cancelled():
            exchange.delivery.send(httpx2.ReadError("The metered call was cancelled."))
            exchange.delivery.close()

    task = asyncio.create_task(exchange.run())
    _running.add(task)  # The loop holds tasks only weakly.
    task.add_done_callback(end)
    return task


def _wait_after(reply: Reply) -> WaitKind:
    names = [call.name for call in reply.message.calls]
    is_at_work = reply.stop is Stop.PAUSED or any(not _ANSWER_TOOL.match(name) for name in names)
    return "tool" if is_at_work else "user"


def _keep_alive_payer(billing: Billing, scope: CallScope, caller: Run[Any, Any] | None) -> Payer | None:
    """A run pays for the keep-alives of its tools' calls only while it lasts."""
    return None if caller and caller.has_ended else billing.payer(scope, caller)
