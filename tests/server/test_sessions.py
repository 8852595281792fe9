"""Conversations with an X-Session-Id and without, and approvals."""

import asyncio
from decimal import Decimal
from importlib import import_module

import pytest

from symloop import CachePolicy
from symloop.simulator import Call, Fault, Reply
from tests.kit import assert_each_reads_the_last, looks_up, unmarked
from tests.server.kit import ADMIN, ORDER_TOOL, as_user, asking, in_process, on, result_for
from tests.server.served import Shop


async def shown(site, session="talk"):
    return (await site.get(f"/api/sessions/{session}", headers=as_user())).json()


async def texts(site):
    return [message["text"] for message in (await shown(site))["messages"]]


@pytest.mark.parametrize(("session", "sends_history"), [("talk", True), ("talk", False), (None, True)])
async def test_later_turns_keep_the_servers_tool_calls_and_read_the_cache(site, sim, session, sends_history):
    sim.script, history = looks_up(1), []
    for question in ("One?", "Two?", "Two?"):
        response = await site.ask(*history, question, model="shop", session=session)
        assert response.json()["content"] == [{"type": "text", "text": "All shipped."}]
        history += [question, "All shipped."] if sends_history else []
    assert [request.step for request in sim.requests] == list(range(6))
    assert_each_reads_the_last(sim.requests)


async def test_a_conversation_without_an_id_is_not_stored_and_can_branch(site, sim):
    sim.script = [Reply("A.", thinking="Private thoughts."), "B.", "C."]
    assert "Private" not in (await site.ask("One?")).text
    await site.ask("One?", "A.", "Two?")
    await site.ask("One?", [{"type": "thinking", "thinking": "?", "signature": "?"}, *text("A.")], "Three?")
    assert [message["content"] for message in unmarked(sim.requests[2])] == [text("One?"), text("A."), text("Three?")]
    assert (await site.get("/api/sessions", headers=as_user())).json()["sessions"] == []


async def test_a_failed_request_without_an_id_loses_nothing_that_the_client_never_saw(site, sim):
    sim.script = [Call("lookup", {"order": 7}), "A.", Fault.status(529), "B."]
    await site.ask("One?", model="shop")
    assert [(await site.ask("One?", "A.", "Two?", model="shop")).status_code for _ in range(2)] == [503, 200]
    assert unmarked(sim.requests[3]) == unmarked(sim.requests[2])
    assert_each_reads_the_last([sim.requests[1], sim.requests[3]])


@pytest.mark.parametrize("session", ["talk", None])
async def test_a_conversation_may_open_with_the_assistants_greeting(site, sim, session):
    sim.script, messages = ["A.", "B."], [{"role": "assistant", "content": "How can I help?"}]
    for question in ("One?", "Two?"):
        messages.append({"role": "user", "content": question})
        reply = (await site.ask(messages=messages, session=session)).raise_for_status().json()
        messages.append({"role": "assistant", "content": reply["content"]})
    said = [message["content"] for message in unmarked(sim.requests[1])[1:]]
    assert said == [text(each) for each in ("How can I help?", "One?", "A.", "Two?")]
    assert_each_reads_the_last(sim.requests)


def text(words):
    return [{"type": "text", "text": words}]


async def test_messages_that_do_not_extend_the_history_are_refused(site, sim):
    sim.script = ["A.", "B."]
    await site.ask("One?", session="talk")
    await site.ask("Two?", session="talk")
    for contents in (
        ["Edited?", "A.", "Two?", "B.", "Three?"],
        ["One?", "Edited.", "Two?", "B.", "Three?"],
        ["One?", "A.", "Three?"],
        ["Two?", "B.", "Three?"],
        ["One?", "A.", "Two?", "B.", "Three?", "C.", "Four?"],
    ):
        response = await site.ask(*contents, session="talk")
        assert (response.status_code, response.headers["x-should-retry"]) == (409, "false"), contents
    assert (await site.ask("Three?", session="talk", model="shop")).status_code == 409
    assert await texts(site) == ["One?", "A.", "Two?", "B."]


async def test_of_two_requests_that_extend_the_same_history_one_is_refused(site, sim):
    sim.script = ["A."]
    await site.ask("One?", session="talk")
    both = await asyncio.gather(*(site.ask("One?", "A.", each, session="talk") for each in ("Two?", "Three?")))
    assert sorted(response.status_code for response in both) == [200, 409]


async def test_a_double_submit_with_no_history_runs_once(site, sim):
    both = await asyncio.gather(*(site.ask("Refund it.", session="talk") for _ in range(2)))
    assert sorted(response.status_code for response in both) == [200, 409]
    headers = as_user(session="talk") | {"idempotency-key": "click-1"}
    first, again = [await site.post("/v1/messages", json=asking("Refund it."), headers=headers) for _ in range(2)]
    assert first.json()["content"] == again.json()["content"] and len(sim.requests) == 2


