"""The gateway: a meter over HTTP, with the server's keys and its users' tokens."""

import asyncio
import json
import os
import re
import subprocess
from contextlib import asynccontextmanager
from decimal import Decimal
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest

from symloop import Allowance, ConfigError, finish_abandoned_calls
from symloop.server import create_app
from symloop.server.gateway import Gateway, ProviderAccess
from symloop.simulator import Fault, Reply, Simulator
from symloop.store import MemoryStore
from tests.kit import LONG_INSTRUCTIONS, assert_each_reads_the_last
from tests.meter.kit import CHAT_GPT, GPT, HELLO, Recorder, calls_tool, claude_reply, tool_loop
from tests.server.kit import ADMIN, SECRETS, SETTINGS, Site, as_user, serving, simulator_for_today, token_of

PROVIDERS = {
    "anthropic": ProviderAccess("claude-key", "http://claude.invalid"),
    "openai": ProviderAccess("gpt-key", "http://gpt.invalid/v1"),
}
MESSAGES, RESPONSES = "/anthropic/v1/messages", "/openai/v1/responses"
NODE_MODULES = os.environ.get("SYMLOOP_TEST_NODE_MODULES")


@pytest.fixture(autouse=True)
def secrets(isolated_environment, monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def sim():
    return simulator_for_today()


@asynccontextmanager
async def gateway_to(provider, providers=PROVIDERS, **options):
    if isinstance(provider, Simulator):
        options |= {"http_client": provider.http_client(), "clock": provider.clock}
    else:
        options |= {"http_client": provider.async_http()}
    app = create_app([], MemoryStore(), gateway=Gateway(providers, **options))
    async with app.router.lifespan_context(app), Site(app) as site:
        yield site


def claude(site, user="ann"):
    return anthropic.AsyncAnthropic(base_url=f"{site.base_url}/anthropic", api_key=token_of(user), http_client=site)


def gpt(site, user="ann", tenant=None):
    return openai.AsyncOpenAI(base_url=f"{site.base_url}/openai/v1", api_key=token_of(user, tenant), http_client=site)


async def test_the_sdks_are_cached_and_charged_through_it(sim):
    sim.script = calls_tool(3)
    async with gateway_to(sim) as site:
        await tool_loop(claude(site))
        assert_each_reads_the_last(sim.requests)
        sim.script = None
        assert (await gpt(site).responses.create(model=GPT, input="Hello.", max_output_tokens=99)).output_text
        stream = await gpt(site).chat.completions.create(model=CHAT_GPT, messages=HELLO["messages"], stream=True)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == "This is a simulated reply."
        assert (await claude(site).messages.count_tokens(model=HELLO["model"], messages=HELLO["messages"])).input_tokens
        assert await site.pot() == {"spent": sim.bill, "held": 0, "uncertain": 0}


async def test_the_provider_gets_the_servers_key_and_nothing_of_the_users_credentials():
    provider, token = Recorder(), token_of("ann")
    headers = {"authorization": f"Bearer {token}", "x-api-key": token, "x-copy": token, "cookie": "a=b", **ADMIN}
    headers |= {"openai-project": "other", "anthropic-workspace-id": "other", "host": "elsewhere.invalid"}
    async with gateway_to(provider) as site:
        await site.post(f"{MESSAGES}?beta=true", json=HELLO, headers=headers | {"anthropic-beta": "new", "x-new": "1"})
        await site.post(
            "/openai/responses", json={"model": GPT, "input": "Hi.", "max_output_tokens": 99}, headers=headers
        )
        assert (await site.post(f"{MESSAGES}?key={token}", json=HELLO, headers=headers)).status_code == 400
        assert (await site.post(MESSAGES, json=HELLO, headers={"x-api-key": "sk-ant-oat01-plan"})).status_code == 401
    first, second = provider.requests
    assert (str(first.url), str(second.url)) == (
        "http://claude.invalid/v1/messages?beta=true",
        "http://gpt.invalid/v1/responses",
    )
    assert (first.headers["x-api-key"], first.headers["anthropic-beta"], first.headers["x-new"]) == (
        "claude-key",
        "new",
        "1",
    )
    assert (second.headers["authorization"], second.headers["host"]) == ("Bearer gpt-key", "gpt.invalid")
    for request in provider.requests:
        assert not any(secret in str(request.headers.raw) for secret in (token, "admin", "a=b", "other"))


async def test_only_the_endpoints_that_it_can_meter_are_forwarded():
    provider = Recorder()
    async with gateway_to(provider, {"openai": PROVIDERS["openai"]}) as site:
        for method, path in [
            ("POST", "/openai/v1/batches"),
            ("POST", "/openai/v1/files"),
            ("GET", "/openai/v1/responses/resp_1"),
            ("GET", RESPONSES),
            ("POST", "/openai/v1/responses/%2e%2e/embeddings"),
            ("POST", "/openai//elsewhere.invalid/v1/responses"),
            ("POST", "/openai/v1/messages"),
            ("POST", MESSAGES),  # It has no key for that one.
        ]:
            response = await site.request(method, path, json=HELLO, headers=as_user())
            assert response.status_code == 404 and "gateway" in response.json()["error"]["message"], path
    assert provider.requests == []


@pytest.mark.parametrize(("status", "shown"), [(401, 502), (403, 502), (307, 502), (400, 400), (429, 429)])
async def test_errors_pass_unless_they_are_about_the_servers_account(status, shown):
    headers = {
        "location": "http://elsewhere.invalid",
        "retry-after": "0",
        "openai-organization": "org",
        "set-cookie": "a",
    }
    provider = Recorder(lambda _: httpx2.Response(status, headers=headers, json={"error": {"message": "Its words."}}))
    async with gateway_to(provider) as site:
        response = await site.post(MESSAGES, json=HELLO, headers=as_user())
        assert await site.pot() == {"spent": 0, "held": 0, "uncertain": 0}
    assert (response.status_code, "Its words." in response.text, len(provider.requests)) == (shown, status == shown, 1)
    assert not {"openai-organization", "set-cookie"} & response.headers.keys()


async def test_a_users_budget_and_caching_preference_apply(sim):
    sim.script = lambda _: Reply("Words.", output_tokens=10**6)
    async with gateway_to(sim) as site:
        await site.put("/api/budgets/user-daily", json={"usd": "0.03"}, headers=ADMIN)
        await site.put(SETTINGS, json={"prompt_caching_enabled": False}, headers=as_user("ann"))
        with pytest.raises(anthropic.PaymentRequiredError, match="user-daily"):
            while True:
                await claude(site).messages.create(**HELLO, system=LONG_INSTRUCTIONS)
        assert sim.bill <= Decimal("0.03") and not any(request.markers for request in sim.requests)
        await claude(site, "bob").messages.create(**HELLO, system=LONG_INSTRUCTIONS)
        assert sim.requests[-1].markers


async def test_tenants_do_not_share_gpts_cache(sim):
    async with gateway_to(sim) as site:
        for user, tenant in (("ann", "acme"), ("bob", "acme"), ("eve", "other")):
            await gpt(site, user, tenant).responses.create(model=GPT, input=LONG_INSTRUCTIONS, max_output_tokens=99)
    assert [request.read_tokens > 0 for request in sim.requests] == [False, True, False]


async def test_a_history_at_the_provider_works_only_for_the_user_who_made_it(sim):
    async with gateway_to(sim) as site:
        first = await gpt(site).responses.create(model=GPT, input="My secret.", max_output_tokens=99)
        question = {"role": "user", "content": "What was it?"}
        for naming in (
            {"previous_response_id": first.id, "input": [question]},
            {"input": [{"type": "item_reference", "id": first.output[0].id}, question]},
        ):
            request = {"model": GPT, **naming}
            assert (await gpt(site).responses.create(**request, max_output_tokens=99)).output_text
            for path in (RESPONSES, f"{RESPONSES}/input_tokens"):
                assert (await site.post(path, json=request, headers=as_user("eve"))).status_code == 404
    assert len(sim.requests) == 3 and not sim.count_requests


def in_message(part):
    return {"messages": [{"role": "user", "content": [part]}]}


FILE = {"type": "document", "source": {"type": "file", "file_id": "file_1"}}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, in_message(FILE)),
        (MESSAGES, in_message({"type": "tool_result", "tool_use_id": "t", "content": [FILE]})),
        (MESSAGES, in_message({"type": "container_upload", "file_id": "file_1"})),
        (MESSAGES, {"container": "container_1"}),
        (MESSAGES, {"container": {"skills": [{"type": "custom", "skill_id": "skill_1"}]}}),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}),
        (RESPONSES, {"conversation": {"id": "conv_1"}}),
        (RESPONSES, {"input": [{"id": "msg_1"}]}),
        (RESPONSES, {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]}),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "file_1"}]}]}),
        (RESPONSES, {"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]}),
        (RESPONSES, {"tools": [{"type": "code_interpreter", "container": {"type": "auto", "file_ids": ["file_1"]}}]}),
        ("/openai/v1/chat/completions", in_message({"type": "file", "file": {"file_id": "file_1"}})),
    ],
)
async def test_an_id_that_no_reply_gave_the_user_is_not_forwarded(path, fields):
    provider, request = Recorder(), HELLO | ({} if path == MESSAGES else {"model": GPT}) | fields
    async with gateway_to(provider, allowance=Allowance(usd="0.10", tokens=1000)) as site:
        response = await site.post(path, json=request, headers=as_user())
    assert response.json()["error"]["code"] in ("unknown_id", "thread_unsupported_request") and not provider.requests


