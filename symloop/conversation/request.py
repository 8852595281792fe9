"""A session's messages as a request that `metering` can pay for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from symloop.budget import Hold
from symloop.cache import Plan
from symloop.conversation.encoded import EncodedRequest, Totals
from symloop.conversation.models import ModelList
from symloop.errors import ConfigError
from symloop.messages import Message, Purpose, Reply, Thinking
from symloop.metering import FollowUp, MeteredRequest, PromptSize, Terms
from symloop.money import Amount
from symloop.providers import Provider
from symloop.providers.base import Progress, WireRequest
from symloop.providers.wire import RequestTail
from symloop.session import Edited, Record, Step

# Above this the SDKs refuse to wait for a whole reply, since idle connections get dropped.
MAX_UNSTREAMED_TOKENS = 21_333
MAX_SUMMARY_TOKENS = 8000
# What a server's chat template may add to a prompt.
TEMPLATE_TOKENS = 512


@dataclass(frozen=True, kw_only=True, slots=True)
class CallSpec:
    """What one model call on a session is for, whichever model ends up taking it."""

    purpose: Purpose
    messages: int
    """How many of the session's messages to send."""
    note: Message | None = None
    """Is sent after them. It joins the history only if the call is a turn."""
    edits: tuple[Edited, ...] = ()
    """Are applied to the messages for this request, and join the log only if it succeeds."""
    useful_output_tokens: int = 256
    """The floor to which a tight budget may lower the output limit."""
    keeps_room: bool = False
    """Go ahead only if a closing answer would still fit afterwards."""
    keep: Callable[[Reply], Sequence[Record]] = lambda reply: ()
    """What the session keeps of the reply. It is saved with the settlement."""

    @property
    def is_turn(self) -> bool:
        """Whether the model is to speak in the conversation. Summaries and keep-alives happen beside it."""
        return self.purpose in ("step", "closing")


@dataclass(kw_only=True, slots=True)
class SessionRequest(MeteredRequest):
    """The request that an `EncodedRequest` holds at this moment, for one provider."""

    provider: Provider
    encoded: EncodedRequest
    is_watched: bool
    """Whether someone wants the reply's text as it arrives."""
    routing_key: str
    """Stable for the session and free of users' text, for providers that route by it."""

    def encode(self, plan: Plan, *, prefers_stream: bool) -> SessionBody:
        """The body with the plan's markers."""
        streamed = prefers_stream or self.is_watched or self.max_output_tokens > MAX_UNSTREAMED_TOKENS
        return SessionBody(self, plan, streamed=streamed)


class SessionBody:
    """The `MarkedBody` of a session's request."""

    def __init__(self, request: SessionRequest, plan: Plan, *, streamed: bool) -> None:
        self._request, self._plan, self._streamed = request, plan, streamed
        self._hash = request.encoded.hash_without_tail(plan.markers)
        self._last_sent = request.encoded.totals[-1].last_sent

    def sha256(self, max_output_tokens: int) -> str:
        """The hex digest of the exact body with this output limit."""
        state = self._hash.copy()
        state.update(self._tail(max_output_tokens))
        return state.hexdigest()

    async def send(self, hold: Hold, progress: Progress) -> Reply:
        """Make one attempt, with the output limit that the hold allows."""
        return await self._request.provider.send(self.for_the_wire(hold.output_tokens), progress)

    async def count_tokens(self) -> int | None:
        """The provider's own free estimate of the prompt, if it gives one."""
        return await self._request.provider.count_tokens(self.for_the_wire(self._request.max_output_tokens))

    def for_the_wire(self, max_output_tokens: int) -> WireRequest:
        """The request as it is sent with this output limit."""
        encoded = self._request.encoded
        return WireRequest(
            encoded.body(self._plan.markers, self._tail(max_output_tokens)),
            headers=encoded.wire.headers,
            streamed=self._streamed,
            ttls=self._plan.ttls,
            call_ids=encoded.call_ids,
        )

    def _tail(self, max_output_tokens: int) -> bytes:
        request, plan = self._request, self._plan
        assert self._last_sent is not None
        tail = RequestTail(
            last=self._last_sent,
            output_tokens=max_output_tokens,
            streamed=self._streamed,
            automatic=plan.automatic,
            is_placed=bool(plan.markers or (plan.policy.enabled and request.model.rules.slots)),
            conversation=request.routing_key,
            tenant=request.cache_namespace,
            sent=request.encoded.sent,
        )
        return request.encoded.wire.tail(tail)


