"""Every route, found in the application's own table, against callers who should get nothing from it."""

import pytest
from fastapi.routing import iter_route_contexts

from symloop.simulator import Call
from tests.server.kit import ADMIN, SETTINGS, as_user, asking, in_process, token_of

PUBLIC = {"GET /", "GET /page/{name}", "GET /api/about", "GET /healthz", "GET /readyz"}
FOR_THE_ADMIN = {
    "GET /api/settings/prompt-caching",
    "PUT /api/settings/prompt-caching",
    "GET /api/budgets",
    "PUT /api/budgets/{name:path}",
    "GET /api/holds",
    "POST /api/holds/{hold_id}/reconcile",
    "GET /api/activity",
    "GET /metrics",
    "DELETE /api/budgets/{name:path}",
    "GET /api/limits",
    "GET /api/overview",
    "GET /api/uncertain",
    "POST /api/uncertain/reconcile",
    "GET /api/users",
    "GET /api/users/details",
    "DELETE /api/users/tokens",
    "DELETE /api/users/revocation",
    "DELETE /api/users/data",
}
# In the order in which they are tried, each with a body that would work for the session's owner.
FOR_USERS = {
    "GET /v1/models": None,
    "GET /api/user/settings": None,
    "GET /api/user/budgets": None,
    "GET /api/sessions": None,
    "GET /api/sessions/{session_id:path}": None,
    "GET /api/sessions/{session_id:path}/prompt-caching": None,
    "PUT /api/sessions/{session_id:path}/prompt-caching": {"enabled": True},
    "POST /api/sessions/{session_id:path}/approvals": lambda approval: {"decisions": {approval: True}},
    "DELETE /api/sessions/{session_id:path}": None,
    "PUT /api/user/settings": {"enabled": False},
    "POST /v1/messages": asking("Hello", model="shop", prompt_caching_enabled=False),
    "POST /v1/chat/completions": asking("Hello", model="shop", prompt_caching_enabled=False),
}
OWNER = ("ann", "acme")
CHANGES_EACH_TIME = ("id", "created")


def routes_of(site):
    return {f"{method} {route.path}" for route in iter_route_contexts(site.app.routes) for method in route.methods}


async def call(site, route, headers, approval="", content=None):
    method, path = route.split()
    path = (
        path.replace("{name:path}", "user-daily")
        .replace(":path", "")
        .format(session_id="talk", hold_id="1", name="main.js")
    )
    body = FOR_USERS.get(route)
    body = body(approval) if callable(body) else body
    return await site.request(method, path, json=body, content=content, headers=headers | {"x-session-id": "talk"})


async def test_every_route_is_in_one_of_the_three_lists(site):
    assert routes_of(site) == PUBLIC | FOR_THE_ADMIN | FOR_USERS.keys()


async def test_only_the_public_routes_answer_without_their_credential(site, sim):
    token, key = token_of("ann"), ADMIN["x-admin-key"]
    for route in routes_of(site):
        if route in PUBLIC:
            assert (await call(site, route, {})).status_code == 200
            continue
        if route in FOR_THE_ADMIN:
            status, wrong = (
                403,
                [{"x-admin-key": key[:-1]}, {"x-admin-key": b"\xff"}, {"x-admin-key": token}, as_user()],
            )
        else:
            status, wrong = 401, [{"x-api-key": token[:-3]}, {"x-api-key": b"\xff"}, {"x-api-key": key}, ADMIN]
        for headers in ({}, *wrong):
            response = await call(site, route, headers | {"content-type": "application/json"}, content=b"{")
            assert response.status_code == status, (route, headers)
    assert sim.requests == []


@pytest.mark.parametrize(
    "other", [("bob", "acme"), ("ann", "globex"), ("ann", None), ("acme/ann", None), ("an", "acme")], ids=str
)
async def test_no_route_lets_another_user_read_change_or_detect_anything(sim, other):
    async def walk(site, routes, who, approval=""):
        seen = {}
        for route in routes:
            response = await call(site, route, as_user(*who), approval)
            body = response.json() if response.content else {}
            seen[route] = response.status_code, {name: body[name] for name in body.keys() - set(CHANGES_EACH_TIME)}
        return seen

    async with in_process(sim) as empty:
        alone = await walk(empty, FOR_USERS, other, "1")
    assert alone["GET /api/sessions/{session_id:path}/prompt-caching"] == (204, {})

    async with in_process(sim) as site:
        sim.script = [Call("refund", {"order": 7})]
        reply = await site.ask("A private matter", model="shop", session="talk", user=OWNER[0], tenant=OWNER[1])
        approval = reply.json()["symloop"]["approvals"][0]["id"]
        await site.put(SETTINGS, json={"enabled": True, "ttl": "1h"}, headers=as_user(*OWNER))
        await site.put("/api/sessions/talk/prompt-caching", json={"enabled": False}, headers=as_user(*OWNER))
        await site.put("/api/budgets/user-daily", json={"usd": 7, "user": "acme/ann"}, headers=ADMIN)
        reads = [route for route in FOR_USERS if route.startswith("GET")]
        before = await walk(site, reads, OWNER)
        assert {status for status, _ in before.values()} == {200}

        sim.requests.clear()
        assert await walk(site, FOR_USERS, other, approval) == alone
        assert not any(b"private" in request.raw for request in sim.requests)
        assert await walk(site, reads, OWNER) == before
        assert {status for status, _ in (await walk(site, FOR_USERS, OWNER, approval)).values()} == {200, 204}
