"""What a client sends reaches the model whole, or the client is told that it does not."""

import anthropic
import openai
import pytest
from pydantic import BaseModel, Field

from symloop.providers import OpenAI, OpenAIChat
from symloop.simulator import Call, Reply
from tests.server.kit import ADMIN, ORDER_TOOL, as_user, asking, in_process, on, result_for, token_of
from tests.server.served import Plain, Status

CHAT = "/v1/chat/completions"


class Rating(BaseModel):
    stars: int = Field(ge=1, le=5)


def model_on(sim, platform):
    if platform == "anthropic":
        return {}
    return {"model": (OpenAI if platform == "openai" else OpenAIChat)("gpt-5.6", sim.openai())}


async def parse(site, protocol, model="plain"):
    body = asking("Rate it.", model=model)
    if protocol == "anthropic":
        client = anthropic.AsyncAnthropic(base_url="http://server.invalid", api_key=token_of("ann"), http_client=site)
        return (await client.messages.parse(**body, output_format=Rating)).parsed_output
    client = openai.AsyncOpenAI(base_url="http://server.invalid/v1", api_key=token_of("ann"), http_client=site)
    return (await client.chat.completions.parse(**body, response_format=Rating)).choices[0].message.parsed


@pytest.mark.parametrize("protocol", ["anthropic", "openai"])
@pytest.mark.parametrize("platform", ["anthropic", "openai", "openai-chat"])
async def test_either_sdks_typed_output_reaches_any_model_as_its_own_format(sim, protocol, platform):
    sim.script = ['{"stars": 4}']
    async with in_process(sim, on(sim, Plain, options={"effort": "low"}, **model_on(sim, platform))) as site:
        assert await parse(site, protocol) == Rating(stars=4)
    body = sim.requests[0].body
    match platform:
        case "anthropic":
            schema = body["output_config"]["format"]["schema"]
            assert body["output_config"]["effort"] == "low" and "maximum" not in schema["properties"]["stars"]
        case "openai":
            schema = body["text"]["format"]["schema"]
        case _:
            schema = body["response_format"]["json_schema"]["schema"]
    assert schema["required"] == ["stars"]


async def test_typed_output_leaves_out_what_the_agent_said_between_its_tools(site, sim):
    sim.script = [Reply("Let me look.", [Call("lookup", {"order": 7})]), '{"stars": 5}']
    assert await parse(site, "openai", model="shop") == Rating(stars=5)


async def test_typed_output_that_cannot_work_is_refused_with_the_reason(sim):
    async with in_process(sim, on(sim, Plain), on(sim, Plain, name="typed", output_type=Status)) as site:
        with pytest.raises(anthropic.BadRequestError, match="output type of its own"):
            await parse(site, "anthropic", model="typed")
        response = await site.ask("Hi", path=CHAT, response_format={"type": "json_object"})
    assert (response.status_code, sim.requests) == (400, []) and "Use json_schema" in response.text


async def test_what_cannot_reach_the_model_is_named_in_a_header(sim):
    tool = ORDER_TOOL | {"input_examples": [{"id": 7}], "cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "name": "ann", "content": [{"type": "text", "text": "Hi", "ü\n": 1}]}]
    async with in_process(sim, on(sim, Plain, **model_on(sim, "openai"))) as site:
        response = await site.ask(messages=messages, tools=[tool], output_config={"effort": "low"})
    assert response.headers["x-symloop-ignored"].split(", ") == [
        "messages.content.%C3%BC%0A",
        "messages.name",
        "output_config.effort",
        "tools.cache_control",
        "tools.input_examples",
    ]


async def test_a_thread_is_declined_in_the_way_that_makes_the_sdk_send_whole_histories(site):
    response = await site.ask("Hi", thread={"type": "create"})
    assert response.status_code == 400
    assert response.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages/count_tokens", "/anthropic/v1/messages"])
async def test_another_endpoint_names_the_gateway(site, path):
    response = await site.post(path, json={}, headers=as_user())
    assert response.status_code == 404 and "symloop serve --gateway" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("system", "kept", "cause"),
    [("It is {} o'clock.", 99, "instructions_changed"), ("Be kind.", 2, "message_changed")],
    ids=["changing system text", "sliding window"],
)
async def test_misses_are_counted_without_a_session_id(site, sim, system, kept, cause):
    sim.script, history = lambda request: f"Answer to {request.prompt}", []
    for turn in range(6):
        question = f"Question {turn}. " * 100
        reply = await site.ask(*history[-kept:], question, system=system.format(turn), prompt_caching_strategy="ladder")
        history += [question, reply.json()["content"][0]["text"]]
    (hour,) = [each for each in (await site.get("/api/activity", headers=ADMIN)).json()["buckets"] if each["calls"]]
    assert hour["misses"] == {cause: 5 if kept > 2 else 4}


@pytest.mark.parametrize("session", ["talk", None])
async def test_a_clients_tool_fields_and_long_results_arrive_whole(site, sim, session):
    closed = {**ORDER_TOOL["input_schema"], "required": ["id"], "additionalProperties": False}
    tool = {"name": "order", "input_schema": closed, "strict": True, "input_examples": [{"id": 7}]}
    parts = [{"type": "text", "text": "line of a log\n" * 9000}, {"type": "text", "text": "The end."}]
    sim.script = [Call("order", {"id": 7}), "Done."]
    calls = (await site.ask("Where is it?", tools=[tool], session=session)).json()["content"]
    await site.ask("Where is it?", calls, result_for(calls[0], parts), tools=[tool], session=session)
    body = sim.requests[1].body
    assert tool.items() <= body["tools"][0].items()
    assert body["messages"][2]["content"][0]["content"] == parts
