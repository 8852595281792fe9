"""The ASGI application: routes, error shapes, the limit on bodies, and the headers of every response."""

from __future__ import annotations

from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from symloop.agent import Agent
from symloop.errors import ConfigError, SymloopError
from symloop.server.credentials import Credentials
from symloop.server.problems import Problem, as_problem, invalid_fields
from symloop.server.protocols import ChatCompletions, Messages
from symloop.server.responses import json_response
from symloop.server.routes import ROUTERS
from symloop.server.service import Service
from symloop.store import Store, open_store

MAX_PROMPT_BYTES = 32 * 2**20
MAX_OTHER_BYTES = 2**20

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


def create_app(agents: Sequence[Agent], store: str | Store, credentials: Credentials | None = None) -> FastAPI:
    """Serve the agents, each under its name. They all use `store`, whatever their own is."""
    if not agents:
        raise ConfigError("There is no agent to serve. Name at least one, as module:Name, or try --demo.")
    service = Service(agents, open_store(store), credentials or Credentials())
    app = FastAPI(lifespan=lambda _: service.running(), openapi_url=None)
    app.state.service = service
    for router in ROUTERS:
        app.include_router(router)
    for kind in (Problem, SymloopError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(_HeadersAndBodyLimit)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            problem = invalid_fields(error.errors())
        case HTTPException():
            problem = Problem(error.status_code, error.detail)
        case ClientDisconnect():
            problem = Problem(400, "The body was cut short.")
        case _:
            problem = as_problem(error)
    is_anthropic = "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers
    return json_response(
        (Messages if is_anthropic else ChatCompletions).error_body(problem), problem.status, problem.headers
    )


class _HeadersAndBodyLimit:
    """Adds the headers and limits the body. Starlette's own limit answers in plain text, in neither protocol."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        limit = (
            MAX_PROMPT_BYTES if scope["path"].endswith(("/v1/messages", "/v1/chat/completions")) else MAX_OTHER_BYTES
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
