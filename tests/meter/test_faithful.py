"""A request leaves as it came, but for cache fields, and its reply comes back as it was sent."""

import asyncio
import gzip
import json
import threading

import anthropic
import httpx2
import openai
import pytest

from symloop import Budget, ConfigError, Meter
from tests.kit import LONG_INSTRUCTIONS, MODEL_ID
from tests.meter.kit import CHAT_GPT, GPT, HELLO, Recorder, claude_reply, meter_on, without_cache_fields

OWN_HEADERS = ("host", "content-length", "connection")


@pytest.mark.parametrize("budget", [None, Budget(usd=1000)], ids=["free", "capped"])
def test_captured_requests_change_only_in_their_cache_fields(shared_data, budget):
    passed = declined = 0
    for path in sorted(shared_data.glob("clients/*.jsonl")):
        provider = Recorder()
        http = Meter(budget=budget).http_client(provider.http())
        for line in map(json.loads, path.read_text().splitlines()):
            if line["method"] != "POST":
                continue
            headers = {
                name.lower(): value for name, value in line["headers"].items() if name.lower() not in OWN_HEADERS
            }
            response = http.post(line["path"], json=line["body"], headers=headers)
            if response.status_code != 200 and "thread" in line["body"]:
                assert response.json()["error"]["details"]["error_code"] == "thread_unsupported_request"
                declined += 1
                continue
            assert response.status_code == 200, (path.name, response.text)
            sent = provider.requests[-1]
            assert without_cache_fields(provider.bodies[-1]) == without_cache_fields(line["body"])
            assert sent.url.raw_path.decode() == line["path"] and headers.items() <= dict(sent.headers).items()
            passed += 1
    assert passed > 100 and declined <= 6


def test_with_caching_off_the_very_bytes_leave():
    provider, raw = Recorder(), json.dumps(HELLO | {"system": LONG_INSTRUCTIONS}, indent=2).encode()
    Meter(cache=False, budget=Budget(usd=1)).http_client(provider.http()).post("/v1/messages", content=raw)
    assert provider.requests[-1].content == raw


def test_numbers_escapes_and_unknown_fields_survive_a_marker_beside_them():
    odd = b'{"z":1.0,"a":1e999,"big":123456789012345678901234567890,"cache_control":"mine","s":"\\u00e9\\/"}'
    raw = (
        b'{"model":"%b","max_tokens":100,"new_field":%b,"messages":[{"role":"user","content":"%b"},'
        b'{"role":"assistant","content":[{"type":"new_block"},{"type":"tool_use","id":"t","name":"f","input":%b}]},'
        b'{"role":"user","content":[{"type":"tool_result","tool_use_id":"t","content":"ok","new":%b}]}]}'
    ) % (MODEL_ID.encode(), odd, LONG_INSTRUCTIONS.encode(), odd, odd)
    provider = Recorder()
    Meter(cache="sticky").http_client(provider.http()).post("/v1/messages", content=raw)
    sent = provider.requests[0].content
    assert sent.count(odd) == 3 and b'"cache_control":{"type":"ephemeral"}' in sent


def test_the_reply_keeps_its_status_headers_and_bytes_even_when_it_is_compressed():
    raw = json.dumps(claude_reply(new_field=1.0), indent=1).encode()
    headers = {"content-encoding": "gzip", "request-id": "req_7"}
    provider, meter = Recorder(lambda _: httpx2.Response(201, headers=headers, content=gzip.compress(raw))), Meter()
    response = meter.http_client(provider.http()).post("/any/base/v1/messages", json=HELLO)
    assert (response.status_code, response.headers["request-id"], response.content) == (201, "req_7", raw)
    assert meter.usage.input_tokens == 20_000


@pytest.mark.parametrize("size", [1, 97, 10**6])
def test_recorded_streams_pass_byte_for_byte_and_are_settled_however_they_are_cut(shared_data, size):
    paths = {"anthropic": "/v1/messages", "openai-chat": "/v1/chat/completions", "openai-responses": "/v1/responses"}
    files = sorted(shared_data.glob("streams/*/*.sse"), key=lambda file: file.stat().st_size)
    for file in files[: 3 if size == 1 else None]:
        raw, meter = file.read_bytes().replace(b"\n", b"\r\n" if size == 97 else b"\n"), Meter()
        chunks = [raw[start : start + size] for start in range(0, len(raw), size)]
        response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=iter(chunks))
        body = HELLO | {"stream": True, "stream_options": {"include_usage": True}}
        http = meter.http_client(Recorder(lambda _, response=response: response).http())
        assert http.post(paths[file.parent.name], json=body).content == raw
        assert meter.usage.output_tokens > 0, file