def prompt_size(encoded: EncodedRequest, last_step: Step | None) -> PromptSize:
    """What the provider has reported of this request, and a bound on the rest."""
    end = encoded.totals[-1]
    tokens, start = encoded.reported_start(last_step) or (0, Totals())
    return PromptSize(
        reported=tokens,
        bound=end.bound_tokens - start.bound_tokens,
        has_document=end.documents > start.documents,
        least=end.least_tokens,
    )


def output_limit(
    encoded: EncodedRequest, purpose: Purpose, *, wanted: int, last_step: Step | None, models: ModelList
) -> int:
    """The output limit to ask for, where `wanted` is the agent's setting. With the prompt, it must fit the window."""
    wire, rules = encoded.wire, encoded.wire.model.rules
    if purpose == "refresh":
        return wire.refresh_output_tokens or 0
    if purpose == "summary":  # A limit that suits short answers would cut every summary off.
        known_to_fit = last_step.usage.input_tokens if last_step and last_step.usage else 0
        room = rules.context_window // 8 if rules.context_window else known_to_fit // 4
        wanted = max(wanted, min(room, MAX_SUMMARY_TOKENS))
    limit = min(wanted, rules.max_output_tokens or wanted)
    if limit < wire.min_output_tokens:
        raise ConfigError(f"max_output_tokens={limit} is too low. These options need {wire.min_output_tokens} or more.")
    limit = max(min(limit, models.output_cap or limit), wire.min_output_tokens)
    if not (window := models.window):
        return limit
    # Our count of the prompt can be wrong either way. So the limit has a floor, to which an overflow takes it.
    reported, counted = encoded.reported_start(last_step) or (0, Totals())
    prompt_tokens = reported + (encoded.totals[-1].guess_tokens - counted.guess_tokens) * 3 // 2 + TEMPLATE_TOKENS
    room = 0 if models.is_window_tight else window - prompt_tokens
    return min(limit, max(room, window // 8, wire.min_output_tokens))


def terms_for(
    spec: CallSpec,
    request: SessionRequest,
    *,
    last_step: Step | None,
    max_output_tokens: int,
    saves_if_refused: bool,
    on_arguments: Callable[[int, str, str], None] | None,
) -> Terms:
    """The conditions on which the call goes ahead."""
    follow_up, thinking_tokens = None, 0
    if spec.keeps_room:
        # The next turn is supposed to add as much as the last reply and its results did, unless that was a document.
        totals = request.encoded.totals
        before, end = totals[max(0, len(totals) - 3)], totals[-1]
        added_tokens = end.bound_tokens - before.bound_tokens if end.documents == before.documents else 0
        last_charge = None
        if spec.is_turn and request.size.reported and last_step and last_step.usage:
            last_charge = Amount(last_step.pico, last_step.usage.total_tokens)
        # A model that thinks will do so in this reply and in its last, and that takes from the same output limit.
        thinking_tokens = _last_thinking_tokens(request.encoded.sent, last_step)
        follow_up = FollowUp(added_tokens, max_output_tokens, last_charge, thinking_tokens)
    return Terms(
        purpose=spec.purpose,
        useful_output_tokens=spec.useful_output_tokens + (thinking_tokens if spec.is_turn else 0),
        waits_for_room=spec.purpose != "refresh",  # The entry would have expired by then.
        follow_up=follow_up,
        reports_text=spec.is_turn,
        saves_if_refused=saves_if_refused,
        on_arguments=on_arguments,
    )


def _last_thinking_tokens(sent: Sequence[Message], last_step: Step | None) -> int:
    """As reported. Where the provider does not report it, all of a reply that has thinking in it counts."""
    if last_step and last_step.usage and last_step.usage.reasoning_tokens is not None:
        return last_step.usage.reasoning_tokens
    reply = next((message for message in reversed(sent) if message.role == "assistant"), None)
    return reply.output_tokens if reply and any(isinstance(block, Thinking) for block in reply.blocks) else 0
