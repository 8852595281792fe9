"""Turning a failed call into a `ProviderError`: what it means, and whether the provider may have billed it."""

from __future__ import annotations

import base64
import hashlib
import json
import re
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from symloop.errors import ErrorCause, ProviderError, Rejected
from symloop.errors.table import ErrorRow, row_for
from symloop.messages import to_json

TOO_LONG = "context_length_exceeded"
"""The `kind` of every error that says that the context window is full."""

# An error inside a reply has no status of its own. These types stand for one.
_STATUS_BY_TYPE = {
    **dict.fromkeys(("invalid_request_error", "validationException", "BadRequestError"), 400),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded", "throttlingException"), 429),
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
}
# A time-out, or a proxy that lost the answer: the provider may have done the work.
_LOST_ON_THE_WAY = {408, 499, 502, 504, 524}
_MAX_MESSAGE_CHARS = 2000
_PATH = r"\b(?:messages|input)(?:\.\d+|\[\d+\])(?:\.\w+|\.?\[\d+\])*"


def error_from_response(
    status: int, headers: Mapping[str, str], body: object, request_body: bytes = b""
) -> ProviderError:
    """What a provider's error response means. It needs no SDK.

    `body` is bytes, text or parsed JSON. Status 200 stands for an error inside a reply that had begun. With
    `request_body`, the result also identifies the tool calls and files that the error points at.
    """
    headers = {name.lower(): value for name, value in headers.items()}
    body = _parsed(body)
    text = (body if isinstance(body, str) else to_json(body))[:_MAX_MESSAGE_CHARS]
    fields = _error_fields(body)
    kind, code = _labels(fields)
    had_begun = status == 200
    if had_begun:
        named = int(code) if re.fullmatch(r"[45]\d\d", code) else 200
        status = _STATUS_BY_TYPE.get(code) or _STATUS_BY_TYPE.get(kind) or named
    row = row_for(status, (kind, code), text)
    if row.cause is ErrorCause.OVERFLOW and status != 413:
        kind = TOO_LONG
    elif row.cause is ErrorCause.SAFETY or code in row.codes:
        kind = code or kind
    # A gateway answers in its own words, not in the provider's JSON.
    from_gateway = status >= 500 and not (kind or code or "x-amzn-errortype" in headers)
    did_work = had_begun or row.cause is ErrorCause.MODEL
    is_rejection = row.cause in (ErrorCause.OVERFLOW, ErrorCause.HISTORY, ErrorCause.REQUEST)
    may_pass = row.cause is ErrorCause.PASSING and headers.get("x-should-retry") != "false"
    return ProviderError(
        text if had_begun else f"Error code: {status} - {text}",
        kind=kind or code or ("error" if had_begun else f"http_{status}"),
        status=(400 if is_rejection else None) if had_begun else status,
        retryable=may_pass or row.cause is ErrorCause.MODEL,
        retry_after_s=_retry_after_s(headers),
        maybe_billed=did_work or from_gateway or status in _LOST_ON_THE_WAY,
        cause=row.cause,
        rejected=_rejected(row, fields, text, request_body),
        ended_by_provider=did_work,
    )


def error_in_reply(body: object, request_body: bytes = b"") -> ProviderError:
    """What an error that came after HTTP 200 means."""
    return error_from_response(200, {}, body, request_body)


def error_from_exception(error: Exception, sdk: Any, request_body: bytes) -> ProviderError:
    """What an exception from a call through this SDK means."""
    if isinstance(error, TimeoutError):
        return ProviderError("Request timed out.", kind="timeout", retryable=True)
    if isinstance(error, sdk.APIConnectionError):
        return error_from_transport(error, error.request.url.host)
    if isinstance(error, sdk.APIStatusError):
        return error_from_response(error.status_code, error.response.headers, error.body or str(error), request_body)
    if isinstance(error, sdk.APIError):
        return error_in_reply(error.body or str(error), request_body)
    return ProviderError(f"The reply could not be read ({type(error).__name__}).", kind="malformed", retryable=True)


def not_sent(problem: str, kind: str = "not_sent") -> ProviderError:
    """The error for a request that this client cannot send, however often it tries."""
    return ProviderError(f"The request was not sent. {problem}", kind=kind, maybe_billed=False)