async def test_a_container_and_its_files_are_their_makers_but_an_id_that_the_model_writes_is_not():
    made = {"type": "code_execution_tool_result", "content": {"content": [{"type": "output", "file_id": "file_1"}]}}
    written = {"type": "tool_use", "id": "t", "name": "f", "input": {"file_id": "file_2"}}
    reply = claude_reply(container={"id": "container_1"}, content=[made, written])
    request = HELLO | {"tools": [{"type": "code_execution_20260521", "name": "code_execution"}]}
    upload = {"type": "container_upload"}
    async with gateway_to(Recorder(lambda _: httpx2.Response(200, json=reply)), allowance=Allowance("0.1", 99)) as site:
        statuses = [
            (await site.post(MESSAGES, json=request | fields, headers=as_user(user))).status_code
            for user, fields in [
                ("ann", {}),
                ("ann", {"container": "container_1", **in_message(upload | {"file_id": "file_1"})}),
                ("ann", in_message(upload | {"file_id": "file_2"})),
                ("eve", {"container": "container_1"}),
            ]
        ]
    assert statuses == [200, 200, 404, 404]


async def test_the_provider_reads_the_same_output_limit_as_the_hold():
    provider, raw = Recorder(), json.dumps(HELLO).replace("{", '{"max_tokens": 128000, ', 1)
    async with gateway_to(provider) as site:
        await site.post(MESSAGES, content=raw, headers=as_user())
    assert provider.requests[0].content.count(b"max_tokens") == 1


