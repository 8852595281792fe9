"""Servers that speak Chat Completions in their own way."""

import pytest

from symloop import Budget, ConfigError, Prices, ProviderError
from symloop.events import ThinkingDelta
from symloop.providers import Anthropic, OpenAI, OpenAIChat, OpenRouter
from symloop.simulator import Call, Reply
from tests.kit import of_type
from tests.providers.kit import agent_over, agent_with, answering, ask, completion

FREE = Prices.per_million(input=0, output=0)


def call(arguments, **fields):
    return {"function": {"name": "lookup", "arguments": arguments}, **fields}


def stream_of(*deltas):
    ending = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": completion()["usage"]}
    return [*({"choices": [{"delta": delta}]} for delta in deltas), ending]


@pytest.fixture
def url(sim, monkeypatch):
    """A server on loopback, and an environment full of credentials for other places."""
    for name in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"):
        for maker in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{maker}_{name}", "secret")
            monkeypatch.setenv(f"{maker}_CUSTOM_HEADERS", "X-Gateway: secret\nauthorization: Bearer secret")
    with sim.serve() as url:
        yield url


@pytest.mark.parametrize("api_key", [None, "theirs"])
@pytest.mark.parametrize(
    ("kind", "path"), [(OpenAI, "/v1"), (OpenAIChat, "/v1"), (OpenRouter, "/api/v1"), (Anthropic, "")]
)
async def test_no_credential_from_the_environment_goes_to_a_base_url(sim, url, monkeypatch, kind, path, api_key):
    monkeypatch.setenv("OPENROUTER_API_KEY", "secret")
    await agent_with(kind("qwen3", base_url=url + path, api_key=api_key)).run("Hi")
    assert "secret" not in repr(sim.requests[0].headers)
    assert sim.requests[0].headers["authorization"] == f"Bearer {api_key or 'none'}"


async def test_openrouter_gets_its_own_key_and_nothing_of_openais(sim, url, monkeypatch):
    monkeypatch.setenv("OPENROUTER_BASE_URL", f"{url}/api/v1")
    monkeypatch.setenv("OPENROUTER_API_KEY", "routers")
    await agent_with("openrouter:anthropic/claude-sonnet-5.6").run("Hi")
    assert "secret" not in repr(sim.requests[0].headers)
    assert sim.requests[0].headers["authorization"] == "Bearer routers"


