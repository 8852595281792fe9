"""The endpoints that existing clients speak."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, Request, Response

from symloop.server.client_request import ClientRequest
from symloop.server.credentials import User
from symloop.server.protocols import ChatCompletions, Messages, Protocol
from symloop.server.responses import EventStream, json_response, while_connected
from symloop.server.routes.access import AsUser, TheService, UserBody, as_user, session_header
from symloop.server.service import Service

_READ_IN_A_THREAD_FROM_BYTES = 2**17
"""Reading a larger body can take long enough to delay other requests."""

router = APIRouter(prefix="/v1")


@router.post("/messages")
async def messages(request: Request, body: UserBody, user: AsUser, service: TheService) -> Response:
    """Run an agent for an Anthropic client."""
    return await _respond(Messages, body, request=request, user=user, service=service)


@router.post("/chat/completions")
async def chat_completions(request: Request, body: UserBody, user: AsUser, service: TheService) -> Response:
    """Run an agent for an OpenAI client."""
    return await _respond(ChatCompletions, body, request=request, user=user, service=service)


@router.get("/models", dependencies=[Depends(as_user)])
async def models(service: TheService) -> dict[str, Any]:
    """List the agents, with the fields that the clients of both protocols expect."""
    names = list(service.agents.by_name)
    openai = {"object": "model", "created": 0, "owned_by": "symloop"}
    anthropic = {"type": "model", "created_at": "1970-01-01T00:00:00Z"}
    data = [{"id": name, "display_name": name, **openai, **anthropic} for name in names]
    first, last = (names[0], names[-1]) if names else (None, None)
    return {"object": "list", "data": data, "has_more": False, "first_id": first, "last_id": last}


async def _respond(
    kind: type[Protocol[Any]], body: bytes, *, request: Request, user: User, service: Service
) -> Response:
    def read() -> tuple[Protocol[Any], ClientRequest]:
        protocol = kind(body)
        providers = service.agents.get(protocol.body.model).compiled.providers
        return protocol, protocol.read_request({provider.model.platform for provider in providers})

    protocol, client_request = read() if len(body) < _READ_IN_A_THREAD_FROM_BYTES else await asyncio.to_thread(read)
    if key := request.headers.get("idempotency-key"):
        client_request = replace(client_request, idempotency_key=key)
    start = partial(service.start, client_request, user=user, session_id=session_header(request))
    if protocol.body.stream:
        return EventStream(protocol, lambda on_text: start(on_text=on_text), protocol.headers)
    reply = await while_connected(start(), request.receive)
    return json_response(protocol.response_body(reply), headers=protocol.headers)