async def test_a_new_session_takes_the_clients_history(site, sim):
    call = {"type": "tool_use", "id": "call_1", "name": "order", "input": {"id": 7}}
    sim.script = ["B."]
    await site.ask("One?", [*text("A."), call], result_for(call, "Gone."), session="talk", tools=[ORDER_TOOL])
    assert sim.requests[0].results == ["Gone."]
    assert await texts(site) == ["One?", "A.\n\nB."]
    for result, status in (("Edited.", 409), ("Gone.", 200)):
        contents = "One?", [*text("A."), call], result_for(call, result), "B.", "Two?"
        assert (await site.ask(*contents, session="talk", tools=[ORDER_TOOL])).status_code == status


@pytest.mark.parametrize("sends_history", [True, False])
async def test_a_clients_tool_results_continue_a_stored_session(site, sim, sends_history):
    sim.script = [Call("order", {"id": 7}), Fault.status(500), "Done."]
    calls = (await site.ask("One?", session="talk", tools=[ORDER_TOOL])).json()["content"]
    contents = [*(["One?", calls] if sends_history else []), result_for(calls[0])]
    tries = [await site.ask(*contents, session="talk", tools=[ORDER_TOOL]) for _ in range(2)]
    assert [response.status_code for response in tries] == [502, 200]
    assert_each_reads_the_last([sim.requests[0], sim.requests[2]])


async def test_repeating_a_failed_request_goes_on_where_it_stopped(site, sim):
    sim.script = [Call("lookup", {"order": 7}), Fault.status(500), "Done."]
    assert (await site.ask("One?", model="shop", session="talk")).status_code == 502
    assert (await site.ask("One?", model="shop", session="talk")).status_code == 200
    assert unmarked(sim.requests[2]) == unmarked(sim.requests[1])
    assert await texts(site) == ["One?", "Done."]


async def test_a_client_can_send_the_history_that_a_summary_has_replaced(sim):
    sim.script, history = lambda request: "Noted. " * 200, []
    async with in_process(sim, on(sim, Shop, compact_at_tokens=3000)) as site:
        for turn in range(6):
            reply = (await site.ask(*history, f"Turn {turn}", model="shop", session="talk")).raise_for_status().json()
            history += [f"Turn {turn}", reply["content"][0]["text"]]
        assert "summary" in [step["purpose"] for step in (await shown(site))["steps"]]
        assert await texts(site) == history


@pytest.mark.parametrize("session", ["talk", None])
@pytest.mark.parametrize(("decision", "result"), [(True, "Order 7 is refunded."), ("Too late.", "Too late.")])
async def test_an_approval_is_decided_once(site, sim, session, decision, result):
    sim.script = [Call("refund", {"order": 7}), "Done."]
    details = (await site.ask("Refund it.", model="shop", session=session)).json()["symloop"]
    (approval,) = details["approvals"]
    assert (details["outcome"], approval["tool"], approval["arguments"]) == (
        "awaiting_approval",
        "refund",
        {"order": 7},
    )
    assert (await shown(site, details["session"]))["approvals"] == [approval]
    path, body = f"/api/sessions/{details['session']}/approvals", {"decisions": {approval["id"]: decision}}
    assert (await site.post(path, json=body, headers=as_user())).json()["text"] == "Done."
    assert sim.requests[1].results[0].endswith(result)
    assert_each_reads_the_last(sim.requests)
    assert (await site.post(path, json=body, headers=as_user())).status_code == 409


async def test_only_a_users_latest_sessions_are_kept_warm(sim, monkeypatch):
    monkeypatch.setattr(import_module("symloop.conversation.open_sessions"), "MAX_OPEN_PER_USER", 2)
    async with in_process(sim, on(sim, Shop, cache=CachePolicy("ladder", keep_alive=True))) as site:
        for name in ("a", "b", "a", "c"):
            await site.ask(name, model="shop", session=name)
        await sim.clock.sleep(300)
    await sim.clock.sleep(3600)
    assert sorted(request.prompt for request in sim.requests[4:]) == ["a", "c"]


async def test_sessions_are_listed_read_and_deleted(site, sim):
    for name in ("old", "talk"):
        await site.ask("One?", session=name)
    page = (await site.get("/api/sessions?limit=1", headers=as_user())).json()
    assert ([each["id"] for each in page["sessions"]], page["has_more"]) == (["talk"], True)
    session = await shown(site)
    assert Decimal(session["cost_usd"]) == sim.requests[1].cost
    assert [step["usage"]["cache_read_tokens"] for step in session["steps"]] == [sim.requests[1].read_tokens]
    await site.put("/api/sessions/talk/prompt-caching", json={"enabled": False}, headers=as_user())
    assert (await site.delete("/api/sessions/talk", headers=as_user())).status_code == 204
    assert (await site.get("/api/sessions/talk", headers=as_user())).status_code == 404
    reply = (await site.ask("Two?", session="talk")).json()
    assert (sim.requests[2].step, reply["symloop"]["prompt_caching"]["enabled"]) == (0, True)


async def test_a_session_goes_on_once_the_admin_raises_the_limit(site, sim):
    for usd, status in (("0", 402), ("1", 200)):
        await site.put("/api/budgets/user-daily", json={"usd": usd, "user": "ann"}, headers=ADMIN)
        assert (await site.ask("One?", session="talk")).status_code == status
    assert (await texts(site))[:-1] == ["One?"]
