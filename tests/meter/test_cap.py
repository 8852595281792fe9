"""Each attempt is held and settled, and what cannot be bounded is not sent."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import anthropic
import httpx2
import openai
import pytest

from symloop import Allowance, Budget, ConfigError, Meter, finish_abandoned_calls
from symloop.simulator import Call, Fault, Reply, Simulator
from symloop.store import MemoryStore, open_store
from tests.kit import LONG_INSTRUCTIONS, MODEL_ID, agent_on
from tests.meter.kit import CHAT_GPT, GPT, HELLO, Recorder, calls_tool, meter_on, tool_loop

LONG_REPLY = Reply("Words. " * 50, output_tokens=10**6)


async def kinds_in(store):
    return [entry.fields["kind"] async for entry in store.export()]


async def test_fifty_loops_use_most_of_a_shared_cap_and_never_more(sim):
    sim.script, meter = calls_tool(99), meter_on(sim, budget=Budget(usd="0.40"))
    client = meter.wrap(sim.anthropic())
    ends = await asyncio.gather(*(tool_loop(client, f"Task {n}.") for n in range(50)), return_exceptions=True)
    assert all(isinstance(end, anthropic.PaymentRequiredError) for end in ends)
    assert Decimal("0.36") <= sim.bill == meter.cost <= Decimal("0.40")


def test_sync_clients_in_many_threads_share_the_cap():
    sim, meter = Simulator(lambda _: LONG_REPLY), Meter(budget=Budget(usd="0.10"))

    def spend(_):
        with suppress(anthropic.PaymentRequiredError):
            while True:
                client.messages.create(**HELLO)

    with sim.serve() as url, meter.wrap(anthropic.Anthropic(base_url=url, api_key="key")) as client:
        list(ThreadPoolExecutor(8).map(spend, range(8)))
    assert Decimal("0.09") < sim.bill == meter.cost <= Decimal("0.10")


def test_one_async_http_client_serves_one_event_loop_after_another():
    sim, meter = Simulator(), Meter()
    with sim.serve() as url:
        client = anthropic.AsyncAnthropic(base_url=url, api_key="key", http_client=meter.async_http_client())
        for _ in range(3):
            asyncio.run(client.messages.create(**HELLO))
    assert (len(sim.requests), meter.cost, meter.uncertain_cost) == (3, sim.bill, 0)


def test_a_call_that_does_not_fit_gets_one_402_that_says_why():
    provider, attempts = Recorder(), []
    http = Meter(budget=Budget(usd="0.0001")).http_client(provider.http())
    http.event_hooks = {"request": [attempts.append]}
    with pytest.raises(anthropic.PaymentRequiredError, match=r"\$0\.0001 is left"):
        provider.anthropic().with_options(http_client=http).messages.create(**HELLO)
    with pytest.raises(openai.APIStatusError, match="402") as refusal:
        provider.openai().with_options(http_client=http).responses.create(model=GPT, input="Hello.")
    assert (refusal.value.code, len(attempts), provider.bodies) == ("budget_exhausted", 2, [])


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/messages", HELLO | {"max_tokens": 128_000}, "max_tokens"),
        ("/v1/responses", {"model": GPT, "input": "Hello."}, "max_output_tokens"),
        ("/v1/chat/completions", {"model": CHAT_GPT, "messages": HELLO["messages"]}, "max_completion_tokens"),
    ],
)
@pytest.mark.parametrize("usd", ["0.05", "100"])
async def test_the_output_limit_is_lowered_or_added_only_when_the_budget_needs_it(sim, path, body, field, usd):
    sim.script, meter = [LONG_REPLY], meter_on(sim, budget=Budget(usd=usd))
    headers = {"x-api-key": "key", "anthropic-version": "2026-10-21"}
    await meter.async_http_client(sim.http_client()).post(path, json=body, headers=headers)
    is_lowered = sim.requests[0].body.get(field) != body.get(field)
    assert is_lowered == (usd == "0.05") == ("output_limit_lowered" in [notice.code for notice in meter.notices])
    assert sim.bill == meter.cost <= Decimal(usd)


def test_several_choices_share_what_the_budget_grants():
    provider = Recorder()
    client = Meter(budget=Budget(tokens=10_000)).wrap(provider.openai())
    client.chat.completions.create(model="gpt-4.1", messages=HELLO["messages"], n=4, max_tokens=9000)
    assert 2000 < provider.bodies[0]["max_tokens"] <= 2500


async def test_the_sdks_retries_are_each_held_and_ended(sim):
    sim.script, store = [Fault.status(529, retry_after_s=0.001), Fault.status(500, retry_after_s=0.001)], MemoryStore()
    await meter_on(sim, store=store).wrap(sim.anthropic()).messages.create(**HELLO)
    assert await kinds_in(store) == ["reserved", "voided", "reserved", "voided", "reserved", "settled"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fault",
    [Fault.disconnect(), Fault.gateway(), Fault.cut(), Fault.garbage(), Fault.stream_error(), Reply("Hi.", usage=None)],
    ids=["disconnect", "gateway", "cut", "garbage", "stream error", "no usage"],
)
async def test_a_broken_reply_reaches_the_client_as_it_is_and_is_charged_at_least_its_bill(sim, fault, stream):
    async def outcome(client):
        sim.script = [fault]
        try:
            reply = await client.with_options(max_retries=0).messages.create(**HELLO, stream=stream)
            return [event.type async for event in reply] if stream else type(reply)
        except Exception as error:
            return type(error)

    meter = meter_on(sim, budget=Budget(usd=1))
    metered = await outcome(meter.wrap(sim.anthropic()))
    assert meter.cost + meter.uncertain_cost >= sim.bill > 0
    assert metered == await outcome(sim.anthropic())


def test_a_request_that_never_connected_costs_nothing():
    def refuse(request):
        raise httpx2.ConnectError("Connection refused.")

    meter = Meter(budget=Budget(usd=1))
    with pytest.raises(anthropic.APIConnectionError):
        meter.wrap(Recorder(refuse).anthropic(max_retries=0)).messages.create(**HELLO)
    assert meter.uncertain_cost == 0


async def test_a_stream_that_the_client_leaves_is_settled_at_its_real_usage(sim):
    sim.script, meter = ["Many words. " * 200], meter_on(sim, budget=Budget(usd=1))
    async with await meter.wrap(sim.anthropic()).messages.create(**HELLO, stream=True) as stream:
        await anext(stream)
    await finish_abandoned_calls(5)
    assert (meter.cost, meter.uncertain_cost) == (sim.bill, 0)


async def test_false_usage_is_not_believed(sim):
    sim.script, meter = [Reply("Hi.", usage={"input_tokens": 1, "output_tokens": 2})], meter_on(sim)
    await meter.wrap(sim.anthropic()).messages.create(**HELLO, system=LONG_INSTRUCTIONS * 10)
    assert meter.cost + meter.uncertain_cost >= sim.bill


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/v1/messages", HELLO | {"tools": [{"type": "web_search_20260318", "name": "web_search"}]}, "allowance"),
        ("/v1/messages", HELLO | {"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        ("/v1/messages", HELLO | {"fallbacks": "default"}, "fallbacks"),
        ("/v1/messages", HELLO | {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compaction"),
        ("/v1/messages", HELLO | {"speed": "ludicrous"}, "price"),
        ("/v1/messages", HELLO | {"model": "no-such-model"}, "register_model"),
        ("/v1/messages/batches", {"requests": []}, "/v1/messages/batches"),
        ("/v1/responses", {"model": GPT, "input": "Hi.", "background": True}, "background"),
        ("/v1/responses", {"model": GPT, "input": "Hi.", "prompt": {"id": "pmpt_1"}}, "prompt"),
        ("/v1/responses", {"model": GPT, "input": [{"type": "additional_tools", "tools": [{"type": "new"}]}]}, "new"),
        ("/v1/responses/compact", {"model": GPT}, "/v1/responses/compact"),
        ("/v1/chat/completions", HELLO | {"model": "gpt-4.1", "web_search_options": {}}, "web_search_options"),
        ("/v1/images/generations", {"prompt": "A cat."}, "/v1/images/generations"),
    ],
)
def test_what_cannot_be_bounded_is_refused_under_a_budget_and_passes_without_one(path, body, reason):
    provider = Recorder()
    response = Meter(budget=Budget(usd=100)).http_client(provider.http()).post(path, json=body)
    assert (response.status_code, response.headers["x-should-retry"], provider.bodies) == (402, "false", [])
    assert reason in response.json()["error"]["message"]
    Meter().http_client(provider.http()).post(path, json=body)
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    "raw", [b"", b"[]", b"{", b'{"model":7}', b'{"model":"m","messages":[7]}', b'{"model":"m","max_tokens":"9"}']
)
def test_a_body_that_cannot_be_read_is_refused_under_a_budget(raw):
    provider = Recorder()
    response = Meter(budget=Budget(usd=1)).http_client(provider.http()).post("/v1/messages", content=raw)
    assert (response.status_code, provider.requests) == (400, [])


def test_free_endpoints_pass_even_when_the_budget_is_spent():
    provider = Recorder(lambda _: httpx2.Response(200, json={"input_tokens": 7, "data": [], "id": "file_1"}))
    meter = Meter(budget=Budget(usd=0))
    claude, gpt = meter.wrap(provider.anthropic()), meter.wrap(provider.openai())
    assert claude.messages.count_tokens(model=MODEL_ID, messages=HELLO["messages"]).input_tokens == 7
    assert gpt.files.create(file=b"A file.", purpose="user_data").id == "file_1"
    assert not claude.models.list().data and len(provider.requests) == 3


async def test_a_hosted_tool_runs_within_its_allowance(sim):
    sim.script = [Reply("Found.", hosted=["web_search"])]
    meter = meter_on(sim, budget=Budget(usd=1), allowance=Allowance(usd="0.25", tokens=50_000))
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    await meter.wrap(sim.anthropic()).messages.create(**HELLO, tools=tools)
    assert meter.cost == sim.bill > Decimal("0.01")


@pytest.mark.parametrize("source", ["url", "base64"])
def test_a_document_is_held_for_more_than_its_bytes(source):
    data = {"url": "http://files.invalid/a.pdf"} if source == "url" else {"data": base64.b64encode(b"%PDF-1").decode()}
    content = [{"type": "document", "source": {"type": source, **data}}]
    with pytest.raises(anthropic.PaymentRequiredError):
        client = Meter(budget=Budget(usd="0.015")).wrap(Recorder().anthropic())
        client.messages.create(**HELLO | {"messages": [{"role": "user", "content": content}]})


async def test_a_history_at_the_provider_is_bounded_from_its_recorded_usage_even_after_a_restart(sim, tmp_path):
    sim.script, url, previous = lambda _: LONG_REPLY, f"sqlite:///{tmp_path}/meter.db", None
    with pytest.raises(openai.APIStatusError, match="402"):
        while True:
            client = meter_on(sim, budget=Budget(usd="0.20"), store=url).wrap(sim.openai())
            request = {"model": GPT, "input": LONG_INSTRUCTIONS, "max_output_tokens": 1000, "service_tier": "default"}
            previous = (await client.responses.create(**request, previous_response_id=previous)).id
    assert len(sim.requests) > 5 and Decimal("0.13") < sim.bill <= Decimal("0.20")
    await open_store(url).close()


def test_a_request_that_leaves_its_service_tier_to_the_project_is_held_at_the_dearest():
    provider = Recorder()
    for tier in ({}, {"service_tier": "default"}):
        Meter(budget=Budget(usd=1)).wrap(provider.openai()).responses.create(model=GPT, input="Hi.", **tier)
    left_open, named = (body["max_output_tokens"] for body in provider.bodies)
    assert 2 * left_open < named and "service_tier" not in provider.bodies[0]


def test_an_unknown_history_needs_room_for_the_whole_context_window():
    provider = Recorder()
    with pytest.raises(openai.APIStatusError, match="402"):
        client = Meter(budget=Budget(usd=1)).wrap(provider.openai())
        client.responses.create(model=GPT, input="Go on.", previous_response_id="resp_elsewhere")
    assert provider.bodies == []


def test_a_thread_goes_on_from_a_known_reply_and_is_declined_from_an_unknown_one():
    http = Meter(budget=Budget(usd=1)).http_client(Recorder().http())
    threads = [{"type": "create"}, *({"type": "continue", "previous_message_id": id} for id in ("msg_1", "msg_2"))]
    responses = [http.post("/v1/messages", json=HELLO | {"thread": thread}) for thread in threads]
    assert [response.status_code for response in responses] == [200, 200, 400]
    assert responses[-1].json()["error"]["details"]["error_code"] == "thread_unsupported_request"


async def test_scopes_choose_pots_and_label_the_ledger(sim):
    sim.script, store = lambda _: LONG_REPLY, MemoryStore()
    meter = meter_on(sim, store=store, budget=Budget(usd="0.02", per="user"))
    client = meter.wrap(sim.anthropic())
    with pytest.raises(anthropic.PaymentRequiredError, match="for each user"):
        await client.messages.create(**HELLO)
    for user, further in (("ann", None), ("bob", Budget(usd="0.01"))):
        with meter.scope(tags={"tenant": "acme"}, budget=further), meter.scope(user=user), suppress(anthropic.APIError):
            while True:
                await client.messages.create(**HELLO)
    by_user = {row.value: row.spent.usd for row in await store.spend(by="user")}
    assert 0 < by_user["bob"] <= Decimal("0.01") < by_user["ann"] <= Decimal("0.02")
    assert [(row.value, row.spent.usd) for row in await store.spend(by="tenant")] == [("acme", sim.bill)]


def test_a_scope_reaches_a_thread_pool_and_no_other_meter():
    meter, provider = Meter(), Recorder()
    client, other = meter.wrap(provider.anthropic()), Meter().wrap(provider.anthropic())
    with ThreadPoolExecutor(1) as pool:
        with meter.scope(budget=Budget(usd=0)):
            assert isinstance(pool.submit(client.messages.create, **HELLO).exception(), anthropic.PaymentRequiredError)
            other.messages.create(**HELLO)
        assert pool.submit(client.messages.create, **HELLO).exception() is None


def test_a_budget_per_run_is_for_one_scope():
    meter = Meter(budget=Budget(usd="0.0105", per="run"))
    client = meter.wrap(Recorder(lambda _: httpx2.Response(200, json={})).anthropic())  # Each is charged in full.
    for _ in range(2):
        with meter.scope():
            client.messages.create(**HELLO)
            with meter.scope(user="ann"), pytest.raises(anthropic.PaymentRequiredError):
                client.messages.create(**HELLO)


@pytest.mark.parametrize(
    "settings",
    [{"budget": 20}, {"budget": Budget(usd=1, period="day")}, {"budget": Budget(usd=1, per="session")}, {"name": " "}],
)
def test_settings_that_cannot_work_fail_at_once(settings):
    with pytest.raises(ConfigError):
        Meter(**settings)


@pytest.mark.parametrize("kind", ["async", "sync", "sync client in an async tool"])
def test_a_wrapped_client_in_a_tool_counts_against_the_run(kind):
    sim, meter = Simulator(lambda request: Call("research") if request.tools else LONG_REPLY), Meter()

    async def on_the_loop() -> str:
        if kind == "async":
            return (await meter.wrap(sim.anthropic()).messages.create(**HELLO)).id
        return in_a_thread()

    def in_a_thread() -> str:
        return client.messages.create(**HELLO).id

    research = in_a_thread if kind == "sync" else on_the_loop
    research.__name__, research.__doc__ = "research", "Research."
    with sim.serve() as url, meter.wrap(anthropic.Anthropic(base_url=url, api_key="key")) as client:
        result = agent_on(sim, tools=[research], max_output_tokens=300).run_sync("Go.", budget=Budget(usd="0.06"))
    assert 0 < meter.cost < result.cost == sim.bill <= Decimal("0.06")