def failed_before_sending(error: Exception) -> bool:
    """Whether an exception from an SDK's `post` arose while it built the request, and not in its HTTP library."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, TimeoutError) and not any(name.startswith("httpx2") for name in modules)


def not_prepared(error: Exception) -> ProviderError:
    """The error for an SDK that could not build a request, as when it finds no credentials."""
    if isinstance(error, ImportError):  # The cloud clients import their libraries late.
        return not_sent(f"The SDK needs a package that is missing: {error}.", "missing_package")
    return not_sent(f"The client could not prepare it: {type(error).__name__}: {error}")


def error_from_transport(error: BaseException, host: str = "the provider") -> ProviderError:
    """What an exception of httpx2 or aiohttp means, or one that such an exception caused."""
    import ssl

    import aiohttp
    import httpx2

    causes = list(_causes(error))

    def was_caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if was_caused_by(ssl.SSLCertVerificationError):
        return not_sent(f"The certificate of {host} could not be verified. Set SSL_CERT_FILE if it is a private one.")
    if was_caused_by(httpx2.UnsupportedProtocol, aiohttp.InvalidURL):
        return not_sent("The base URL is not valid. It must start with http:// or https://.")
    if was_caused_by(httpx2.LocalProtocolError):  # Its message would quote the header, which can be the key.
        return not_sent("One of the client's headers is not valid.")
    # The SDKs' aiohttp transport also reports a connection that dropped mid-request as a ConnectError.
    if was_caused_by(aiohttp.ClientError):
        never_left = was_caused_by(
            aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError
        )
    else:
        never_left = was_caused_by(httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
    kind = "timeout" if was_caused_by(httpx2.TimeoutException, TimeoutError) else "connection"
    return ProviderError(f"{error} ({host})", kind=kind, retryable=True, maybe_billed=not never_left)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _parsed(body: object) -> object:
    if not isinstance(body, bytes | str):
        return body
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body if isinstance(body, str) else body.decode(errors="replace")


def _error_fields(body: Any) -> dict[str, Any]:
    body = body[0] if isinstance(body, list) and body else body  # Gemini
    error = body.get("error") or body if isinstance(body, dict) else None
    return error if isinstance(error, dict) else {}


def _labels(error: dict[str, Any]) -> tuple[str, str]:
    """The error's type and code. They are logged, so anything that is not a plain label is left out."""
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


def _rejected(row: ErrorRow, error: dict[str, Any], text: str, request_body: bytes) -> Rejected | None:
    if row.rejected is None:
        return None
    match error:
        case {"details": {"paths": list(listed)}}:
            paths = tuple(map(str, listed))
        case _:
            paths = tuple(dict.fromkeys(re.findall(_PATH, text)))
    request = _parsed(request_body) if paths else None
    call_ids, digests = list[str](), list[str]()
    for path in paths:
        if nodes := _nodes_along(path, request):
            call_ids += filter(None, map(_call_id, nodes))
            digests += map(_sha256, _inline_files(nodes[-1]))
    return Rejected(row.rejected, paths, call_ids=tuple(call_ids), media_sha256=tuple(digests))


def _nodes_along(path: str, node: Any) -> list[dict[str, Any]]:
    """The messages and blocks that a path leads through. Providers add steps that the body lacks, such as a type."""
    nodes = []
    for step in re.findall(r"\w+", path):
        if isinstance(node, list) and step.isdecimal() and int(step) < len(node):
            nodes.append(node := node[int(step)])
        elif isinstance(node, dict) and step in node:
            node = node[step]
    return [node for node in nodes if isinstance(node, dict)]


def _call_id(node: dict[str, Any]) -> str | None:
    own = node.get("id") if node.get("type") in ("tool_use", "function") else None
    return own or node.get("tool_use_id") or node.get("tool_call_id") or node.get("call_id")


def _inline_files(node: object) -> Iterator[str]:
    """The base64 of each image and PDF in this part of a request."""
    match node:
        case {"type": "base64", "data": str(data)}:
            yield data
        case dict() | list():
            for child in node.values() if isinstance(node, dict) else node:
                yield from _inline_files(child)
        case str() if url := re.fullmatch(r"data:[\w/]+;base64,([\w+/]+=*)", node):
            yield url[1]


def _sha256(data: str) -> str:
    try:
        return hashlib.sha256(base64.b64decode(data)).hexdigest()
    except ValueError:  # Another framework's request can hold anything.
        return ""
