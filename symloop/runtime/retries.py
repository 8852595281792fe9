"""The one retry layer. The SDKs' own are off, since each attempt needs a hold."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from symloop.config.settings import Settings
from symloop.errors import ProviderError
from symloop.messages import Reply

MAX_RETRY_AFTER_S = 120


async def with_retries(attempt: Callable[[], Awaitable[Reply]], settings: Settings) -> Reply:
    # tenacity joins in at the first failure: setting it up would add a twentieth to every call that succeeds.
    try:
        return await attempt()
    except ProviderError as error:
        unjudged = [error]

    async def again() -> Reply:
        if unjudged:
            raise unjudged.pop()
        return await attempt()

    import tenacity

    backoff = tenacity.wait_exponential(multiplier=0.5, max=8) + tenacity.wait_random(0, 0.5)

    def wait_s(state: tenacity.RetryCallState) -> float:
        asked = getattr(state.outcome and state.outcome.exception(), "retry_after_s", None)
        return backoff(state) if asked is None else float(asked)

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(_is_worth_retrying),
        stop=tenacity.stop_after_attempt(settings.max_attempts),
        wait=wait_s,
        sleep=settings.clock.sleep,
        reraise=True,
    )
    return await retrying(again)


def _is_worth_retrying(error: BaseException) -> bool:
    return isinstance(error, ProviderError) and error.retryable and (error.retry_after_s or 0) <= MAX_RETRY_AFTER_S
