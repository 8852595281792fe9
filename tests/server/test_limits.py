"""No request, and no user, can take the server's memory or stall the others."""

import asyncio
import gc
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from symloop import ConfigError
from symloop.server import create_app, limits
from symloop.server.problems import Problem
from symloop.session import Session
from symloop.simulator import Call
from tests.server.kit import ADMIN, ORDER_TOOL, as_user, asking, in_process, on
from tests.server.served import Plain

TEXT = {"type": "text", "text": "a"}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"messages": [{"role": "user", "content": "a"}] * 10_001}, "10,001 messages"),
        ({"messages": [{"role": "user", "content": [TEXT] * 20_001}]}, "20,001 blocks"),
        ({"system": [TEXT] * 20_000}, "20,001 blocks"),
        ({"tools": [ORDER_TOOL] * 2001}, "2,001 tools"),
        ({"metadata": {"padding": [[]] * 200_000}}, "JSON values"),
    ],
    ids=["messages", "blocks", "system", "tools", "values"],
)
async def test_a_request_of_too_many_parts_is_refused_with_the_limit(site, sim, fields, reason):
    response = await site.ask("Hello", **fields)
    assert (response.status_code, sim.requests) == (413, []) and reason in response.text


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text('\\",[{a', max_size=30), min_size=1, max_size=20))
def test_punctuation_inside_strings_does_not_count_as_values(texts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_JSON_VALUES", 10)
        try:
            limits.check_json_values(json.dumps(texts).encode())
        except Problem:
            assert len(texts) > 10
        else:
            assert len(texts) <= 10


async def test_bytes_in_flight_are_limited_for_each_user_and_in_all(site, sim, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IN_FLIGHT_BYTES_PER_USER", 100_000)
    monkeypatch.setattr(limits, "MAX_IN_FLIGHT_BYTES", 150_000)
    sim.script = lambda request: "Done." if request.results else Call("wait_for", {"path": str(tmp_path / "go")})
    running = [asyncio.create_task(site.ask("Wait", model="shop", user=user, stream=True)) for user in ("ann", "bob")]
    while len(sim.requests) < 2:
        await asyncio.sleep(0.01)
    refused = [await site.ask("Hello", user=user) for user in ("ann", "cy")]
    assert [(each.status_code, each.headers["x-should-retry"]) for each in refused] == [(429, "true"), (503, "true")]
    (tmp_path / "go").touch()
    await asyncio.gather(*running)
    assert [(await site.ask(text, model="shop")).status_code for text in ("a " * 25_000, "Hello")] == [429, 200]


async def test_refused_requests_do_not_pile_up_in_memory(site, monkeypatch):
    monkeypatch.setattr(limits, "_COLLECT_AFTER_FAILED_BYTES", 2**21)
    await site.put("/api/budgets/user-daily", json={"usd": 0}, headers=ADMIN)
    for number in range(6):
        assert (await site.ask("word " * 200_000, user="refused", session=f"talk-{number}")).status_code == 402
    assert sum(type(each) is Session and each.user == "refused" for each in gc.get_objects()) <= 2


async def test_a_body_that_never_ends_is_given_up(site, monkeypatch):
    async def trickle():
        yield b"{"
        await asyncio.Event().wait()

    monkeypatch.setattr(limits, "UPLOAD_TIMEOUT_S", 0.01)
    assert (await site.post("/v1/messages", content=trickle(), headers=as_user())).status_code == 408


async def test_a_client_that_stops_reading_is_cut_off_and_its_session_goes_on(site, sim, monkeypatch):
    monkeypatch.setattr(limits, "STALLED_CLIENT_S", 0.01)
    sim.script = lambda request: "word " * 500
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(asking("One?", stream=True)).encode()})
    headers = [(name.encode(), value.encode()) for name, value in as_user(session="talk").items()]
    scope = {"type": "http", "method": "POST", "path": "/v1/messages", "query_string": b"", "headers": headers}
    await site.app(scope, incoming.get, lambda message: asyncio.Event().wait())
    assert (await site.ask("Two?", session="talk")).status_code == 200


async def test_only_the_allowed_origins_are_let_in_and_they_can_read_refusals(sim, site):
    async def allowed_for(site, origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key, x-session-id"}
        preflight = await site.options("/v1/messages", headers={"origin": origin, **asked})
        refusal = await site.post("/v1/messages", headers={"origin": origin})
        return [response.headers.get("access-control-allow-origin") for response in (preflight, refusal)]

    origin = "https://chat.example.com"
    assert await allowed_for(site, origin) == [None, None]
    async with in_process(sim, allow_origins=["HTTPS://Chat.example.com:443/"]) as open_site:
        assert await allowed_for(open_site, origin) == [origin, origin]
        assert await allowed_for(open_site, "https://other.example.com") == [None, None]
    for typed in ("chat.example.com", "localhost:5173", "https://example.com/chat", "https://*.example.com"):
        with pytest.raises(ConfigError, match="not an origin"):
            create_app([on(sim, Plain)], "memory", allow_origins=[typed])
