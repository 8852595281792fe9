"""The simulator refuses what the providers refuse, and its switches work both ways."""

import base64

import pytest

from symloop.simulator import Reply, Simulator
from tests.providers.kit import png

HEADERS = {"authorization": "Bearer key", "anthropic-version": "2026-10-21"}
HI = {"role": "user", "content": "Hi"}
OPEN_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": "{}"}}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "ok"}
LONG = {"type": "text", "text": "word " * 600, "cache_control": {"type": "ephemeral"}}


def claude(*messages, **fields):
    return "/v1/messages", {"model": "claude-sonnet-5-6", "max_tokens": 99, "messages": messages or [HI], **fields}


def chat(model, *messages, **fields):
    return "/v1/chat/completions", {"model": model, "messages": messages or [HI], **fields}


def said(*blocks, role="assistant"):
    return {"role": role, "content": blocks}


def image(width):
    return {"type": "image", "source": {"type": "base64", "data": base64.b64encode(png(width, 8)).decode()}}


def claudes_tool(**properties):
    return {"name": "f", "input_schema": {"type": "object", "properties": properties}}


def function(**properties):
    return {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}


async def post(sim, request):
    return await sim.http_client().post(request[0], json=request[1], headers=HEADERS)


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        (claude(HI, said(OPEN_CALL), HI), "without a corresponding `web_search_tool_result`"),
        (claude(HI, said(OPEN_CALL), tools=[{"type": "web_search_20260209"}]), "container_id is required"),
        (claude(HI, said({"type": "text", "text": "\n"}), HI), "non-whitespace"),
        (claude(said(image(2001), *[image(8)] * 20, role="user")), "messages.0.content.0"),
        (claude(said(image(8001), role="user")), "8000 pixels"),
        (claude(tools=[claudes_tool(**{"$filter": {}})]), "Property keys should match"),
        (claude(tools=[claudes_tool() | {"strict": True}]), "additionalProperties"),
        (claude(tools=[claudes_tool() | {"defer_loading": True}]), "All tools cannot be deferred"),
        (claude(HI, said({"type": "tool_removal", "tool": {"name": "f"}}, role="system")), "need the beta"),
        (claude(workspace_id="w"), "workspace_id: Extra inputs"),
        (chat("gpt-4.1", tools=[function(to={"type": "array"})]), "array schema missing items"),
        (chat("gpt-6.1-sol", tools=[function()]), "Use /v1/responses"),
        (chat("gpt-6.2-sol", reasoning_effort="none"), "does not support 'none'"),
        (chat("mistral-small", HI, {"role": "assistant", "tool_calls": [CALL]}, RESULT, HI), "after role 'tool'"),
    ],
)
async def test_a_request_that_the_provider_refuses_is_refused(request_, complaint):
    response = await post(Simulator(), request_)
    assert response.status_code == 400
    assert complaint in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("switches", "reads"),
    [({}, True), ({"min_cache_tokens": 1000}, False), ({"lookback": 2}, False), ({"lookback": 3}, True)],
)
async def test_the_minimum_and_the_lookback_can_be_switched(switches, reads):
    sim = Simulator(**switches)
    await post(sim, claude(said(LONG, role="user")))
    await post(sim, claude(said({**LONG, "cache_control": None}, {"type": "text", "text": "And"}, LONG, role="user")))
    assert (sim.requests[1].read_tokens > 0) == reads


@pytest.mark.parametrize(("accepts", "status"), [(True, 200), (False, 400)])
async def test_a_request_for_no_output_can_be_refused(accepts, status):
    assert (await post(Simulator(accepts_prewarm=accepts), claude(max_tokens=0))).status_code == status


async def test_a_content_filter_and_a_missing_token_count_can_be_played():
    sim = Simulator(filtered_words=["Hi"], counts_tokens=False)
    assert (await post(sim, chat("gpt-4.1"))).json()["error"]["code"] == "content_filter"
    assert "counting tokens" in (await post(sim, ("/v1/responses/input_tokens", {"input": "Yo"}))).text


async def test_false_usage_leaves_the_bill_true():
    honest, lying = Simulator(["Hello there."]), Simulator([Reply("Hello there.", usage_factors=(10, 0))])
    true, false = [(await post(sim, chat("gpt-4.1"))).json()["usage"] for sim in (honest, lying)]
    assert (false["prompt_tokens"], false["completion_tokens"]) == (10 * true["prompt_tokens"], 0)
    assert lying.bill == honest.bill


async def test_a_stored_response_is_billed_as_the_history_that_it_stands_for():
    sim = Simulator()
    create = sim.openai().responses.create
    first = await create(model="gpt-4.1", input="word " * 100)
    await create(model="gpt-4.1", input="More", previous_response_id=first.id)
    reference = {"type": "item_reference", "id": first.output[0].id}
    await create(model="gpt-4.1", input=[{**HI, "content": "word " * 100}, reference, {**HI, "content": "More"}])
    assert sim.requests[0].input_tokens < sim.requests[1].input_tokens == sim.requests[2].input_tokens
    unstored = await create(model="gpt-4.1", input="Hi", store=False)
    body = {"model": "gpt-4.1", "input": "More", "previous_response_id": unstored.id}
    assert "previous_response_not_found" in (await post(sim, ("/v1/responses", body))).text
