"""The probe's requests. Each has exactly the marker that an experiment chose, and is paid for like any other call."""

from __future__ import annotations

import os
from collections.abc import Sequence

from symloop.cache import CacheDriver, CachePolicy, Learning, Marker, Planner, resolve_policy
from symloop.conversation.encoded import EncodedRequest
from symloop.conversation.request import SessionRequest, prompt_size
from symloop.errors import UsageError
from symloop.messages import Message, ToolSpec
from symloop.metering import PaidCall, Payer, Terms, with_retries
from symloop.providers import Provider
from symloop.providers.wire import RequestHead
from symloop.session.visible import VisibleMessages
from symloop.usage import Usage

MAX_ATTEMPTS = 3
OUTPUT_TOKENS = 16
"""The lowest limit that every provider takes. Only the counts of a reply matter here."""


class Sender:
    """Sends conversations to one model, and gives the usage that it reports."""

    def __init__(self, provider: Provider, payer: Payer) -> None:
        self.model = provider.model
        self.requests = 0
        self._provider, self._payer = provider, payer
        self._routing_key = os.urandom(16).hex()

    async def send(
        self,
        messages: Sequence[Message],
        *,
        ttl: str | None = None,
        tools: Sequence[ToolSpec] = (),
        has_output: bool = True,
    ) -> Usage:
        """Send `messages` with one marker, on the last block, unless the provider manages its cache itself."""
        await self._provider.prepare()
        encoded = EncodedRequest(self._provider.wire(RequestHead(instructions=(), tools=tools, options={})))
        encoded.follow(VisibleMessages(messages), len(messages))
        output_tokens = OUTPUT_TOKENS if has_output else 0
        request = SessionRequest(
            provider=self._provider,
            model=self.model,
            account=self._provider.account,
            encoded=encoded,
            outline=encoded.outline,
            size=prompt_size(encoded, None),
            max_output_tokens=output_tokens,
            min_output_tokens=output_tokens,
            surcharges=encoded.wire.surcharges,
            pinned=(Marker(len(encoded.outline) - 1, ttl),) if self.model.rules.slots else (),
            is_watched=False,
            routing_key=self._routing_key,
        )
        # With caching off and a planner that remembers nothing, no strategy adds a marker of its own.
        cache = CacheDriver(planner=Planner(), policy=resolve_policy(agent=CachePolicy.of(False)), learning=Learning())
        call = PaidCall(request=request, payer=self._payer, cache=cache, terms=Terms(useful_output_tokens=1))
        reply = await with_retries(call.make, max_attempts=MAX_ATTEMPTS, clock=self._payer.clock)
        self.requests += 1
        if reply.usage is None or reply.usage.cache_read_tokens is None:
            raise UsageError("the provider does not say how much of a request it read from its cache")
        return reply.usage
