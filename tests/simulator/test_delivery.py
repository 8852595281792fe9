"""Scripts, faults and the bill, in process and over loopback."""

import asyncio
import contextlib
from decimal import Decimal

import aiohttp
import anthropic
import httpx2
import pytest

from symloop.clock import VirtualClock
from symloop.errors import ConfigError
from symloop.simulator import Call, Fault, Reply, Simulator

ASK = {"model": "claude-sonnet-5-6", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}
CACHED = {**ASK, "system": "x" * 4000, "cache_control": {"type": "ephemeral"}}
HEADERS = {"x-api-key": "any", "anthropic-version": "2026-10-21"}


@pytest.fixture
def sim():
    return Simulator(clock=VirtualClock())


@pytest.fixture(params=["in process", "loopback"])
async def client(request, sim):
    if request.param == "in process":
        yield sim.anthropic().with_options(max_retries=0)
        return
    with sim.serve() as url:
        async with anthropic.AsyncAnthropic(api_key="any", base_url=url, max_retries=0) as client:
            yield client


async def ask(client, stream, **fields):
    if not stream:
        return await client.messages.create(**ASK, **fields)
    async with client.messages.stream(**ASK, **fields) as events:
        return await events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_script_is_played_in_order_and_then_a_default_reply(sim, client, stream):
    sim.script = [Reply("Looking it up, é.", [Call("find", {"id": 7}), Call("now")], thinking="Hm."), "Done."]
    thinking, text, find, now = (await ask(client, stream)).content
    assert (thinking.thinking, text.text, find.input, now.input) == ("Hm.", "Looking it up, é.", {"id": 7}, {})
    assert sim.script == ["Done."]
    assert (await ask(client, stream)).content[0].text == "Done."
    last = await ask(client, stream)
    assert (last.stop_reason, last.usage.output_tokens) == ("end_turn", sim.requests[-1].output_tokens)


async def test_an_error_status_is_the_providers_own_and_is_free(sim, client):
    sim.script = [Fault.status(429, retry_after_s=7, error_code="slow_down")]
    with pytest.raises(anthropic.RateLimitError) as caught:
        await ask(client, False)
    assert (caught.value.response.headers["retry-after"], caught.value.error_code) == ("7", "slow_down")
    assert (sim.bill, sim.requests[0].status) == (0, 429)


@pytest.mark.parametrize(
    ("fault", "stream", "error"),
    [
        (Fault.gateway(502), False, anthropic.InternalServerError),
        (Fault.disconnect(), False, anthropic.APIConnectionError),
        (Fault.stream_error(), True, anthropic.APIStatusError),
        (Fault.cut(), False, anthropic.APIConnectionError),
        (Fault.silence(), False, anthropic.APITimeoutError),
        (Fault.silence(), True, (httpx2.ReadTimeout, anthropic.APITimeoutError)),
        (Fault.garbage(), False, ValueError),
        (Fault.garbage(), True, ValueError),
    ],
)
async def test_a_failure_after_the_work_is_billed(sim, client, fault, stream, error):
    await ask(client, False)
    price, sim.script = sim.bill, [fault]
    with pytest.raises(error):
        await ask(client, stream, timeout=httpx2.Timeout(10, read=0.2 if fault.kind == "silence" else 10))
    assert sim.bill == 2 * price


async def test_a_cut_stream_lacks_its_closing_events(sim, client):
    sim.script = [Fault.cut(Call("pay", {"usd": 5}))]
    kinds = [event.type async for event in await client.messages.create(**ASK, stream=True)]
    assert kinds[-1] == "content_block_stop"


async def test_a_request_is_billed_though_the_client_leaves_while_the_script_waits(sim):
    entered = asyncio.Event()

    async def never(request):
        entered.set()
        await asyncio.Future()

    sim.script = never
    task = asyncio.create_task(ask(sim.anthropic(), False))
    await entered.wait()
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    assert sim.bill == sim.requests[0].input_tokens * Decimal("0.000002") > 0


async def test_an_error_status_from_an_async_script_is_free(sim):
    async def overloaded(request):
        return Fault.status(529)

    sim.script = overloaded
    response = await sim.http_client().post("/v1/messages", json=ASK, headers=HEADERS)
    assert (response.json()["error"]["type"], sim.bill, sim.billed_tokens) == ("overloaded_error", 0, 0)


async def test_simultaneous_cold_requests_each_pay_the_write(sim):
    http = sim.http_client()
    await asyncio.gather(*(http.post("/v1/messages", json=CACHED, headers=HEADERS) for _ in range(5)))
    await http.post("/v1/messages", json=CACHED, headers=HEADERS)
    assert [bool(request.write_tokens) for request in sim.requests] == [True] * 5 + [False]


async def test_random_misses_follow_the_seed():
    async def reads(seed):
        sim = Simulator(miss_rate=0.5, seed=seed)
        for _ in range(20):
            await sim.http_client().post("/v1/messages", json=CACHED, headers=HEADERS)
        return [request.read_tokens for request in sim.requests]

    assert await reads(1) == await reads(1) != await reads(2)


async def test_loopback_holds_500_connections_at_once_and_serves_the_bill(sim):
    everyone = asyncio.Barrier(500)

    async def wait_for_all(request):
        await everyone.wait()
        return "Hi"

    sim.script = wait_for_all
    with sim.serve() as url:
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), headers=HEADERS) as http:
            for response in await asyncio.gather(*(http.post("/v1/messages", json=ASK) for _ in range(500))):
                await response.read()
            totals = await (await http.get("/simulator/bill")).json()
    assert Decimal(totals["bill"]) == sim.bill == 500 * sim.requests[0].cost


@pytest.mark.parametrize(("megabytes", "status"), [(31, 200), (33, 413)])
async def test_bodies_are_served_up_to_32_mb(megabytes, status):
    body = {**ASK, "model": "unlisted", "system": "x" * megabytes * 2**20}
    with Simulator().serve() as url:
        async with httpx2.AsyncClient(base_url=url, timeout=60) as http:
            assert (await http.post("/v1/messages", json=body, headers=HEADERS)).status_code == status


async def test_models_are_listed_and_tokens_counted_for_free(sim, client):
    assert "claude-sonnet-5-6" in [model.id async for model in client.models.list()]
    counted = await client.messages.count_tokens(model=ASK["model"], messages=ASK["messages"])
    assert (sim.bill, sim.requests) == (0, [])
    assert counted.input_tokens == (await ask(client, False)).usage.input_tokens


def test_bad_settings_and_a_taken_port_are_named():
    with pytest.raises(ConfigError, match="miss_rate=2"):
        Simulator(miss_rate=2)
    with Simulator().serve() as url, pytest.raises(ConfigError, match="cannot be used"):
        Simulator().serve(int(url.rpartition(":")[2])).__enter__()
