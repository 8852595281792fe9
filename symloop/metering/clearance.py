"""Waiting for other requests before taking a hold: for one that writes the same prefix, and for the rate limits."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from symloop.cache import Plan
from symloop.clock import Clock
from symloop.metering.fan_out import Lead, lead_or_follow
from symloop.metering.pacing import Permit, wait_for_permit
from symloop.metering.request import MeteredRequest, Terms


@dataclass(slots=True)
class Clearance:
    """One request's leave to go. Through it, the requests that wait hear how this one is getting on."""

    lead: Lead | None = None
    permit: Permit | None = None

    @property
    def has_followers(self) -> bool:
        """Whether other requests wait to read what this one writes to the cache."""
        return bool(self.lead and self.lead.followers)

    def answered(self, headers: Mapping[str, str]) -> None:
        """An HTTP response has begun. Its headers may state the rate limits."""
        if self.permit:
            self.permit.answered(headers)

    def began(self) -> None:
        """The provider has read the prompt, so what it cached can be read."""
        if self.lead:
            self.lead.end(wrote=True)


@asynccontextmanager
async def cleared_to_send(request: MeteredRequest, plan: Plan, terms: Terms, clock: Clock) -> AsyncIterator[Clearance]:
    """Wait until the request may go. Leaving says that it has been answered, or how it failed."""
    clearance, failure = Clearance(), None
    try:
        if not terms.is_queued:  # The provider sends those when it likes, and under other limits.
            if plan.cold_prefixes:
                cache = (request.account, request.cache_namespace)
                clearance.lead = await lead_or_follow(
                    {(cache, prefix): ttl_s for prefix, ttl_s in plan.cold_prefixes.items()}, clock
                )
            if clearance.lead:
                await asyncio.sleep(0)  # Requests that started with this one arrive now, and become its followers.
            clearance.permit = await wait_for_permit(request, clock, waits=terms.waits_for_room)
        yield clearance
    except BaseException as error:
        failure = error
        raise
    finally:
        if clearance.permit:
            clearance.permit.end(failure)
        if clearance.lead:
            clearance.lead.end(wrote=False)  # If the response never began, one of the followers writes instead.
