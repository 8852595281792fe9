"""A user's own sessions. One that is absent and one that is someone else's look the same."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from symloop.conversation import Sessions
from symloop.messages import Media, Text
from symloop.server.client_request import ClientRequest, describe_approvals, usd_text
from symloop.server.history import split_exchanges
from symloop.server.problems import Problem, parse_body
from symloop.server.protocols.base import CacheOverride
from symloop.server.responses import while_connected
from symloop.server.routes.access import AsUser, SessionId, TheService, UserBody
from symloop.session import Step
from symloop.session.history import transcript
from symloop.store import SessionInfo, SessionKey, Store

Json = dict[str, Any]

router = APIRouter(prefix="/api/sessions")


class Decisions(CacheOverride):
    """A user's answers to waiting approvals."""

    decisions: Annotated[dict[str, bool | str], Field(min_length=1)]
    """By the approval's id: yes, no, or a reason for saying no."""
    system: str | list[str] = []


@router.get("")
async def list_sessions(
    user: AsUser,
    service: TheService,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Json:
    """A page of the user's sessions, the latest first."""
    found = await service.store.list_sessions(user.id, limit + 1, offset)
    return {"sessions": [_summary(info) for info in found[:limit]], "has_more": len(found) > limit}


@router.get("/{session_id:path}")
async def read_session(session_id: SessionId, user: AsUser, service: TheService) -> Json:
    """A session's messages, model calls and waiting approvals."""
    info = await _find(service.store, user.id, session_id)
    session = await Sessions(service.store).get(session_id, user=user.id)
    messages = []
    for exchange in split_exchanges(transcript(session.log)):
        messages.append({"role": "user", "text": "\n\n".join(map(_shown, exchange.prompt))})
        messages += [{"role": "assistant", "text": "\n\n".join(exchange.said)}] if exchange.said else []
    return _summary(info) | {
        "cost_usd": usd_text(session.pico),
        "messages": messages,
        "steps": [_step(step) for step in session.steps],
        "approvals": describe_approvals(session.approvals),
    }


@router.delete("/{session_id:path}")
async def delete_session(session_id: SessionId, user: AsUser, service: TheService) -> Response:
    """Delete a session. What it cost stays in the ledger."""
    await service.sessions.release(SessionKey(user.id, session_id))
    await Sessions(service.store).delete(session_id, user=user.id)
    return Response(status_code=204)


@router.post("/{session_id:path}/approvals")
async def decide(session_id: SessionId, request: Request, raw: UserBody, user: AsUser, service: TheService) -> Json:
    """Answer waiting approvals, and continue the run."""
    body = parse_body(Decisions, raw)
    info = await _find(service.store, user.id, session_id)
    system = (body.system,) if isinstance(body.system, str) else tuple(body.system)
    client_request = ClientRequest(agent=info.agent, system=system, cache=body.cache, approvals=body.decisions)
    reply = await while_connected(service.start(client_request, user=user, session_id=session_id), request.receive)
    return {"text": reply.text, "usage": reply.result.usage.counts(), **reply.details()}


async def _find(store: Store, user: str, session_id: str) -> SessionInfo:
    if info := await store.session_info(SessionKey(user, session_id)):
        return info
    raise Problem(404, "You have no such session.")


def _summary(info: SessionInfo) -> Json:
    return {"id": info.key.id, "agent": info.agent, "created_at": info.created_at, "updated_at": info.updated_at}


def _step(step: Step) -> Json:
    return {
        "purpose": step.purpose,
        "started_at": step.started_at,
        "usage": step.usage and step.usage.counts(),
        "cost_usd": usd_text(step.pico) if step.usage else None,
        "miss": step.miss and {name: step.miss[name] for name in ("cause", "detail", "tokens")},
    }


def _shown(block: Text | Media) -> str:
    return block.text if isinstance(block, Text) else f"[{block.media_type}]"