async def test_a_local_server_named_in_the_environment_needs_no_key(served, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert (await agent_with("openai-chat:qwen3").run("Hi")).outcome == "done"


@pytest.mark.parametrize(("kind", "prefix"), [(OpenAI, "OPENAI"), (OpenRouter, "OPENROUTER")])
async def test_a_missing_key_is_named_before_a_client_is_made(monkeypatch, kind, prefix):
    monkeypatch.delenv(f"{prefix}_BASE_URL")
    with pytest.raises(ProviderError, match=f"Set {prefix}_API_KEY"):
        await kind("gpt-6.2-sol").prepare()


def test_settings_that_cannot_work_are_refused(sim):
    for settings, complaint in (
        ({"base_url": "localhost:8080"}, "must start with http"),
        ({"api_key": "key\nmore"}, "no spaces or line breaks"),
        ({"prices": 0}, "Prices.per_million"),
        ({"client": sim.anthropic()}, "openai SDK's async clients"),
        ({"client": sim.openai(), "api_key": "key"}, "either the client"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            OpenAIChat("qwen3", **settings)


async def test_a_price_of_zero_is_a_price_and_none_is_not(sim):
    result = await agent_with(OpenAIChat("qwen3", sim.openai(), prices=FREE)).run("Hi", budget=Budget(usd="0.01"))
    assert (result.outcome, result.cost) == ("done", 0)
    assert (await agent_over(sim, "openai-chat", "qwen3").run("Hi")).cost is None
    with pytest.raises(ConfigError, match="price"):
        await agent_over(sim, "openai-chat", "qwen3").run("Hi", budget=Budget(usd=1))


async def test_the_hold_covers_reasoning_that_xai_leaves_out_of_the_output_limit():
    reply = completion(content="Hi") | {"usage": {"prompt_tokens": 50, "completion_tokens": 5, "total_tokens": 40_055}}
    client, bodies = answering(reply)
    model = OpenAIChat("grok-4.3", client.with_options(base_url="https://api.x.ai/v1"))
    agent = agent_with(model, max_output_tokens=100)
    assert (await agent.run("Hi", budget=Budget(usd="0.05"))).outcome == "budget_exhausted"
    assert not bodies
    assert 0.05 < (await agent.run("Hi", budget=Budget(usd="0.50"))).cost < 0.5


async def test_only_what_every_server_knows_is_sent(sim):
    await agent_over(sim, "openai-chat", "qwen3", instructions=["One.", "Two."], tools=[], cache_namespace="t").run(
        "Hi"
    )
    messages = [{"role": "system", "content": "One.\n\nTwo."}, {"role": "user", "content": "Hi"}]
    assert sim.requests[0].body == {"model": "qwen3", "messages": messages, "max_tokens": 16_000}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("model_id", "echo"), [("deepseek-v4-flash", b'"reasoning_content":"Hm, seven."'), ("gemini-3-pro", b"signature")]
)
async def test_what_a_server_wants_echoed_comes_back_and_its_thinking_is_counted(sim, model_id, echo, streamed):
    sim.script = [Reply(calls=[Call("lookup", {"order": 7})], thinking="Hm, seven."), "Done."]
    result = await ask(agent_over(sim, "openai-chat", model_id), "Hi", streamed=streamed)
    assert (result.output, result.usage.total_tokens) == ("Done.", sim.billed_tokens)
    assert echo in sim.requests[1].raw
    assert b"skip_" not in sim.requests[1].raw


@pytest.mark.parametrize("ids", [{}, {"id": ""}, {"id": "call_0"}])
async def test_missing_and_repeated_call_ids_are_made_distinct(ids):
    calling = completion(tool_calls=[call('{"order":1}', **ids), call({"order": 2}, **ids)])
    client, bodies = answering(calling, calling, completion(content="Done."))
    await agent_with(OpenAIChat("qwen3", client)).run("Hi")
    messages = bodies[2]["messages"]
    asked = [made["id"] for message in messages for made in message.get("tool_calls", ())]
    results = {message["tool_call_id"]: message["content"][:7] for message in messages if message["role"] == "tool"}
    assert [results[call_id] for call_id in asked] == ["Order 1", "Order 2"] * 2
    assert len(results) == 4


async def test_a_servers_own_form_of_id_goes_back_untouched():
    client, bodies = answering(completion(tool_calls=[call("{}", id="functions.lookup:0")]), completion(content="Ok."))
    await agent_with(OpenAIChat("kimi-k3", client)).run("Hi")
    assert bodies[1]["messages"][-1]["tool_call_id"] == "functions.lookup:0"


@pytest.mark.parametrize(
    "deltas",
    [
        [call('{"order":1}'), call('{"order":2}')],
        [call('{"order":1}', index=0, id="a"), call('{"order":2}', index=0, id="b")],
        [call('{"order":1}', index=0, id="a"), call('{"order":2}', index=0, id="a")],
        [call('{"order"', index=0, id="a"), call(":1}", index=0, id="a"), call('{"order":2}', index=1, id="b")],
        [
            *(call('{"order"', index=index, id=f"c{index}") for index in (0, 1)),
            *({"index": index, "function": {"arguments": f":{index + 1}}}"}} for index in (0, 1)),
        ],
    ],
    ids=["no index", "one index", "one id", "name repeated", "interleaved"],
)
async def test_streamed_calls_are_told_apart(deltas):
    client, bodies = answering(stream_of(*({"tool_calls": [delta]} for delta in deltas)), stream_of({"content": "Ok."}))
    await ask(agent_with(OpenAIChat("qwen3", client)), "Hi", streamed=True)
    assert [message["content"][:7] for message in bodies[1]["messages"][3:]] == ["Order 1", "Order 2"]


@pytest.mark.parametrize("protocol", ["openai", "openai-chat", "openrouter"])
async def test_broken_arguments_are_reported_to_the_model_and_never_sent_back(sim, protocol):
    sim.script = [Call("lookup", '{"order": 7,,'), "Sorry."]
    assert (await agent_over(sim, protocol).run("Hi")).output == "Sorry."
    assert "Invalid" in sim.requests[1].results[0]
    assert b'"arguments":"{}"' in sim.requests[1].raw


async def test_reasoning_sent_under_two_names_is_shown_once():
    thoughts = [{"reasoning": word, "reasoning_content": word} for word in ("Let ", "me.")]
    client, _ = answering(stream_of(*thoughts, {"content": "Ok."}))
    events = [event async for event in agent_with(OpenAIChat("qwen3", client)).stream("Hi")]
    assert [event.text for event in of_type(events, ThinkingDelta)] == ["Let ", "me."]


async def test_a_refusal_field_is_a_refusal():
    client, _ = answering(completion(content=None, refusal="No."))
    assert (await agent_with(OpenAIChat("gpt-4o", client)).run("Hi")).outcome == "refused"


async def test_a_stream_without_usage_is_used_and_stays_charged():
    client, _ = answering([{"choices": [{"delta": {"content": "Ok."}, "finish_reason": "stop"}]}])
    result = await ask(agent_with(OpenAIChat("gpt-4o", client)), "Hi", streamed=True)
    assert (result.output, result.cost) == ("Ok.", 0)
    assert result.uncertain_cost > 0


async def test_a_server_that_answers_a_stream_request_whole_is_understood():
    client, _ = answering(completion(content="Ok."))
    assert (await ask(agent_with(OpenAIChat("local", client)), "Hi", streamed=True)).output == "Ok."
