"""The one retry layer. The SDKs' own are off, since each attempt needs a hold."""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable

from symloop.clock import Clock
from symloop.errors import ProviderError
from symloop.messages import Reply
from symloop.metering import pacing

MAX_CROWDED_OUT = 20
"""How often a call may lose to the account's other calls at a rate limit without using up an attempt."""
FIRST_WAIT_S, LONGEST_WAIT_S, JITTER_S = 0.5, 8.0, 0.5


async def with_retries(attempt: Callable[[], Awaitable[Reply]], *, max_attempts: int, clock: Clock) -> Reply:
    """Call `attempt` until it succeeds, fails in a way that will not pass, or has failed `max_attempts` times."""
    backoff_s, failed, crowded_out = FIRST_WAIT_S, 0, 0
    while True:
        try:
            return await attempt()
        except ProviderError as error:
            if pacing.was_crowded_out(error) and crowded_out < MAX_CROWDED_OUT:
                crowded_out += 1
                continue  # The next attempt waits for the rate limit in turn with the others.
            failed += 1
            asked_s = error.retry_after_s
            if failed >= max_attempts or not error.retryable or (asked_s or 0) > pacing.MAX_PAUSE_S:
                raise
        await clock.sleep(backoff_s + random.uniform(0, JITTER_S) if asked_s is None else asked_s)
        backoff_s = min(2 * backoff_s, LONGEST_WAIT_S)
