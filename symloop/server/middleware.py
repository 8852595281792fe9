"""What applies to every request: the limit on its body, the response's headers, and which origins may call."""

from __future__ import annotations

from collections.abc import Sequence
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from symloop.errors import ConfigError, SymloopError
from symloop.server.limits import MAX_OTHER_BYTES, MAX_PROMPT_BYTES
from symloop.server.problems import Problem, as_problem, invalid_fields
from symloop.server.protocols import ChatCompletions, Messages
from symloop.server.responses import json_response

_CONTENT_SECURITY_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]
_HEADERS_FOR_SCRIPTS = ["x-should-retry", "retry-after", "x-symloop-ignored"]
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def add_middleware(app: FastAPI, allow_origins: Sequence[str]) -> None:
    """Give the app its error responses, its limit on bodies and its headers."""
    for kind in (Problem, SymloopError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(_HeadersAndBodyLimit)
    if allow_origins:  # Added last, so it is outermost, and a browser may read a refusal too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(map(_origin, [allow_origins] if isinstance(allow_origins, str) else allow_origins)),
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_HEADERS_FOR_SCRIPTS,
        )


def _origin(typed: str) -> str:
    """An origin exactly as a browser sends it."""
    url = urlsplit(typed.strip().lower())
    if url.geturl() == "*":
        return "*"
    if not (url.scheme and url.netloc) or url.path.strip("/") or url.query or "*" in url.netloc:
        raise ConfigError(f"{typed!r} is not an origin. Give a scheme and one host, such as https://chat.example.com.")
    return f"{url.scheme}://{url.netloc.removesuffix(_DEFAULT_PORTS.get(url.scheme, ''))}"


def _own_path(scope: Scope) -> str:
    """The request's path, without that at which another application has mounted this one."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


async def _error_response(request: Request, error: Exception) -> Response:
    path = _own_path(request.scope)
    match error:
        case RequestValidationError():
            problem = invalid_fields(error.errors())
        case HTTPException(status_code=404) if not path.startswith(("/api/", "/page/")):
            problem = Problem(
                404,
                f"There is no endpoint {path!r:.100}. Agents are at /v1/messages and /v1/chat/completions. For the "
                "providers' other endpoints, use the gateway: `symloop serve --gateway`, at /anthropic and /openai.",
            )
        case HTTPException():
            problem = Problem(error.status_code, error.detail)
        case ClientDisconnect():
            problem = Problem(400, "The body was cut short.")
        case _:
            problem = as_problem(error)
    is_anthropic = "/v1/messages" in path or path.startswith("/anthropic/") or "anthropic-version" in request.headers
    protocol = Messages if is_anthropic else ChatCompletions
    return json_response(protocol.error_body(problem), problem.status, problem.headers)


class _HeadersAndBodyLimit:
    """Starlette has a limit on bodies too, but it answers in plain text, which neither protocol's clients read."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        limit = (
            MAX_PROMPT_BYTES if _own_path(scope).startswith(("/v1/", "/anthropic/", "/openai/")) else MAX_OTHER_BYTES
        )
        too_large = HTTPException(413, f"The body is over the limit of {limit >> 20} MiB.")
        received = 0

        async def counting_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise too_large
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        declared = int(request.headers.get("content-length", 0))
        app = await _error_response(request, too_large) if declared > limit else self._app
        return await app(scope, counting_receive, send_with_headers)
