"""The example backend, driven over loopback as a browser would."""

import asyncio
import importlib
import json
import socket
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
import uvicorn

from symloop import Context, Session, tool
from symloop.providers import Anthropic
from symloop.runtime import finish_tool_calls
from symloop.store import open_store
from tests.kit import MODEL_ID


@pytest.fixture
async def backend(sim, sqlite, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("support_backend")
    state = SimpleNamespace(refunds=[], began=asyncio.Event(), may_end=asyncio.Event(), ended=asyncio.Event())

    class Watched(example.Support):
        @tool(approval=True)
        async def refund(self, context: Context, order: int) -> str:
            state.began.set()
            await state.may_end.wait()
            state.refunds.append((context.user, order))
            return "It is refunded."

    def watch(event):
        if type(event).__name__ == "RunFailed":
            state.ended.set()

    sim.script = example.script
    agent = Watched(model=Anthropic(MODEL_ID, sim.anthropic()), store=sqlite, clock=sim.clock, subscribers=[watch])
    state.database = sqlite3.connect(":memory:")
    server = uvicorn.Server(uvicorn.Config(example.create_app(agent, state.database), log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}") as state.http:
            yield state
        server.should_exit = True
        await serving
    state.database.close()


async def turn(backend, user="ann", **body):
    response = await backend.http.post("/chats/1", json=body, headers={"authorization": f"Bearer {user}"})
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]


async def test_the_answer_streams_and_a_turn_six_minutes_later_reads_its_cache(backend, sim):
    events = await turn(backend, text="Hello")
    answer, partial = events[-1]["result"]["output"], [e["value"] for e in events if e["type"] == "partial_output"]
    assert answer == {"text": "That is done. Is there anything else?", "needs_a_person": False}
    assert len(partial) > 1
    assert all(answer["text"].startswith(each["text"]) for each in partial)
    await sim.clock.sleep(360)
    result = (await turn(backend, text="And now?"))[-1]["result"]
    assert (result["usage"]["cache_read_tokens"], result["misses"]) == (sim.requests[0].write_tokens, [])
    (history,) = backend.database.execute("SELECT history FROM chats").fetchone()
    assert Session.from_json(history).cost == sim.bill


async def test_each_tenant_has_its_own_instructions_and_monthly_budget(backend, sim, sqlite):
    await turn(backend, text="Hello")
    await open_store(sqlite).set_limit("tenant-monthly", usd=sim.bill * 3)
    assert (await turn(backend, "bo", text="Hej"))[-1]["result"]["outcome"] == "done"
    assert [request.body["system"][-1]["text"][-8:] for request in sim.requests] == ["English.", "Swedish."]
    spent = {row.value: row.spent.usd for row in await open_store(sqlite).spend(by="tenant")}
    assert spent == {"acme": sim.requests[0].cost, "globex": sim.requests[1].cost}
    await open_store(sqlite).set_limit("tenant-monthly", usd=spent["acme"])
    refused = (await turn(backend, text="More"))[-1]["result"]
    assert refused["outcome"] == "budget_exhausted"
    assert "acme" in refused["budget_refusal"]


async def test_an_approved_refund_outlives_a_closed_browser_and_a_double_click(backend, sim):
    (approval,) = (await turn(backend, text="Refund order 7"))[-1]["result"]["approvals"]
    assert approval["call"]["arguments"] == {"order": 7}
    browser = asyncio.create_task(turn(backend, approvals={approval["id"]: True}))
    await backend.began.wait()
    browser.cancel()
    await backend.ended.wait()
    assert (await turn(backend, approvals={approval["id"]: True}))[-1]["error"] == "SessionError"
    backend.may_end.set()
    await finish_tool_calls()
    assert (await turn(backend))[-1]["result"]["outcome"] == "done"
    assert (backend.refunds, sim.requests[-1].results) == ([("ann", 7)], ["It is refunded."])
    assert "English" in sim.requests[-1].body["system"][-1]["text"]
