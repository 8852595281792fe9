"""The endpoints that existing clients speak."""

from __future__ import annotations

from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, Request, Response

from symloop.server.credentials import User
from symloop.server.protocols import ChatCompletions, Messages, Protocol
from symloop.server.responses import EventStream, json_response, while_connected
from symloop.server.routes.access import AsUser, TheService, as_user, session_header
from symloop.server.service import Service

router = APIRouter(prefix="/v1")


@router.post("/messages")
async def messages(request: Request, user: AsUser, service: TheService) -> Response:
    """Run an agent for an Anthropic client."""
    return await _respond(Messages(await request.body()), request, user, service)


@router.post("/chat/completions")
async def chat_completions(request: Request, user: AsUser, service: TheService) -> Response:
    """Run an agent for an OpenAI client."""
    return await _respond(ChatCompletions(await request.body()), request, user, service)


@router.get("/models", dependencies=[Depends(as_user)])
async def models(service: TheService) -> dict[str, Any]:
    """List the agents, with the fields that the clients of both protocols expect."""
    names = list(service.agents.by_name)
    openai = {"object": "model", "created": 0, "owned_by": "symloop"}
    anthropic = {"type": "model", "created_at": "1970-01-01T00:00:00Z"}
    data = [{"id": name, "display_name": name, **openai, **anthropic} for name in names]
    return {"object": "list", "data": data, "has_more": False, "first_id": names[0], "last_id": names[-1]}


async def _respond(protocol: Protocol[Any], request: Request, user: User, service: Service) -> Response:
    start = partial(service.start, protocol.read_request(), user=user, session_id=session_header(request))
    headers = {"x-symloop-ignored": ", ".join(protocol.ignored)} if protocol.ignored else {}
    if protocol.body.stream:
        return EventStream(protocol, lambda on_text: start(on_text=on_text), headers)
    return json_response(protocol.response_body(await while_connected(start(), request.receive)), headers=headers)
