"""The one retry layer. The SDKs' own are off, since each attempt needs a hold."""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable

from symloop.clock import Clock
from symloop.errors import ProviderError
from symloop.messages import Reply

MAX_RETRY_AFTER_S = 120
"""A provider that asks for a longer wait than this has failed, as far as one call is concerned."""
FIRST_WAIT_S, LONGEST_WAIT_S, JITTER_S = 0.5, 8.0, 0.5


async def with_retries(attempt: Callable[[], Awaitable[Reply]], *, max_attempts: int, clock: Clock) -> Reply:
    """Call `attempt` until it succeeds, fails in a way that will not pass, or has been called `max_attempts` times."""
    backoff_s = FIRST_WAIT_S
    for _ in range(max_attempts - 1):
        try:
            return await attempt()
        except ProviderError as error:
            asked_s = error.retry_after_s
            if not error.retryable or (asked_s or 0) > MAX_RETRY_AFTER_S:
                raise
        await clock.sleep(backoff_s + random.uniform(0, JITTER_S) if asked_s is None else asked_s)
        backoff_s = min(2 * backoff_s, LONGEST_WAIT_S)
    return await attempt()
