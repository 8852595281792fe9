"""What a request may ask for, and what becomes of it."""

import base64
import json

import pytest

from symloop import Budget
from symloop.providers import OpenAI
from symloop.simulator import Call, Fault, Reply
from tests.kit import LONG_INSTRUCTIONS
from tests.server.kit import ORDER_TOOL, as_user, in_process, on, result_for
from tests.server.served import Plain, Shop, Status

CHAT = "/v1/chat/completions"
REFUND = {"type": "tool_use", "id": "call_1", "name": "refund", "input": {"order": 7}}


async def test_the_clients_system_text_follows_the_agents(site, sim):
    await site.ask("Hello", system=[{"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}}])
    messages = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": "Hello"}]
    await site.ask(path=CHAT, messages=messages)
    texts = [[block["text"] for block in request.body["system"]] for request in sim.requests]
    assert texts == [[LONG_INSTRUCTIONS, "Be kind."]] * 2


async def test_max_tokens_can_only_lower_the_limit(site, sim):
    sim.script = ["Hi.", "word " * 100, "Hi."]
    await site.ask("Hello", max_tokens=50_000)
    assert (await site.ask("Hello", max_tokens=20)).json()["stop_reason"] == "max_tokens"
    await site.ask("Hello", path=CHAT, max_tokens=None, max_completion_tokens=30)
    assert [request.body["max_tokens"] for request in sim.requests] == [1000, 20, 30]


async def test_fields_that_tune_the_model_are_left_to_the_agent(site, sim):
    response = await site.ask("Hello", temperature=0, speed="fast", stop_sequences=[])
    assert response.headers["x-symloop-ignored"] == "speed, temperature"
    assert not {"speed", "temperature"} & sim.requests[0].body.keys()


async def test_images_reach_the_model_from_both_protocols(site, sim):
    data = base64.b64encode(b"GIF89a").decode()
    source = {"type": "base64", "media_type": "image/gif", "data": data}
    await site.ask([{"type": "image", "source": source}])
    await site.ask([{"type": "image_url", "image_url": {"url": f"data:image/gif;base64,{data}"}}], path=CHAT)
    assert [request.body["messages"][0]["content"][0]["source"] for request in sim.requests] == [source] * 2


async def test_bad_requests_get_a_reason_and_reach_no_provider(site, sim):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "?"}}
    for contents, fields, reason in [
        (["Hi"], {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "provider defines or runs"),
        (["Hi"], {"tools": [{"type": "web_search"}], "path": CHAT}, "provider defines or runs"),
        (["Hi"], {"web_search_options": {}, "path": CHAT}, "web_search_options"),
        (["Hi"], {"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        (["Hi"], {"tools": [ORDER_TOOL], "model": "shop"}, "tools of its own"),
        (["Hi"], {"tools": [ORDER_TOOL, ORDER_TOOL]}, "Two tools"),
        (["Hi"], {"tools": [ORDER_TOOL | {"name": "a b"}]}, "cannot name a tool"),
        (["Hi"], {"tools": [ORDER_TOOL], "tool_choice": {"type": "tool", "name": "other"}}, "no tool named"),
        (["Hi"], {"n": 2, "path": CHAT}, "n: "),
        (["Hi"], {"max_tokens": 0}, "max_tokens"),
        (["Hi"], {"prompt_caching_enabled": "no"}, "prompt_caching_enabled"),
        (["Hi"], {"prompt_caching_strategy": "os:system"}, "ladder"),
        (["Hi"], {"prompt_caching_ttl": "12h"}, "5m or 1h"),
        (["Hi"], {"session": "a/b"}, "X-Session-Id"),
        ([], {}, "last message"),
        ([" "], {}, "must not be empty"),
        (["Hi", "Well,"], {}, "last message"),
        ([7], {}, "messages.0.content"),
        ([[image]], {}, "messages.0.content.0"),
        ([[{"type": "image", "source": {"type": "url", "url": "http://server.invalid"}}]], {}, "base64"),
        ([result_for(REFUND)], {}, "need the calls before them"),
        (["Hi", [REFUND], "Go on"], {}, "needs one result"),
        (["Hi", [REFUND], result_for(REFUND)], {"model": "shop"}, "runs its tools on the server"),
        (["Hi", [REFUND], result_for(REFUND)], {"model": "shop", "session": "new"}, "runs its tools on the server"),
    ]:
        response = await site.ask(*contents, **fields)
        assert response.status_code == 400 and reason in response.json()["error"]["message"], (fields, response.text)
    for body in (b"", b"[]", b"{", b"\xff", b"[" * 5000, b'{"model": "plain", "messages": "\\ud800"}'):
        assert (await site.post("/v1/messages", content=body, headers=as_user())).status_code == 400
    assert sim.requests == []


async def test_a_refusal_and_a_step_limit_have_each_protocols_reason(sim):
    async with in_process(sim, on(sim, Shop, max_steps=1)) as site:
        sim.script = [Reply("I could", stop="refusal"), Call("lookup", {"order": 1})] * 2
        replies = [(await site.ask("Hi", model="shop")).json() for _ in range(2)]
        choices = [(await site.ask("Hi", model="shop", path=CHAT)).json()["choices"][0] for _ in range(2)]
    assert [(reply["stop_reason"], reply["content"]) for reply in replies] == [("refusal", []), ("max_tokens", [])]
    assert [choice["finish_reason"] for choice in choices] == ["content_filter", "length"]


async def test_a_typed_answer_is_json_text(sim):
    sim.script = [Call("final_answer", {"shipped": True})]
    async with in_process(sim, on(sim, Plain, output_type=Status)) as site:
        reply = (await site.ask("Has it shipped?")).json()
    assert (json.loads(reply["content"][0]["text"]), reply["stop_reason"]) == ({"shipped": True}, "end_turn")


async def test_a_retried_call_leaves_none_of_its_text_in_a_whole_reply(sim):
    sim.script = [Fault.cut("Half an ans"), "The answer."]
    async with in_process(sim, on(sim, Plain, max_attempts=2)) as site:
        assert (await site.ask("Hello")).json()["content"][0]["text"] == "The answer."


async def test_a_stream_says_that_it_is_alive_while_a_tool_runs(site, sim, tmp_path, monkeypatch):
    monkeypatch.setattr("symloop.server.responses.HEARTBEAT_S", 0)
    sim.script = [Call("wait_for", {"path": str(tmp_path)}), "Done."]
    assert ": waiting\n\n" in (await site.ask("Wait", model="shop", stream=True)).text


async def test_the_agents_own_budget_applies_too(sim):
    async with in_process(sim, on(sim, Plain, budget=Budget(tokens=10, per="run"))) as site:
        assert (await site.ask("Hello")).status_code == 402


@pytest.mark.parametrize("kind", ["provider", "bug"])
async def test_a_failure_quotes_nothing_to_the_client_or_the_log(sim, caplog, kind):
    class Broken(Plain):
        async def ask_model(self, run):
            raise ValueError(run.session.messages[0].text)

    sim.script = [Fault.status(401)]
    async with in_process(sim, on(sim, Broken if kind == "bug" else Plain)) as site:
        response = await site.ask("my secret")
    assert (response.status_code, response.headers["x-should-retry"]) == (500 if kind == "bug" else 502, "false")
    assert "_failed" in caplog.text
    assert not any(text in response.text + caplog.text for text in ("my secret", "Simulated error"))


async def test_tenants_get_their_own_cache_keys(sim):
    async with in_process(sim, on(sim, Plain, model=OpenAI("gpt-5.6", sim.openai()))) as site:
        for user, tenant in (("ann", "acme"), ("bob", "acme"), ("ann", "globex")):
            (await site.ask("Hello", user=user, tenant=tenant)).raise_for_status()
    ann, bob, other = (request.body["prompt_cache_key"] for request in sim.requests)
    assert ann == bob != other and "acme" not in ann
    assert [request.read_tokens > 0 for request in sim.requests] == [False, True, False]