FIRST = b'event: message_start\ndata: {"type":"message_start","message":{"usage":{"input_tokens":9}}}\n\n'
REST = (
    b'data: {"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":3}}\n\n'
    b'data: {"type":"message_stop"}\n\n'
)


def test_a_sync_stream_is_not_held_back_and_is_settled_by_its_last_event():
    first_was_read, last_was_read, meter = threading.Event(), threading.Event(), Meter()

    def events():
        yield FIRST
        first_was_read.wait()
        yield REST
        last_was_read.wait()

    provider = Recorder(lambda _: httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=events()))
    with meter.http_client(provider.http()).stream("POST", "/v1/messages", json=HELLO) as response:
        chunks = response.iter_bytes()
        assert next(chunks) == FIRST
        first_was_read.set()
        assert next(chunks) == REST and meter.usage.output_tokens == 3
        last_was_read.set()


async def test_an_async_stream_is_not_held_back():
    first_was_read, meter = asyncio.Event(), Meter()

    async def events():
        yield FIRST
        await first_was_read.wait()
        yield REST

    provider = Recorder(lambda _: httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=events()))
    async with meter.async_http_client(provider.async_http()).stream("POST", "/v1/messages", json=HELLO) as response:
        chunks = response.aiter_bytes()
        assert await anext(chunks) == FIRST
        first_was_read.set()
        assert await anext(chunks) == REST and meter.usage.output_tokens == 3


@pytest.mark.parametrize("asks", [True, False])
async def test_a_chat_stream_is_settled_exactly_and_shows_usage_only_to_a_client_that_asked(sim, asks):
    meter, options = meter_on(sim), {"stream_options": {"include_usage": True}} if asks else {}
    create = meter.wrap(sim.openai()).chat.completions.create
    chunks = [chunk async for chunk in await create(model=CHAT_GPT, messages=HELLO["messages"], stream=True, **options)]
    assert any(not chunk.choices for chunk in chunks) == asks
    assert meter.cost == sim.bill > 0 == meter.uncertain_cost


def test_a_wrapped_client_keeps_its_settings_and_the_original_stays_unmetered():
    provider, meter, hooked = Recorder(), Meter(), []
    original = anthropic.Anthropic(
        api_key="key",
        base_url="http://provider.invalid/base",
        max_retries=7,
        timeout=33,
        default_headers={"x-mine": "1"},
        default_query={"q": "2"},
        http_client=provider.http(headers={"x-proxy": "3"}, event_hooks={"request": [hooked.append]}),
    )
    client = meter.wrap(meter.wrap(original)).with_options(max_retries=6)
    client.messages.create(**HELLO)
    cost = meter.cost
    original.messages.create(**HELLO)
    metered, plain = provider.requests
    assert (metered.url, dict(metered.headers).keys()) == (plain.url, dict(plain.headers).keys())
    assert (metered.headers["x-proxy"], metered.extensions["timeout"]["read"], len(hooked)) == ("3", 33, 2)
    assert type(client) is anthropic.Anthropic and meter.cost == cost > 0
    assert meter.usage.output_tokens == 5  # Wrapping twice does not charge twice.


def test_openai_on_the_older_httpx_is_metered_too():
    httpx, meter = pytest.importorskip("httpx"), Meter()
    usage = {"input_tokens": 9, "output_tokens": 5}
    reply = {"id": "resp_1", "status": "completed", "output": [], "usage": usage}
    old = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=reply)))
    client = meter.wrap(openai.OpenAI(api_key="key", base_url="http://provider.invalid/v1", http_client=old))
    assert client.responses.create(model=GPT, input="Hello.").id == "resp_1" and meter.usage.input_tokens == 9


def test_what_cannot_be_wrapped_is_told_the_way_out(sim):
    with pytest.raises(ConfigError, match=r"meter\.http_client\(\)"):
        Meter().wrap(object())
    with pytest.raises(ConfigError, match="AsyncAnthropicBedrock"):
        Meter().wrap(sim.bedrock())


def test_a_subscription_is_left_alone_but_a_workload_identity_is_metered():
    provider, meter = Recorder(), Meter(budget=Budget(usd=0))
    request = HELLO | {"system": LONG_INSTRUCTIONS}
    meter.wrap(provider.anthropic(auth_token="sk-ant-oat01-plan")).messages.create(**request)
    assert provider.bodies == [request] and meter.cost == 0
    workload = provider.anthropic(credentials=lambda **_: anthropic.AccessToken("sk-ant-oat01-workload"))
    with pytest.raises(anthropic.PaymentRequiredError):
        meter.wrap(workload).messages.create(**request)
