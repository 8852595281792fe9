"""One request in a provider's queue: what its run and its batch both know of it."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field, replace
from typing import Any

from symloop.budget import Hold
from symloop.errors import ProviderError, SymloopError
from symloop.messages import Reply
from symloop.providers import WireRequest
from symloop.providers.tiers import QueuedTier


class Uncollected(SymloopError):
    """A batch cannot be reached now. Its holds stay open, for the next start of the job."""


@dataclass(eq=False, kw_only=True, slots=True)
class Ticket:
    """A request with its hold."""

    tier: QueuedTier
    hold: Hold
    session_id: str | None
    is_shortened: bool
    """Whether its output limit is lower than the agent's, to make its hold smaller."""
    body: bytes = b""
    outcome: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    """Gives the response as JSON, or an error as a value."""
    released: asyncio.Future[bool] = field(default_factory=asyncio.Future)
    """Done when no run will touch the hold any more. It gives whether one has ended it."""
    is_for_next_start: bool = False
    """Whether its run failed before it came to the reply, which the job's next start can still use."""

    def release(self, *, has_ended: bool) -> None:
        """Say that the run is done with the hold. If that is still open, it is the batch's to end."""
        if not self.released.done():
            self.released.set_result(has_ended)


def read_outcome(tier: QueuedTier, outcome: object, request: WireRequest) -> Reply:
    """The reply in a ticket's outcome, priced at its tier. An error is raised."""
    if isinstance(outcome, ProviderError):  # Many tickets can share one, and each run adds its own details.
        raise ProviderError(
            str(outcome), kind=outcome.kind, retryable=outcome.retryable, maybe_billed=outcome.maybe_billed
        )
    if isinstance(outcome, Uncollected):
        raise Uncollected(str(outcome))
    with tier.provider.calling():
        reply = tier.provider.read_reply(outcome, request)
    usage = reply.usage and replace(reply.usage, surcharges=(*reply.usage.surcharges, tier.surcharge))
    return replace(reply, usage=usage)


def lost() -> ProviderError:
    """The outcome of a request that may have been run, but whose result cannot be had."""
    return ProviderError("The provider has no result for this request.", kind="result_lost", retryable=True)
