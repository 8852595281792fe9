"""What an SDK's exception means: whether to try again, and whether the provider may have billed."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from symloop.errors import ProviderError

_FINAL_CODES = {"enforced_spend_limit_reached", "insufficient_quota", "billing_hard_limit_reached"}
_FINAL_IN_STREAM = {"authentication_error", "permission_error", "billing_error", "401", "402", "403"}
_BAD_REQUEST = {"invalid_request_error", "invalid_prompt", "validationException", "400", "413"}
TOO_LONG = "context_length_exceeded"
_SAYS_TOO_LONG = re.compile(
    rf"{TOO_LONG}|(prompt|input) is too long|maximum (context|prompt) length|exceeds the (available )?context"
    r"|input token count.*exceeds",
    re.IGNORECASE,
)
# A time-out, or a proxy that lost the answer: the provider may have done the work.
_LOST_ON_THE_WAY = {408, 499, 502, 504, 524}
_MAX_MESSAGE_CHARS = 2000


def classify(error: Exception, sdk: Any) -> ProviderError:
    """Our error for an exception that came from a call through this SDK."""
    if isinstance(error, TimeoutError):
        return ProviderError("Request timed out.", kind="timeout", retryable=True)
    if isinstance(error, sdk.APIConnectionError):
        kind = "timeout" if isinstance(error, sdk.APITimeoutError) else "connection"
        message = f"{error} ({error.request.url.host})"
        return ProviderError(message, kind=kind, retryable=True, maybe_billed=not _never_connected(error))
    if isinstance(error, sdk.APIStatusError) and error.status_code != 200:
        return _from_status(error)
    if isinstance(error, sdk.APIError):
        return reported_after_200(error.body, str(error))
    if isinstance(error, ImportError):  # The cloud clients import their libraries late.
        return ProviderError(f"The SDK needs a package that is missing: {error}.", kind="missing_package")
    return ProviderError(f"The reply could not be read ({type(error).__name__}).", kind="malformed", retryable=True)


def reported_after_200(body: object, message: str) -> ProviderError:
    """An error inside a response that had begun. Only its type tells what it is."""
    kind, code = _labels(body)
    message = message[:_MAX_MESSAGE_CHARS]
    if _SAYS_TOO_LONG.search(f"{code} {message}"):
        return ProviderError(message, kind=TOO_LONG, status=400)
    if {kind, code} & _BAD_REQUEST and code not in _FINAL_CODES:
        return ProviderError(message, kind=kind or code, status=400)
    is_final = bool({kind, code} & (_FINAL_IN_STREAM | _FINAL_CODES))
    return ProviderError(message, kind=kind or code or "error", retryable=not is_final)


def _from_status(error: Any) -> ProviderError:
    status, headers = error.status_code, error.response.headers
    kind, code = _labels(error.body)
    is_final = bool({kind, code} & _FINAL_CODES) or headers.get("x-should-retry") == "false"
    # A gateway answers in its own words, not in the provider's JSON.
    from_gateway = status >= 500 and not (kind or code or "x-amzn-errortype" in headers)
    message = str(error)[:_MAX_MESSAGE_CHARS]
    if status in (400, 413, 422) and _SAYS_TOO_LONG.search(message):
        kind = TOO_LONG
    return ProviderError(
        message,
        kind=code if code in _FINAL_CODES else kind or code or f"http_{status}",
        status=status,
        retryable=not is_final and (status in (408, 409, 429) or status >= 500),
        retry_after_s=_retry_after_s(headers),
        maybe_billed=from_gateway or status in _LOST_ON_THE_WAY,
    )


def _labels(body: Any) -> tuple[str, str]:
    """The error's type and code. They are logged, so anything that is not a plain label is left out."""
    body = body[0] if isinstance(body, list) and body else body  # Gemini
    error = body.get("error", body) if isinstance(body, dict) else None
    if not isinstance(error, dict):
        return "", ""
    details = error.get("details")
    code = details.get("error_code") if isinstance(details, dict) else error.get("code")
    kind, code = (
        str(label) if re.fullmatch(r"[\w.-]{1,64}", str(label or "")) else "" for label in (error.get("type"), code)
    )
    return "" if kind == "error" else kind, code


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * seconds_per_unit
    date = parsedate_tz(headers.get("retry-after", ""))
    return max(0, mktime_tz(date) - time.time()) if date else None


def _never_connected(error: BaseException) -> bool:
    import aiohttp
    import httpx2

    causes = list(_causes(error))
    # The SDKs' aiohttp transport also reports a connection that dropped mid-request as a ConnectError.
    if any(isinstance(cause, aiohttp.ClientError) for cause in causes):
        unsent: Any = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError | aiohttp.InvalidURL
    else:
        unsent = httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout | httpx2.UnsupportedProtocol
    return any(isinstance(cause, unsent) for cause in causes)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
