"""Model calls on one session: building each request from its messages, and adding each reply to its log."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any, Protocol

from symloop import events
from symloop.cache import CacheDriver, Notice, Planner, Policy, TrimPolicy, WaitKind
from symloop.config import Settings
from symloop.conversation.encoded import EncodedRequest
from symloop.conversation.epochs import Continuation, continuation, fresh_start, reason_for
from symloop.conversation.journal import Journal
from symloop.conversation.live import LiveSession, live
from symloop.conversation.models import ModelList
from symloop.conversation.pinned import MarkedPrompt, pinned_markers
from symloop.conversation.replies import clean_reply, partial_output, wait_after
from symloop.conversation.request import CallSpec, SessionRequest, output_limit, prompt_size, terms_for
from symloop.conversation.steps import planner_after, step_record
from symloop.conversation.toolbox import Toolbox
from symloop.errors import ConfigError, ErrorCause, ProviderError
from symloop.messages import Message, Reply, Stop, json_bytes
from symloop.metering import PaidCall, Payer, Receipt, StoredLearning, with_retries
from symloop.models import Model
from symloop.money import to_usd
from symloop.preferences import PolicyLevels
from symloop.providers import Provider
from symloop.reporting import Reporter
from symloop.session import Edited, Epoch, Session, VisibleMessages
from symloop.store import Store
from symloop.tools import Tool


class Dispatcher(Protocol):
    """Decides when, and at which of the provider's tiers, a run's calls are made."""

    async def make(self, call: PaidCall) -> Reply:
        """Carry out the call, or a changed copy of it."""


@dataclass(kw_only=True, eq=False, repr=False)
class Conversation:
    """One run's model calls. It lives as long as the run, or as the keep-alive that follows it."""

    session: Session
    journal: Journal
    settings: Settings
    toolbox: Toolbox
    models: ModelList
    payer: Payer
    reporter: Reporter
    own_store: Store | None
    """The store that the agent or an ancestor has set. Without one, nothing learned or preferred is kept."""
    policy: Policy
    policy_levels: PolicyLevels
    """Those of the topmost run, whose user and session can turn keep-alives off."""
    learning: StoredLearning
    cache_namespaces: Sequence[str] = ()
    trim: TrimPolicy | None = None
    dispatcher: Dispatcher | None = None
    earlier_failures: int = 0
    """Attempts at the next call that another process has used up."""

    failures: int = field(init=False)
    """Attempts in a row that have failed on the last model."""
    summary_tries_left: int = 3
    """How many more summaries may fail before the run goes on with its history as it is."""
    safety_stop: ProviderError | None = None
    """The provider has stopped the agent, perhaps during a keep-alive. Nothing more may be sent or run."""
    _marked_prompt: MarkedPrompt | None = None
    _live: LiveSession = field(init=False)

    def __post_init__(self) -> None:
        self._live = live(self.session)
        self.failures = self.earlier_failures

    async def call(self, spec: CallSpec) -> Reply:
        """Make a call, with retries and then fallbacks. Raises `Exhausted`, or the last attempt's `ProviderError`."""
        while True:
            max_attempts = max(1, self.settings.max_attempts - self.earlier_failures)
            try:
                return await with_retries(
                    partial(self.attempt, spec), max_attempts=max_attempts, clock=self.settings.clock
                )
            except ProviderError as error:
                if error.blames_request and self._lowers_output_limit(spec, error):
                    continue
                if error.blames_request or error.cause is ErrorCause.SAFETY or not self.models.fail_over():
                    raise

    async def attempt(self, spec: CallSpec) -> Reply:
        """Make one paid call on the model in use."""
        if self.safety_stop:
            raise self.safety_stop
        await self.prepare()
        going_on = self._continuation()
        try:
            return await self._send(spec, going_on)
        except ProviderError as error:
            if spec.purpose == "refresh" or not going_on.may_be_why_refused(error):
                raise
        reply = await self._send(spec, fresh_start(self.session, self.toolbox, self.models, may_append=False))
        going_on.head.wire.lessons.refuses_changes = True
        return reply

    async def _send(self, spec: CallSpec, going_on: Continuation) -> Reply:
        new_epoch = None if going_on.epoch is self.session.epoch else going_on.epoch
        encoded = self._encode(going_on, spec.messages, _notes_for(spec, going_on), spec.edits)
        for code, message in (*self.toolbox.notices, *encoded.wire.notices):
            self.reporter.notice(Notice(code, message))
        cache = self.cache()
        request = self._request(spec, encoded, cache.policy)
        epoch_reason = new_epoch and reason_for(new_epoch, self.session)
        call = PaidCall(
            request=request,
            payer=self.payer,
            cache=cache,
            terms=terms_for(
                spec,
                request,
                last_step=self.session.last_step,
                max_output_tokens=self.settings.max_output_tokens,
                saves_if_refused=not self.journal.is_provisional,
                on_arguments=partial_output(self.toolbox.answer, self.reporter) if request.is_watched else None,
            ),
            keep=partial(self._keep, spec, request, cache, going_on),
            outbox=self.journal,
        )
        try:
            reply = await (self.dispatcher.make(call) if self.dispatcher and spec.purpose != "refresh" else call.make())
        except ProviderError as error:
            self.failures += not self.models.has_fallback
            if error.cause is ErrorCause.SAFETY:
                self.safety_stop = error
            if request.is_watched and error.maybe_billed:
                self.reporter.emit(events.ReplyDiscarded)
            raise
        if request.is_watched and reply.stop in (Stop.REFUSED, Stop.INVALID):
            self.reporter.emit(events.ReplyDiscarded)
        self.failures = self.earlier_failures = 0
        if epoch_reason:
            prices, usage = self.model.prices, reply.usage
            input_pico = prices.cost(replace(usage, output_tokens=0)) if usage and prices else None
            self.reporter.emit(events.EpochStarted, epoch_reason, to_usd(input_pico))
        if self.learning.is_due_for_saving:
            await self.learning.save()
        return reply

    async def prepare(self) -> None:
        """Get a model ready, passing over any that cannot be, as for want of a key. Encoding needs that first."""
        while True:
            try:
                return await self.models.prepare(self.payer.store, self.settings.clock.now())
            except ProviderError:
                if not self.models.fail_over():
                    raise

    @property
    def provider(self) -> Provider:
        """The provider in use."""
        return self.models.current

    @property
    def model(self) -> Model:
        """The model in use."""
        return self.provider.model

    @property
    def tools(self) -> Mapping[str, Tool]:
        """The tools whose calls we answer, by name."""
        return self.toolbox.tools

    def add_prompt(self, message: Message, marks: Sequence[tuple[int, str]]) -> None:
        """Add the user's message. Its own cache `marks` go on this run's requests, and never into the history."""
        self._marked_prompt = MarkedPrompt(len(self.session.messages), message, marks) if marks else None
        self.session.append(message)

    def encoded(
        self, messages: int, note: Message | None = None, edits: Sequence[Edited] = ()
    ) -> tuple[EncodedRequest, Epoch | None]:
        """The first `messages` messages encoded for the model in use, and the epoch that sending them would start."""
        going_on = self._continuation()
        encoded = self._encode(going_on, messages, [note] if note else [], edits)
        return encoded, None if going_on.epoch is self.session.epoch else going_on.epoch

    def blocks_to_clear(self) -> list[tuple[int, int]]:
        """What the trimming policy wants cleared now: for each, a message's position and a block's place in it."""
        encoded, _ = self.encoded(len(self.session.messages))
        cleared = self.cache().clear(encoded.outline, self.settings.clock.now())
        return [encoded.origin_of(each.index) for each in cleared]

    async def save(self) -> None:
        """Save what has been added to the session."""
        await self.journal.save()

    def edit(self, edit: Edited) -> None:
        """Change earlier messages as the model sees them, and say so."""
        self.session.append(edit)
        self.reporter.emit(events.HistoryEdited, edit.reason, edit.positions)

    def cache(self) -> CacheDriver:
        """The session's cache planner, under as much of the policy as the model in use can honour."""
        # A fallback does what it can of a policy that was chosen for the first model.
        policy, notices = self.policy.for_model(self.model, lenient=not self.models.is_first_choice)
        for notice in notices:
            self.reporter.notice(notice)
        return CacheDriver(
            planner=self._planner(),
            policy=policy,
            learning=self.learning,
            refreshable=self._refreshable_waits(),
            trim=self.trim,
        )

    def use_longest_ttl(self) -> None:
        """For the rest of the run, unless the caller has chosen a TTL or placed markers of their own."""
        policy, wire = self.policy, self.toolbox.head(self.provider).wire
        is_chosen = policy.ttl or policy.tools_ttl or self.toolbox.pinned or self._marked_prompt or wire.own_automatic
        if len(ttls := self.model.rules.ttls) > 1 and not is_chosen:
            self.policy = replace(policy, ttl=ttls[-1])

    def cache_snapshot(self) -> dict[str, Any]:
        """All that the planner knows, for a record from which the session can be loaded."""
        return self._planner().snapshot(full=True)

    def _continuation(self) -> Continuation:
        # With caching off there is nothing to keep, and a job's many sessions would each store the same head.
        may_append = self.policy.enabled and self.dispatcher is None
        now = self.settings.clock.now()
        return continuation(self.session, self.toolbox, self.models, now=now, may_append=may_append)

    def _encode(
        self, going_on: Continuation, messages: int, notes: Sequence[Message], edits: Sequence[Edited]
    ) -> EncodedRequest:
        head, stale_messages, encoded = going_on.head, going_on.epoch.stale_messages, self._live.encoded
        if not encoded or encoded.wire is not head.wire or encoded.stale_messages != stale_messages:
            encoded = self._live.encoded = head.branch(stale_messages)
        encoded.follow(reduce(VisibleMessages.edited, edits, self.session.messages), messages, *notes)
        return encoded

    def _planner(self) -> Planner:
        if self._live.planner is None:
            self._live.planner = planner_after(self.session.log)
        return self._live.planner

    def _refreshable_waits(self) -> frozenset[WaitKind]:
        # A refresh reads the whole prompt, which is cheap in dollars and full price in tokens.
        is_wanted = not self.payer.has_token_limit if self.policy.keep_alive is None else self.policy.keep_alive
        if not is_wanted or self.toolbox.head(self.provider).wire.refresh_output_tokens is None:
            return frozenset()
        return frozenset(("tool", "user") if self._live.times_kept_open else ("tool",))

    def _request(self, spec: CallSpec, encoded: EncodedRequest, policy: Policy) -> SessionRequest:
        wire, last_step = encoded.wire, self.session.last_step
        pinned = pinned_markers(
            encoded, self.toolbox.pinned, self._marked_prompt, is_first_choice=self.models.is_first_choice
        )
        if (pinned or wire.own_automatic) and policy.explicit:
            raise ConfigError(
                "A raw cache_control cannot be combined with an explicit cache policy. Remove one of them."
            )
        return SessionRequest(
            provider=self.provider,
            model=self.model,
            account=self.provider.account,
            encoded=encoded,
            outline=encoded.outline,
            size=prompt_size(encoded, last_step),
            max_output_tokens=self._output_limit(spec, encoded),
            min_output_tokens=wire.min_output_tokens,
            surcharges=wire.surcharges,
            findable_tokens=encoded.findable_tokens,
            hosted_tools=self.toolbox.hosted_tools,
            allowance=self.settings.allowance,
            pinned=pinned,
            pinned_automatic=wire.own_automatic,
            lasting_blocks=None if spec.is_turn else encoded.totals[spec.messages].blocks,
            cache_namespace=_opaque(*self.cache_namespaces) if self.cache_namespaces else None,
            is_watched=spec.is_turn and self.reporter.reader is not None,
            routing_key=self._routing_key,
        )

    def _output_limit(self, spec: CallSpec, encoded: EncodedRequest) -> int:
        return output_limit(
            encoded,
            spec.purpose,
            wanted=self.settings.max_output_tokens,
            last_step=self.session.last_step,
            models=self.models,
        )

    def _lowers_output_limit(self, spec: CallSpec, error: ProviderError) -> bool:
        """Servers cap the output limit, or count it against the window. Say whether the error has lowered ours."""
        encoded, _ = self.encoded(spec.messages, spec.note, spec.edits)
        before, wanted = self._output_limit(spec, encoded), self.settings.max_output_tokens
        self.models.learn_room(error, output_limit=before, wanted=wanted, prompt_tokens=encoded.totals[-1].guess_tokens)
        if (after := self._output_limit(spec, encoded)) < min(before, wanted):
            message = f"{self.model.name} has no room for max_output_tokens={wanted}, so replies get a lower limit."
            self.reporter.notice(Notice("output_limit_lowered", message))
        return after < before

    @cached_property
    def _routing_key(self) -> str:
        return _opaque(self.session.user, self.session.id)

    def _keep(
        self, spec: CallSpec, request: SessionRequest, cache: CacheDriver, going_on: Continuation, receipt: Receipt
    ) -> Reply:
        """Add the call and its reply to the session. They are saved in the same transaction as the settlement."""
        is_lowered = receipt.hold.output_tokens < request.max_output_tokens
        reply = clean_reply(receipt.reply, self.tools, is_closing=spec.purpose == "closing", is_lowered=is_lowered)
        if spec.is_turn:
            cache.wait(wait_after(reply, self.toolbox), receipt.started_at + receipt.duration_s)
        notes = _notes_for(spec, going_on) if spec.is_turn else []
        messages = spec.messages + len(notes)
        step = step_record(spec, request, receipt, messages=messages, stop=reply.stop, planner=cache.planner)
        # Edits and the epoch are recorded only now that the call has succeeded, so that a failure drops nothing.
        for edit in () if reply.stop is Stop.REFUSED else spec.edits:
            self.edit(edit)
        if going_on.epoch is not self.session.epoch:
            self.session.append(going_on.epoch)
        if going_on.change_record and spec.is_turn:
            self.session.append(going_on.change_record)
        self.session.extend([*notes, step])
        self.session.extend(spec.keep(reply))
        return reply


def _notes_for(spec: CallSpec, going_on: Continuation) -> list[Message]:
    """What is sent after the messages. A changed head waits for a turn, since only a turn's notes are kept."""
    return [note for note in (spec.note, going_on.change_note if spec.is_turn else None) if note]


def _opaque(*names: str | None) -> str:
    return hashlib.sha256(json_bytes(names)).hexdigest()[:32]
