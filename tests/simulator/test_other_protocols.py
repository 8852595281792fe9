"""OpenAI's protocols, OpenRouter, compatible servers and the clouds, under their own SDK clients."""

from decimal import Decimal

import anthropic
import openai
import pytest

from symloop.clock import VirtualClock
from symloop.simulator import Call, Fault, Reply, Simulator
from symloop.simulator.apis import chat_prompt, responses_prompt

GPT = "gpt-6.2-sol"
CLAUDE = "claude-sonnet-5-6"
ROUTED = "anthropic/claude-sonnet-5.5"
LONG = "x" * 8000
HELLO = {"role": "user", "content": "Hello"}
LOOK_UP = Reply("Let me look that up.", [Call("find", {"id": 7}), Call("now")], thinking="The order is needed.")
EXPLICIT = {"prompt_cache_options": {"mode": "explicit"}}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
FUNCTION = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}


@pytest.fixture
def sim():
    return Simulator(clock=VirtualClock())


def strict(client):
    client = client.with_options(max_retries=0)
    client._strict_response_validation = True
    return client


def marked(text, kind="input_text", **ttl):
    part = {"type": kind, "text": text, "prompt_cache_breakpoint": {"mode": "explicit", **ttl}}
    return {"role": "user", "content": [part]}


async def respond(sim, items, stream=False, model=GPT, **fields):
    responses = strict(sim.openai()).responses
    if not stream:
        return (await responses.create(model=model, input=items, store=False, extra_body=fields)).to_dict()
    events = [event async for event in await responses.create(model=model, input=items, stream=True, **fields)]
    return events[-1].response.to_dict()


async def chat(client, model, messages, stream=False, /, **fields):
    completions = strict(client).chat.completions
    if not stream:
        return (await completions.create(model=model, messages=messages, extra_body=fields)).to_dict()
    options = {"stream_options": {"include_usage": True}, "extra_body": fields}
    async with completions.stream(model=model, messages=messages, **options) as events:
        return (await events.get_final_completion()).to_dict()


def outputs(response):
    calls = [item for item in response["output"] if item["type"] == "function_call"]
    return [{"type": "function_call_output", "call_id": call["call_id"], "output": "ok"} for call in calls]


def tool_messages(message):
    return [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in message["tool_calls"]]


def test_every_field_that_the_sdk_sends_is_known():
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    assert CompletionCreateParamsStreaming.__annotations__.keys() <= chat_prompt.FIELDS
    assert ResponseCreateParamsStreaming.__annotations__.keys() <= responses_prompt.FIELDS


@pytest.mark.parametrize("stream", [False, True])
async def test_a_responses_tool_loop_reads_its_implicit_write(sim, stream):
    sim.script, ask = [LOOK_UP], {"role": "user", "content": LONG}
    first = await respond(sim, [ask], stream)
    assert [item["type"] for item in first["output"]] == ["reasoning", "message", "function_call", "function_call"]
    second = await respond(sim, [ask, *first["output"], *outputs(first)], stream)
    details = [response["usage"]["input_tokens_details"] for response in (first, second)]
    assert details[1]["cached_tokens"] == details[0]["cache_write_tokens"] > 2000
    assert (sim.requests[1].step, sim.requests[1].prompt, sim.requests[1].results) == (1, LONG, ["ok", "ok"])


async def test_the_sdk_assembles_a_responses_stream(sim):
    sim.script = [LOOK_UP]
    async with sim.openai().responses.stream(model=GPT, input="Hello") as events:
        texts = [event.snapshot async for event in events if event.type == "response.output_text.delta"]
    assert texts == ["Let me look ", LOOK_UP.text]


async def test_one_moving_breakpoint_never_hits_but_held_ones_do(sim):
    reply, plain = {"role": "assistant", "content": "Yes"}, {"role": "user", "content": LONG}
    await respond(sim, [marked(LONG)], **EXPLICIT)
    await respond(sim, [plain, reply, marked("a")], **EXPLICIT)
    await respond(sim, [marked(LONG), reply, marked("b")], **EXPLICIT)
    await respond(sim, [plain], **EXPLICIT)
    await respond(sim, [marked(LONG)], prompt_cache_key="another", **EXPLICIT)
    assert [bool(request.read_tokens) for request in sim.requests] == [False, False, True, False, False]
    assert sim.requests[3].write_tokens == 0


