"""A session's request as a tier takes it. `PaidCall` pays for it like any other."""

from __future__ import annotations

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, fields

from symloop.budget import Hold
from symloop.cache import Plan
from symloop.conversation import SessionBody, SessionRequest
from symloop.messages import Reply
from symloop.metering import MarkedBody, MeteredRequest
from symloop.providers import Progress, WireRequest
from symloop.providers.tiers import QueuedTier, Tier

Send = Callable[[WireRequest, Hold, Progress], Awaitable[Reply]]


@dataclass(kw_only=True, slots=True)
class TierRequest(MeteredRequest):
    """Make one with `at_tier`."""

    original: SessionRequest
    tier: Tier
    send: Send | None

    def encode(self, plan: Plan, *, prefers_stream: bool) -> MarkedBody:
        """The body with the plan's markers, in the tier's form."""
        return _TierBody(self, self.original.encode(plan, prefers_stream=prefers_stream))


def at_tier(request: MeteredRequest, tier: Tier, send: Send | None = None) -> TierRequest:
    """The request, to be sent by `send`, or else by its provider as usual."""
    assert isinstance(request, SessionRequest)
    common = {field.name: getattr(request, field.name) for field in fields(MeteredRequest)}
    # A queue fixes its price when it takes a request. Flex is only asked for, and so is held at the usual price.
    if isinstance(tier, QueuedTier):
        common["surcharges"] = (*request.surcharges, tier.surcharge)
    return TierRequest(**common, original=request, tier=tier, send=send)


class _TierBody:
    def __init__(self, request: TierRequest, body: SessionBody) -> None:
        self._request, self._body = request, body
        self._last: tuple[int, WireRequest] | None = None

    def sha256(self, max_output_tokens: int) -> str:
        return hashlib.sha256(self._for_the_wire(max_output_tokens).body).hexdigest()

    async def send(self, hold: Hold, progress: Progress) -> Reply:
        if self._request.send is None:
            return await self._request.original.provider.send(self._for_the_wire(hold.output_tokens), progress)
        sending = self._request.send(self._for_the_wire(hold.output_tokens), hold, progress)
        self._last = None  # Thousands of requests wait at once, so only a ticket keeps the bytes, until they are sent.
        return await sending

    async def count_tokens(self) -> int | None:
        return await self._body.count_tokens()

    def _for_the_wire(self, max_output_tokens: int) -> WireRequest:
        if self._last is None or self._last[0] != max_output_tokens:
            usual = self._body.for_the_wire(max_output_tokens)
            body = self._request.tier.body(usual, self._request.original.routing_key)
            self._last = max_output_tokens, usual._replace(body=body)
        return self._last[1]
