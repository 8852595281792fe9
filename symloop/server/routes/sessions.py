"""A user's own sessions. One that is absent and one that is someone else's look the same."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from symloop.cache import CachePolicy
from symloop.conversation import Sessions
from symloop.messages import Media, Text
from symloop.server.client_request import describe_approvals
from symloop.server.dollars import usd_text
from symloop.server.history import split_exchanges
from symloop.server.limits import MAX_PROMPT_BYTES
from symloop.server.problems import Problem, parse_body
from symloop.server.protocols.base import CacheOverride
from symloop.server.responses import json_response, while_connected
from symloop.server.routes.access import AsUser, SessionId, TheService, UserBody
from symloop.server.routes.shapes import Json, Offset, PageSize, SearchText
from symloop.server.stored_sessions import paused_request
from symloop.session import Session, Step, decode
from symloop.session.history import transcript
from symloop.store import SessionInfo, SessionKey, Store

router = APIRouter(prefix="/api/sessions")


class Decisions(CacheOverride):
    """A user's answers to waiting approvals."""

    decisions: Annotated[dict[str, bool | str], Field(min_length=1)]
    """By the approval's id: yes, no, or a reason for saying no."""
    system: str | list[str] | None = None
    """Replaces the system text of the request that was paused."""


@router.get("")
async def list_sessions(
    user: AsUser,
    service: TheService,
    q: SearchText = "",
    sort: Literal["recent", "cost"] = "recent",
    waiting: bool = False,
    limit: PageSize = 50,
    offset: Offset = 0,
) -> Json:
    """A page of the user's sessions. `q` searches ids and titles, and `waiting` keeps those that need an approval."""
    order: Literal["updated", "cost"] = "cost" if sort == "cost" else "updated"
    found, total = await service.store.find_sessions(
        user.id, text=q, order=order, waiting_only=waiting, limit=limit, offset=offset
    )
    return {"sessions": list(map(_summary, found)), "total": total, "has_more": offset + limit < total}


@router.get("/{session_id:path}")
async def read_session(session_id: SessionId, user: AsUser, service: TheService, unless_version: str = "") -> Response:
    """A session's messages, model calls and waiting approvals; or a 204 if it still has the version given."""
    info = await _find(service.store, user.id, session_id)
    if _version(info) == unless_version:
        return Response(status_code=204)
    with service.in_flight.request(user.id) as count_bytes:
        count_bytes(min(info.size_bytes, MAX_PROMPT_BYTES))
        records = await service.store.read_session(info.key) or []
        return await asyncio.to_thread(lambda: json_response(_details(info, records)))


@router.delete("/{session_id:path}")
async def delete_session(session_id: SessionId, user: AsUser, service: TheService) -> Response:
    """Delete a session. What it cost stays in the ledger."""
    await Sessions(service.store).delete(session_id, user=user.id)
    return Response(status_code=204)


@router.post("/{session_id:path}/approvals")
async def decide(session_id: SessionId, request: Request, raw: UserBody, user: AsUser, service: TheService) -> Json:
    """Answer waiting approvals, and continue the run as its client had set it up."""
    body = parse_body(Decisions, raw)
    paused = await paused_request(service.store, await _find(service.store, user.id, session_id))
    resumed = replace(
        paused, cache=paused.cache if body.cache == CachePolicy() else body.cache, approvals=body.decisions
    )
    if body.system is not None:
        resumed = replace(resumed, system=(body.system,) if isinstance(body.system, str) else tuple(body.system))
    reply = await while_connected(service.start(resumed, user=user, session_id=session_id), request.receive)
    return {"text": reply.text, "usage": reply.result.usage.counts(), **reply.details()}


async def _find(store: Store, user: str, session_id: str) -> SessionInfo:
    if info := await store.session_info(SessionKey(user, session_id)):
        return info
    raise Problem(404, "You have no such session.")


def _summary(info: SessionInfo) -> Json:
    fields = ("agent", "title", "created_at", "updated_at", "size_bytes", "is_waiting")
    return {"id": info.key.id, "cost_usd": usd_text(info.cost_pico)} | {name: getattr(info, name) for name in fields}


def _version(info: SessionInfo) -> str:
    return f"{info.uid}-{info.length}"


def _details(info: SessionInfo, records: list[bytes]) -> Json:
    session = Session(info.key.id, info.key.owner)
    session.extend(map(decode, records))
    messages = []
    for exchange in split_exchanges(transcript(session.log)):
        messages.append({"role": "user", "text": "\n\n".join(map(_shown, exchange.prompt))})
        messages += [{"role": "assistant", "text": "\n\n".join(exchange.said)}] if exchange.said else []
    return _summary(info) | {
        "version": _version(info),
        "cost_usd": usd_text(session.pico),
        "messages": messages,
        "steps": list(map(_step, session.steps)),
        "approvals": describe_approvals(session.approvals),
    }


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
