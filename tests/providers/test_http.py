"""The clients that we make, against a loopback server."""

import asyncio
import gzip
import json
import socket

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from symloop import Agent, ConfigError, ProviderError
from symloop.events import CallFailed
from symloop.providers import Anthropic, OpenAI, connections
from symloop.providers.connections import http_client
from symloop.simulator import Fault
from tests.kit import MODEL_ID, of_type
from tests.providers.kit import ask

USAGE = {"input_tokens": 9, "output_tokens": 1}
REPLY = {"content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn", "usage": USAGE}
PROMPT = "A long prompt. " * 20_000


@pytest.fixture
async def server(monkeypatch):
    async def answer(request):
        seen.append((request.raw_path, (await request.json())["messages"][0]["content"][0]["text"]))
        if request.path.startswith("/moved"):
            raise web.HTTPTemporaryRedirect("/v1/messages")
        assert "gzip" in request.headers["Accept-Encoding"]
        body = gzip.compress(json.dumps(REPLY).encode())
        return web.Response(body=body, headers={"Content-Encoding": "gzip"}, content_type="application/json")

    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    app, seen = web.Application(), []
    app.router.add_post("/{path:.*}", answer)
    async with Server(app, host="127.0.0.1") as running:
        running.seen = seen
        yield running


class Impatient(Anthropic):
    def client_settings(self):
        return super().client_settings() | {"timeout": 0.2}


def agent_at(url):
    return Agent(model=Anthropic(MODEL_ID, base_url=str(url), api_key="key"), max_attempts=1)


async def test_a_redirect_gets_the_body_again_and_a_compressed_reply_is_read(server):
    assert (await agent_at(server.make_url("/moved")).run(PROMPT)).output == "Hi"
    assert server.seen == [("/moved/v1/messages", PROMPT), ("/v1/messages", PROMPT)]


