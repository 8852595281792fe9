"""When each recorded request is sent, and what it would cost with an ideal cache.

A conversation with a start time is played at that time, against a cache that all such conversations share. One without
is played alone against an empty cache, since nothing tells whether another had warmed it.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from symloop.models import Model, Prices
from symloop.replay.bills import ConversationSummary, Observed
from symloop.replay.request import NamedBlock, TextlessRequest
from symloop.replay.trace import Conversation, ObservedTokens
from symloop.usage import Usage

# Long enough that every keep-alive of one conversation is over before the next begins.
_BETWEEN_UNTIMED_S = 86_400


class Scheduled(NamedTuple):
    """A conversation with the times of its requests."""

    conversation: Conversation
    number: int
    """Its place in the traffic, from 1."""
    times: dict[int, float]
    """By step. A step that an earlier conversation has too, as a fork has its parent's, is not sent and has none."""

    @property
    def starts_at(self) -> float:
        """The time of the first request that it sends."""
        return next(iter(self.times.values()))

    def new_request(self, model: Model) -> TextlessRequest:
        """Its tools and instructions, with no messages yet."""
        each = self.conversation
        prefix = each.started_at is not None and each.prefix_id
        head = [NamedBlock("tool", each.tools_tokens, prefix and (each.tools_id or prefix))]
        layers = each.layers or [(each.system_tokens, "")]
        head += [NamedBlock("instructions", tokens, prefix and (layer_id or prefix)) for tokens, layer_id in layers]
        named = [block._replace(name=(each.model, block.name or self.number)) for block in head if block.tokens]
        return TextlessRequest(model, named, self.number)


def schedule(conversations: Iterable[Conversation]) -> list[Scheduled]:
    """Those that send anything: first the ones without a start time, one after another, then the rest as they began."""
    untimed: list[Scheduled] = []
    timed: list[Scheduled] = []
    seen_ids: set[str] = set()
    free_at = 0.0
    for number, each in enumerate(conversations, 1):
        start = free_at if each.started_at is None else each.started_at
        times = list(accumulate([step.gap_s for step in each.steps[1:]], initial=start))
        sent = {at: times[at] for at, step in enumerate(each.steps) if step.id not in seen_ids}
        seen_ids.update(step.id for step in each.steps if step.id)
        if sent and each.started_at is None:
            untimed.append(Scheduled(each, number, sent))
            free_at = times[-1] + _BETWEEN_UNTIMED_S
        elif sent:
            timed.append(Scheduled(each, number, sent))
    return untimed + sorted(timed, key=lambda each: each.starts_at)


def summarize(scheduled: Iterable[Scheduled], model: Model, prices: Prices) -> list[ConversationSummary]:
    """Each conversation's ideal and observed bills."""
    summaries, shared_prefixes = [], set[int]()
    for each in scheduled:
        conversation, request = each.conversation, each.new_request(model)
        known = set[int]() if conversation.started_at is None else shared_prefixes
        ideal_pico = observed_requests = observed_pico = 0
        for at, step in enumerate(conversation.steps):
            request.advance(step)
            if at not in each.times:
                continue
            read = _read_and_remember(request, known)
            ideal_pico += prices.cost(Usage(request.tokens, 0, read, request.tokens - read))
            if step.observed:
                observed_requests += 1
                observed_pico += sum(_cost(usage, model, prices) for usage in (step.observed, *step.keep_alives))
        summaries.append(
            ConversationSummary(
                id=conversation.id or f"conversation {each.number}",
                requests=len(each.times),
                ideal_pico=ideal_pico,
                observed=Observed(observed_requests, observed_pico),
                has_start_time=conversation.started_at is not None,
                is_subagent=conversation.subagent,
            )
        )
    return summaries


def _read_and_remember(request: TextlessRequest, known: set[int]) -> int:
    """The size of the longest prefix that is `known`. The longer ones become so."""
    for prefix in reversed(request.prefixes):
        if prefix.digest in known:
            return prefix.tokens
        known.add(prefix.digest)
    return 0


def _cost(tokens: ObservedTokens, model: Model, prices: Prices) -> int:
    long = {model.rules.ttls[-1]: tokens.long_write} if model.rules.ttls else {}
    return prices.cost(Usage(sum(tokens), 0, tokens.read, tokens.short_write + tokens.long_write, long))