async def test_a_user_who_leaves_is_charged_what_the_reply_cost(sim):
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def slowly(request):
        has_begun.set()
        await may_end.wait()
        return "Here it is."

    sim.script = slowly
    async with gateway_to(sim) as site:
        asking = asyncio.create_task(claude(site).messages.create(**HELLO))
        await has_begun.wait()
        asking.cancel()
        await asyncio.wait([asking])
        may_end.set()
        while (await site.pot())["held"]:
            await finish_abandoned_calls(5)
        assert await site.pot() == {"spent": sim.bill, "held": 0, "uncertain": 0}


def test_a_gateway_with_no_key_says_which_variables_to_set():
    with pytest.raises(ConfigError, match="ANTHROPIC_API_KEY"):
        Gateway.from_environment()


def test_the_command_serves_it_with_no_agent_and_a_broken_stream_stays_broken(tmp_path):
    sim = Simulator(["Hello there.", Fault.cut(), Fault.disconnect()])
    with sim.serve() as url, serving(tmp_path, "--gateway", **sim.environ(url), **SECRETS) as server:
        with anthropic.Anthropic(base_url=f"{server.url}/anthropic", api_key=token_of("ann"), max_retries=0) as client:
            with client.messages.stream(**HELLO) as stream:
                assert stream.get_final_text() == "Hello there."
            assert server.pot()["spent"] == sim.bill
            assert "message_stop" not in [event.type for event in client.messages.create(**HELLO, stream=True)]
            with pytest.raises(anthropic.InternalServerError, match="did not answer"):
                client.messages.create(**HELLO)
        assert sum(server.pot().values()) >= sim.bill and server.pot()["held"] == 0


def test_the_manuals_lines_for_the_vercel_ai_sdk_run(tmp_path):
    if not NODE_MODULES:
        pytest.skip("set SYMLOOP_TEST_NODE_MODULES to a node_modules with ai, @ai-sdk/anthropic and @ai-sdk/openai")
    page = (Path(__file__).parents[2] / "docs" / "gateway.md").read_text()
    (tmp_path / "page.mjs").write_text(re.search(r"```js\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)
    sim = Simulator(["From Claude.", "From GPT."])
    with sim.serve() as url, serving(tmp_path, "--gateway", **sim.environ(url), **SECRETS) as server:
        environment = os.environ | {"GATEWAY_URL": server.url, "SYMLOOP_TOKEN": token_of("ann")}
        printed = subprocess.check_output(["node", "page.mjs"], cwd=tmp_path, env=environment, text=True)
        assert printed.splitlines() == ["From Claude.", "From GPT."] and server.pot()["spent"] == sim.bill