async def test_a_proxy_in_the_environment_is_used(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", str(server.make_url("")))
    assert (await agent_at("http://127.0.0.1:9/proxied").run(PROMPT)).output == "Hi"
    assert [text for _, text in server.seen] == [PROMPT]


async def test_a_connection_that_was_refused_costs_nothing(server):
    with pytest.raises(ProviderError) as failure:
        await agent_at("http://127.0.0.1:9/refused").run("Hi")
    assert (failure.value.kind, failure.value.uncertain_cost) == ("connection", 0)


async def test_a_request_with_renewed_credentials_goes_through_their_flow(server):
    def signed(request):
        request.url = request.url.copy_with(path="/signed")
        return request

    async with http_client(anthropic) as client:
        body = {"messages": [{"content": [{"text": "Hello"}]}]}
        response = await client.send(client.build_request("POST", str(server.make_url("/")), json=body), auth=signed)
    assert (response.json(), server.seen) == (REPLY, [("/signed", "Hello")])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", [f"anthropic:{MODEL_ID}", "openai:gpt-6.2-sol"])
async def test_each_fault_is_one_request_and_is_charged_as_it_may_be_billed(served, model, streamed):
    faults = [
        Fault.status(529),
        Fault.gateway(),
        Fault.disconnect(),
        Fault.cut(),
        Fault.garbage(),
        Fault.stream_error(),
    ]
    served.script, seen = [*faults, "Done."], []
    agent = Agent(model=model, clock=served.clock, max_attempts=7, subscribers=[seen.append])
    assert (await ask(agent, "Hi", streamed=streamed)).output == "Done."
    assert len(served.requests) == 7
    assert [failure.uncertain.pico > 0 for failure in of_type(seen, CallFailed)] == [False, *[True] * 5]


@pytest.mark.parametrize("streamed", [False, True])
async def test_silence_is_a_time_out(served, streamed):
    served.script = [Fault.silence()]
    with pytest.raises(ProviderError) as failure:
        await ask(Agent(model=Impatient(MODEL_ID), max_attempts=1), "Hi", streamed=streamed)
    assert (failure.value.kind, failure.value.maybe_billed) == ("timeout", True)


async def test_a_server_that_stops_reading_a_large_body_is_a_time_out():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        model = Impatient(MODEL_ID, base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}", api_key="key")
        with pytest.raises(ProviderError) as failure:
            await Agent(model=model, max_attempts=1).run("x" * 16_000_000)
    assert failure.value.kind == "timeout"


@pytest.mark.parametrize("url", ["http://me:secret@127.0.0.1:9", "http://127.0.0.1:9/v1?version=1"])
def test_a_base_url_that_the_sdk_would_mangle_is_refused(url):
    with pytest.raises(ConfigError, match="user name or a query"):
        agent_at(url)


async def test_connections_have_tcp_keep_alive_and_claudes_streams_have_the_sdks_idle_limit(served, monkeypatch):
    options, read_limits_s, request = [], [], aiohttp.ClientSession.request

    def recording_socket(address):
        options.append((made := keep_alive_socket(address)).getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
        return made

    def recording_request(session, **given):
        read_limits_s.append(given["timeout"].sock_read)
        return request(session, **given)

    keep_alive_socket = connections._keep_alive_socket
    monkeypatch.setattr(connections, "_keep_alive_socket", recording_socket)
    monkeypatch.setattr(aiohttp.ClientSession, "request", recording_request)
    for streamed in (False, True):
        await ask(Agent(model=Anthropic(MODEL_ID)), "Hi", streamed=streamed)
    assert options and all(options)
    assert read_limits_s == [600, 300]


@pytest.mark.parametrize("given_as", ["variable", "argument", "client"])
async def test_white_space_around_a_key_is_dropped(served, monkeypatch, given_as):
    monkeypatch.setenv("ANTHROPIC_API_KEY", " secret\r\n")
    async with anthropic.AsyncAnthropic() as client:
        settings = {"variable": {}, "argument": {"api_key": "secret\n"}, "client": {"client": client}}[given_as]
        await Agent(model=Anthropic(MODEL_ID, **settings)).run("Hi")
    assert served.requests[0].headers["authorization"] == "Bearer secret"


@pytest.mark.parametrize("settings", [{"api_key": "sec\nret"}, {"default_headers": {"x-team": "sec\nret"}}])
@pytest.mark.parametrize("http_client", [openai.DefaultAsyncHttpxClient, openai.DefaultAioHttpClient])
async def test_a_request_that_cannot_leave_costs_nothing_and_is_not_retried(served, settings, http_client):
    seen = []
    async with openai.AsyncOpenAI(http_client=http_client(), **settings) as client:
        with pytest.raises(ProviderError, match="was not sent") as failure:
            await Agent(model=OpenAI("gpt-6.2-sol", client), subscribers=[seen.append]).run("Hi")
    assert (failure.value.uncertain_cost, served.requests) == (0, [])
    assert len(of_type(seen, CallFailed)) <= 1
    assert "sec" not in str(failure.value)


async def test_a_hook_that_fails_after_the_reply_leaves_the_call_charged(served):
    async def fail(response):
        raise ValueError("The hook is broken.")

    async with openai.AsyncOpenAI(
        http_client=openai.DefaultAsyncHttpxClient(event_hooks={"response": [fail]})
    ) as client:
        with pytest.raises(ProviderError) as failure:
            await Agent(model=OpenAI("gpt-6.2-sol", client), max_attempts=1).run("Hi")
    assert failure.value.uncertain_cost > served.bill > 0


@pytest.mark.parametrize("streamed", [False, True])
def test_a_users_client_works_in_one_event_loop_after_another(served, streamed):
    agent = Agent(model=Anthropic(MODEL_ID, anthropic.AsyncAnthropic()))
    results = [asyncio.run(ask(agent, "Hi", streamed=streamed)) for _ in range(3)]
    assert (len(served.requests), sum(result.cost for result in results)) == (3, served.bill)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_client_that_is_tied_to_its_first_event_loop_is_refused_in_the_next(served):
    agent = Agent(model=Anthropic(MODEL_ID, anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient())))
    asyncio.run(agent.run("Hi"))
    with pytest.raises(ConfigError, match="client for each event loop"):
        asyncio.run(agent.run("Hi"))
    assert len(served.requests) == 1