async def test_a_12h_prewarm_is_priced_at_its_ttl_and_plays_no_script(sim):
    sim.script = ["Kept"]
    response = await respond(sim, [marked(LONG, ttl="12h")], prompt_cache_options={"mode": "explicit", "prewarm": True})
    assert (response["output"], sim.bill) == ([], Decimal(2003 * 5 + 3 * 2) / 10**6)
    assert (await respond(sim, [HELLO]))["output"][0]["content"][0]["text"] == "Kept"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda items: items.pop(0), "without its required 'reasoning' item"),
        (lambda items: items[0].update(id="rs_other"), "could not be verified"),
        (lambda items: items[0].pop("encrypted_content"), "not persisted"),
        (lambda items: items.insert(1, HELLO), "required following item"),
        (lambda items: items.pop(), "No tool output found"),
        (lambda items: items.pop(2), "No tool call found"),
        (lambda items: items[1]["content"][0].update(prompt_cache_breakpoint={}), "Unknown parameter"),
        (lambda items: items[2].update(prompt_cache_breakpoint={}), "Unknown parameter"),
    ],
)
async def test_responses_items_must_come_back_as_received(sim, spoil, message):
    sim.script = [LOOK_UP]
    first = await respond(sim, [HELLO])
    items = first["output"] + outputs(first)
    spoil(items)
    with pytest.raises(openai.APIStatusError, match=message):
        await respond(sim, [HELLO, *items])


async def test_an_earlier_model_caches_by_itself_and_refuses_breakpoints(sim):
    for _ in range(2):
        await respond(sim, [{"role": "user", "content": LONG}], model="gpt-5.5")
    assert [(request.read_tokens, request.write_tokens) for request in sim.requests] == [(0, 0), (1920, 0)]
    with pytest.raises(openai.BadRequestError, match="not supported on this model"):
        await respond(sim, [marked(LONG)], model="gpt-5.5")


async def test_the_output_limit_cuts_a_call_in_both_protocols(sim):
    sim.script = lambda request: Call("write", {"text": LONG})
    response = await respond(sim, [HELLO], max_output_tokens=20)
    assert (response["incomplete_details"]["reason"], response["output"][0]["status"]) == (
        "max_output_tokens",
        "incomplete",
    )
    completion = await chat(sim.openai(), GPT, [HELLO], max_completion_tokens=20)
    assert (completion["choices"][0]["finish_reason"], completion["usage"]["completion_tokens"]) == ("length", 20)


async def test_responses_input_is_counted_for_free(sim):
    counted = await sim.openai().responses.input_tokens.count(model=GPT, input="Hello")
    assert sim.bill == 0
    assert counted.input_tokens == (await respond(sim, [HELLO]))["usage"]["input_tokens"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_tool_loop_reads_at_its_breakpoint(sim, stream):
    sim.script, ask = [LOOK_UP], marked(LONG, "text")
    message = (await chat(sim.openai(), GPT, [ask], stream, **EXPLICIT))["choices"][0]["message"]
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == ['{"id":7}', "{}"]
    second = await chat(sim.openai(), GPT, [ask, message, *tool_messages(message)], stream, **EXPLICIT)
    assert second["usage"]["prompt_tokens_details"] == {"cached_tokens": 2003, "cache_write_tokens": 0}


async def test_a_chat_stream_has_usage_only_when_asked(sim):
    chunks = await sim.openai().chat.completions.create(model=GPT, messages=[HELLO], stream=True)
    assert {chunk.usage async for chunk in chunks} == {None}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [FUNCTION], "reasoning_effort": "low"}, "Function tools with reasoning_effort"),
        ({"tools": [FUNCTION], "model": "gpt-5.6-sol"}, "Function tools with reasoning_effort"),
        ({"max_tokens": 10}, "max_completion_tokens"),
        ({"prompt_cache_options": {"ttl": "12h"}}, "Supported values are: 30m"),
        ({"prompt_cache_options": {"prewarm": True}}, "Unknown parameter"),
        (EPHEMERAL, "Unknown parameter: 'cache_control'"),
        ({"messages": [{"role": "tool", "tool_call_id": "a", "content": "ok"}]}, "must answer a preceding"),
    ],
)
async def test_chat_mistakes_are_rejected(sim, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        await chat(sim.openai(), GPT, [HELLO], **fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "forget"),
    [
        ("deepseek-v4-flash", lambda message: message.pop("reasoning_content")),
        ("gemini-3-pro", lambda message: message["tool_calls"][0].pop("extra_content")),
    ],
)
async def test_compatible_servers_want_their_reasoning_echoed(sim, model, forget, stream):
    sim.script = [LOOK_UP]
    first = await chat(sim.openai(), model, [HELLO], stream)
    assert first["usage"]["total_tokens"] == sim.billed_tokens
    message = first["choices"][0]["message"]
    await chat(sim.openai(), model, [HELLO, message, *tool_messages(message)])
    forget(message)
    with pytest.raises(openai.BadRequestError, match=r"reasoning_content|thought_signature"):
        await chat(sim.openai(), model, [HELLO, message, *tool_messages(message)])


