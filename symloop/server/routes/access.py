"""The dependencies that let a caller in, and read what they sent."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from typing import Annotated

from fastapi import Depends, Request

from symloop.server import limits
from symloop.server.credentials import User
from symloop.server.problems import Problem
from symloop.server.service import Service

# Such an id can be a part of a URL's path as it is.
_SESSION_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@=+~-]{0,255}")


async def the_service(request: Request) -> Service:
    """The service of the app that got the request."""
    service: Service = request.app.state.service
    return service


async def as_user(request: Request) -> User:
    """The user whose token the request carries, or a 401."""
    token = _bearer(request) or request.headers.get("x-api-key")
    if not token:
        raise Problem(401, "Send a token, as a Bearer or in x-api-key. `symloop token USER` makes one.")
    return await (await the_service(request)).authenticate(token)


async def as_admin(request: Request) -> None:
    """Raise a 403 unless the request carries the admin key."""
    await _check_admin(request, request.headers.get("x-admin-key", ""))


async def as_scraper(request: Request) -> None:
    """Like `as_admin`, but the key may be a Bearer, which is how Prometheus sends it."""
    await _check_admin(request, request.headers.get("x-admin-key") or _bearer(request))


def session_header(request: Request) -> str | None:
    """The request's X-Session-Id, if it has one."""
    session_id = request.headers.get("x-session-id")
    if session_id is not None and not _SESSION_ID.fullmatch(session_id):
        raise Problem(400, "X-Session-Id must be 1 to 256 ASCII letters, digits and ._:@=+~-, the first no sign.")
    return session_id


async def _check_admin(request: Request, key: str) -> None:
    if not (await the_service(request)).credentials.is_admin(key):
        raise Problem(403, "This needs the admin key, in X-Admin-Key.")


def _bearer(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


TheService = Annotated[Service, Depends(the_service)]
AsUser = Annotated[User, Depends(as_user)]
ADMIN_ONLY = [Depends(as_admin)]


async def user_body(request: Request, user: AsUser, service: TheService) -> AsyncIterator[bytes]:
    """The body of a user's request. It counts against the limits on bytes in flight until the response has ended."""
    with service.in_flight.request(user.id) as count_bytes:
        yield await _read_body(request, count_bytes)


async def _read_body(request: Request, count_bytes: Callable[[int], None]) -> bytes:
    chunks = []
    try:
        async with asyncio.timeout(limits.UPLOAD_TIMEOUT_S):
            async for chunk in request.stream():
                count_bytes(len(chunk))
                chunks.append(chunk)
    except TimeoutError:
        raise Problem(408, f"The body did not arrive within {limits.UPLOAD_TIMEOUT_S:g} s.", retry=True) from None
    return b"".join(chunks)


async def session_in_url(session_id: str, id: str | None = None) -> str:
    """The session that the path names, or else `?id=`, which can also carry an id such as ".." that no path can."""
    return id or session_id


UserBody = Annotated[bytes, Depends(user_body)]
SessionId = Annotated[str, Depends(session_in_url)]
