"""Model calls on one session: building each request from its messages, and adding each reply to its log."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, Protocol

from symloop import events
from symloop.cache import CacheDriver, Marker, Markers, Notice, Planner, Policy, WaitKind
from symloop.config import Settings
from symloop.conversation.encoded import EncodedRequest
from symloop.conversation.epochs import epoch_for, reason_for
from symloop.conversation.journal import Journal
from symloop.conversation.live import LiveSession, live
from symloop.conversation.models import ModelList, another_model_may_help
from symloop.conversation.replies import clean_reply, partial_output, wait_after
from symloop.conversation.request import CallSpec, SessionRequest, output_limit, prompt_size, terms_for
from symloop.conversation.toolbox import Toolbox
from symloop.errors import ConfigError, ErrorCause, ProviderError
from symloop.messages import Message, Reply, Stop, json_bytes
from symloop.metering import PaidCall, Payer, Receipt, StoredLearning, with_retries
from symloop.models import Model
from symloop.money import to_usd
from symloop.preferences import PolicyLevels
from symloop.providers import Provider
from symloop.reporting import Reporter
from symloop.session import Compaction, Edited, Epoch, Session, Step, VisibleMessages
from symloop.store import Store
from symloop.tools import Tool


class Dispatcher(Protocol):
    """Decides when, and at which of the provider's tiers, a run's calls are made."""

    async def make(self, call: PaidCall) -> Reply:
        """Carry out the call, or a changed copy of it."""


class _MarkedPrompt(NamedTuple):
    position: int
    message: Message
    marks: Sequence[tuple[int, str]]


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
    dispatcher: Dispatcher | None = None
    earlier_failures: int = 0
    """Attempts at the next call that another process has used up."""

    failures: int = field(init=False)
    """Attempts in a row that have failed on the last model."""
    summary_tries_left: int = 3
    """How many more summaries may fail before the run goes on with its history as it is."""
    safety_stop: ProviderError | None = None
    """The provider has stopped the agent, perhaps during a keep-alive. Nothing more may be sent or run."""
    _marked_prompt: _MarkedPrompt | None = None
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
                if error.cause is ErrorCause.OVERFLOW and self._lowers_output_limit(spec, error):
                    continue
                if not (another_model_may_help(error) and self.models.fail_over()):
                    raise

    async def attempt(self, spec: CallSpec) -> Reply:
        """Make one paid call on the model in use."""
        if self.safety_stop:
            raise self.safety_stop
        await self.models.prepare(self.payer.store, self.settings.clock.now())
        encoded, new_epoch = self.encoded(spec.messages, spec.note, spec.edits)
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
            keep=partial(self._keep, spec, request, cache, new_epoch),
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
        self._marked_prompt = _MarkedPrompt(len(self.session.messages), message, marks) if marks else None
        self.session.append(message)

    def encoded(
        self, messages: int, note: Message | None = None, edits: Sequence[Edited] = ()
    ) -> tuple[EncodedRequest, Epoch | None]:
        """The first `messages` messages encoded for the model in use, and the epoch that sending them would start."""
        head, session, encoded = self.toolbox.head(self.provider), self.session, self._live.encoded
        epoch = epoch_for(session, head, self.models)
        if not encoded or encoded.wire is not head.wire or encoded.stale_messages != epoch.stale_messages:
            encoded = self._live.encoded = head.branch(epoch.stale_messages)
        encoded.follow(reduce(VisibleMessages.edited, edits, session.messages), messages, note)
        return encoded, None if epoch is session.epoch else epoch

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
            planner=self._planner(), policy=policy, learning=self.learning, refreshable=self._refreshable_waits()
        )

    def cache_snapshot(self) -> dict[str, Any]:
        """All that the planner knows, for a record from which the session can be loaded."""
        return self._planner().snapshot(full=True)

    def _planner(self) -> Planner:
        if self._live.planner is None:
            snapshots = [record.planner for record in self.session.log if isinstance(record, Step | Compaction)]
            self._live.planner = Planner.restore(snapshots) if snapshots else Planner()
        return self._live.planner

    def _refreshable_waits(self) -> frozenset[WaitKind]:
        # A refresh reads the whole prompt, which is cheap in dollars and full price in tokens.
        is_wanted = not self.payer.has_token_limit if self.policy.keep_alive is None else self.policy.keep_alive
        if not is_wanted or self.toolbox.head(self.provider).wire.refresh_output_tokens is None:
            return frozenset()
        return frozenset(("tool", "user") if self._live.times_kept_open else ("tool",))

    def _request(self, spec: CallSpec, encoded: EncodedRequest, policy: Policy) -> SessionRequest:
        wire, last_step = encoded.wire, self.session.last_step
        pinned = self._pinned_markers(encoded)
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
            overflowed_window=self.models.overflowed_window,
        )

    def _lowers_output_limit(self, spec: CallSpec, error: ProviderError) -> bool:
        """Some servers count the output limit against the window. Say whether the overflow has lowered that limit."""
        encoded, _ = self.encoded(spec.messages, spec.note, spec.edits)
        before = self._output_limit(spec, encoded)
        self.models.note_overflow(error)
        return self._output_limit(spec, encoded) < before

    @cached_property
    def _routing_key(self) -> str:
        return _opaque(self.session.user, self.session.id)

    def _pinned_markers(self, encoded: EncodedRequest) -> Markers:
        pinned = self.toolbox.pinned
        if self._marked_prompt:
            position, message, marks = self._marked_prompt
            # After a summary, the prompt is no longer there.
            if position + 1 < len(encoded.totals) and encoded.totals[position + 1].message is message:
                pinned += tuple(Marker(encoded.totals[position].blocks + index, ttl) for index, ttl in marks)
        if not self.models.is_first_choice:  # They were written for the first model's rules.
            blocks, ttls = encoded.outline.blocks, self.model.rules.ttls
            return tuple(marker for marker in pinned if marker.ttl in ttls and blocks[marker.index].markable)
        return pinned

    def _keep(
        self, spec: CallSpec, request: SessionRequest, cache: CacheDriver, new_epoch: Epoch | None, receipt: Receipt
    ) -> Reply:
        """Add the call and its reply to the session. They are saved in the same transaction as the settlement."""
        is_lowered = receipt.hold.output_tokens < request.max_output_tokens
        reply = clean_reply(receipt.reply, self.tools, is_closing=spec.purpose == "closing", is_lowered=is_lowered)
        if spec.is_turn:
            cache.wait(wait_after(reply, self.toolbox), receipt.started_at + receipt.duration_s)
        notes = [spec.note] if spec.note and spec.is_turn else []
        messages = spec.messages + len(notes)
        step = Step(
            purpose=spec.purpose,
            model=request.model.name,
            started_at=receipt.started_at,
            duration_s=receipt.duration_s,
            messages=messages,
            fingerprint=request.encoded.fingerprint(messages),
            markers=tuple([(marker.index, marker.ttl) for marker in receipt.plan.markers]),
            stop=reply.stop,
            usage=receipt.settlement.usage,
            pico=receipt.settlement.amount.pico,
            miss=receipt.miss.to_json() if receipt.miss else None,
            planner=cache.planner.snapshot(),
        )
        # Edits and the epoch are recorded only now that the call has succeeded, so that a failure drops nothing.
        for edit in spec.edits:
            self.edit(edit)
        self.session.extend([*([new_epoch] if new_epoch else []), *notes, step])
        self.session.extend(spec.keep(reply))
        return reply


def _opaque(*names: str | None) -> str:
    return hashlib.sha256(json_bytes(names)).hexdigest()[:32]