async def test_openrouter_applies_claudes_rules_and_reports_its_charge(sim):
    sim.script, ask = [LOOK_UP], {"role": "user", "content": LONG}
    first = await chat(sim.openrouter(), ROUTED, [ask], tools=[FUNCTION], **EPHEMERAL)
    message = first["choices"][0]["message"]
    history = [ask, message, *tool_messages(message)]
    second = await chat(sim.openrouter(), ROUTED, history, True, tools=[FUNCTION], **EPHEMERAL)
    assert sim.requests[1].read_tokens == sim.requests[0].write_tokens > 0
    assert sum(Decimal(str(reply["usage"]["cost"])) for reply in (first, second)) == sim.bill
    with pytest.raises(openai.BadRequestError, match="bound to a different conversation"):
        await chat(sim.openrouter(), ROUTED, history)


@pytest.mark.parametrize(("session", "reads"), [({"session_id": "a"}, True), ({}, False)])
async def test_only_a_session_stays_with_its_openrouter_host(session, reads):
    sim = Simulator(openrouter_hosts=3)
    for _ in range(2):
        await chat(sim.openrouter(), ROUTED, [{"role": "user", "content": LONG}], **EPHEMERAL, **session)
    assert bool(sim.requests[1].read_tokens) == reads


async def test_an_error_inside_a_stream_reaches_each_openai_client(sim):
    sim.script = lambda request: Fault.stream_error()
    for attempt in (
        respond(sim, [HELLO], True),
        chat(sim.openai(), GPT, [HELLO], True),
        chat(sim.openrouter(), ROUTED, [HELLO], True),
    ):
        with pytest.raises(openai.APIError, match="overloaded_error"):
            await attempt
    assert all(request.cost for request in sim.requests)


@pytest.mark.parametrize(("cloud", "model"), [("bedrock", f"global.anthropic.{CLAUDE}"), ("vertex", CLAUDE)])
async def test_the_clouds_stream_cache_and_count(sim, cloud, model):
    if cloud == "bedrock":
        pytest.importorskip("botocore")
    messages = getattr(sim, cloud)().messages
    ask = {"model": model, "messages": [HELLO], "system": [{"type": "text", "text": LONG, **EPHEMERAL}]}
    sim.script = ["One", LOOK_UP, Fault.stream_error()]
    first = await messages.create(**ask, max_tokens=100)
    async with messages.stream(**ask, max_tokens=100) as events:
        second = await events.get_final_message()
    assert (second.content[2].input, second.usage.cache_read_input_tokens) == ({"id": 7}, 2000)
    assert first.usage.cache_creation_input_tokens == 2000
    assert (await messages.count_tokens(**ask)).input_tokens == sim.requests[0].input_tokens
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        [event async for event in await messages.create(**ask, max_tokens=100, stream=True)]


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [(CLAUDE, EPHEMERAL, "cache_control: Extra inputs"), ("claude-sonnet-4-6", {}, "Invalid API version")],
)
async def test_bedrock_has_limits_of_its_own(sim, model, fields, message):
    with pytest.raises(anthropic.BadRequestError, match=message):
        await sim.bedrock().messages.create(model=f"anthropic.{model}", messages=[HELLO], max_tokens=9, **fields)
