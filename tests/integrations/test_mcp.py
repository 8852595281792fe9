"""Each server is a real process, which takes a second to start. So a test follows one through several steps."""

import asyncio
import base64
import gc
import json
import logging
import os
import re
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from symloop import ConfigError, Media, Outcome, ToolError
from symloop.mcp import MCP, client
from symloop.mcp.translate import name_for
from symloop.messages import ToolCall
from symloop.simulator import Call, Reply
from symloop.telemetry import Tracing
from tests.integrations.processes import is_listening, is_running, lines, reserve_port, until
from tests.integrations.traces import Traces
from tests.kit import agent_on

SERVER = Path(__file__).with_name("mcp_server.py")
SECRET = "s3cret-token-value"
ENCODED = base64.b64encode(b"bytes").decode()


class Server:
    """The test server on one transport."""

    def __init__(self, folder, transport):
        self.folder, self.is_http = folder, transport == "http"
        self.port, self.process, self.toolsets = reserve_port(), None, []

    def toolset(self, **options):
        if self.is_http:
            url = f"http://127.0.0.1:{self.port}/mcp?key={SECRET}"
            made = MCP.http(url, headers={"Authorization": f"Bearer {SECRET}"}, **options)
        else:
            made = MCP.stdio(sys.executable, SERVER, self.folder, env={"TOKEN": SECRET}, **options)
        self.toolsets.append(made)
        return made

    async def up(self):
        (self.folder / "down").unlink(missing_ok=True)
        if self.is_http:
            self.kill()
            self.process = subprocess.Popen([sys.executable, SERVER, self.folder, str(self.port)])
            await until(lambda: is_listening(self.port))

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def close(self):
        for toolset in self.toolsets:
            toolset.close()
        self.kill()

    def noted(self, name):
        return lines(self.folder / name)


@pytest.fixture(scope="module", params=["stdio", "http"])
def shared(request, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("mcp"), request.param)
    asyncio.run(server.up())
    server.toolset()
    yield server
    server.close()


@pytest.fixture
def own(request, tmp_path):
    server = Server(tmp_path, getattr(request, "param", "stdio"))
    yield server
    server.close()


on_http = pytest.mark.parametrize("own", ["http"], indirect=True)
on_both = pytest.mark.parametrize("own", ["stdio", "http"], indirect=True)


async def results(sim, toolset, *calls, **settings):
    sim.script = [Reply(calls=calls), "Done."]
    result = await agent_on(sim, tools=[toolset], **settings).run("Go.")
    assert (result.outcome, result.tool_errors) == (Outcome.DONE, ())
    return result.session.messages[2].results


async def echoes(sim, toolset, **settings):
    (result,) = await results(sim, toolset, Call("echo", {"text": "hello"}), **settings)
    return result.text


def test_concurrent_runs_on_successive_loops_share_one_server_and_one_listing(sim, shared):
    sim.script = lambda request: request.results[0] if request.step else Call("echo", {"text": request.prompt})
    agent = agent_on(sim, tools=shared.toolsets[:1])

    async def many():
        return [result.output for result in await asyncio.gather(*(agent.run(f"run {n}") for n in range(10)))]

    assert asyncio.run(many()) == asyncio.run(many()) == [f"run {n}" for n in range(10)]
    assert agent.run_sync("Grüße\n☃").output == "Grüße\n☃"
    listings, sim.script = shared.noted("listings"), None
    asyncio.run(many())
    assert (len(shared.noted("pids")), shared.noted("listings")) == (1, listings)


async def test_every_page_is_declared_in_a_form_that_providers_accept(sim, shared):
    names = ["files.read", "files/read", "x" * 100]
    answers = await results(sim, shared.toolsets[0], *(Call(name_for("", name)) for name in names))
    assert [answer.text for answer in answers] == names
    declared = sim.requests[0].body["tools"]
    assert len(declared) == 10
    assert all(re.fullmatch(r"[\w-]{1,64}", tool["name"], re.ASCII) for tool in declared)
    assert declared[0]["input_schema"] == {"type": "object", "properties": {"text": {"type": "string"}}}


async def test_results_keep_their_media_and_say_structured_content_once(sim, shared):
    def text(value):
        return {"type": "text", "text": value}

    pdf = {"type": "resource", "resource": {"uri": "file:///a.pdf", "mimeType": "application/pdf", "blob": ENCODED}}
    cases = [
        ({"content": [text('{"a": 1}')], "structuredContent": {"a": 1}}, '{"a": 1}'),
        ({"content": [text("1"), text("2")], "structuredContent": {"result": [1, 2]}}, "1\n2"),
        ({"content": [text("Found it.")], "structuredContent": {"a": 1}}, 'Found it.\n{"a":1}'),
        ({"content": [{"type": "resource", "resource": {"uri": "file:///a", "text": "A file."}}]}, "A file."),
        ({"content": [{"type": "resource_link", "uri": "file:///a", "name": "a"}]}, '{"name":"a","uri":"file:///a"}'),
        (
            {"content": [{"type": "audio", "data": ENCODED, "mimeType": "audio/wav"}]},
            "[Left out: audio/wav content that cannot be read.]",
        ),
        ({"content": []}, "(no output)"),
        ({"content": [text("See the file."), pdf]}, "See the file."),
    ]
    calls = [Call("result", result) for result, _ in cases]
    *answers, image = await results(sim, shared.toolsets[0], *calls, Call("result", {"image_bytes": 1_000_000}))
    assert [answer.text for answer in answers] == [expected for _, expected in cases]
    assert answers[-1].content[1] == Media(b"bytes", "application/pdf")
    assert image.content == (Media(bytes(1_000_000), "image/png"),)


async def test_errors_reach_the_model_without_our_secrets_and_stay_out_of_spans(sim, shared, monkeypatch):
    traces = Traces()
    monkeypatch.setattr("mcp.shared._otel._tracer", traces.provider.get_tracer("mcp"))  # As the global provider would.
    failed, refused, broke = answers = await results(
        sim,
        shared.toolsets[0],
        Call("result", {"content": [{"type": "text", "text": f"Bad token {SECRET}."}], "isError": True}),
        Call("fail", {"code": -32602, "text": f"No such {SECRET}."}),
        Call("fail", {"code": -32603, "text": "Oops."}),
        subscribers=[Tracing(traces.provider)],
    )
    assert ("execute_tool fail", ["MCP send tools/call fail"]) in dict(traces.tree()[-1:])["invoke_agent Agent"]
    assert SECRET not in traces.text() and "Oops" not in traces.text()
    assert all(answer.is_error for answer in answers)
    assert (failed.text, refused.text) == ("Bad token [hidden].", "No such [hidden].")
    assert broke.text.startswith("Oops.\nThe outcome of this call is unknown")


@pytest.mark.parametrize("arguments", ['{"text": ', "[1]", '{"text": "\\ud800"}'])
async def test_broken_arguments_are_never_sent(shared, arguments):
    with pytest.raises(ToolError, match="must be a JSON object"):
        await shared.toolsets[0].call(ToolCall("1", "echo", arguments))


async def test_a_cancelled_call_is_cancelled_on_the_server_and_spares_the_connection(sim, shared):
    run = asyncio.create_task(results(sim, shared.toolsets[0], Call("hang")))
    await until(lambda: "hang" in shared.noted("calls"))
    run.cancel()
    await until(lambda: shared.noted("cancelled"))
    assert await echoes(sim, shared.toolsets[0]) == "hello"
    assert len(shared.noted("pids")) == 1


@on_http
async def test_options_name_the_servers_own_tools(sim, own):
    await own.up()
    rules = {"echo": lambda arguments: arguments["text"] == "risky", "files.read": True}
    first = own.toolset(prefix="a", allow=["echo", "files.read"], approval=rules, idempotent=["echo"])
    agent = agent_on(sim, tools=[first, own.toolset(prefix="b", allow=["echo"], approval=True)])
    read = name_for("a", "files.read")
    calls = [Call("a_echo", {"text": "risky"}), Call(read), Call("b_echo", {"text": "safe"})]
    sim.script = [Call("a_echo", {"text": "safe"}), Call("a_crash"), Reply(calls=calls), "Done."]
    paused = await agent.run("Go.")
    assert sim.requests[0].tools == ["a_echo", read, "b_echo"]
    assert (len(paused.approvals), own.noted("calls")) == (3, ["echo"])
    await agent.resume(paused.session, approvals={each.id: each.call.name == read for each in paused.approvals})
    assert own.noted("calls") == ["echo", "files.read"]
    assert [first.tool(spec).idempotent for spec in await first.discover()] == [True, False]

    with pytest.raises(ConfigError, match=r"no tool 'ecko'.*'echo'"):
        await echoes(sim, own.toolset(approval=["ecko"]))
    with pytest.raises(ConfigError, match="Two tools are named"):
        await agent_on(sim, tools=[own.toolset(), own.toolset()]).run("Go.")


@on_both
async def test_a_drop_repeats_no_call_and_never_changes_the_prefix(sim, own, sqlite):
    await own.up()
    toolset = own.toolset()
    (crashed,) = await results(sim, toolset, Call("crash"), store=sqlite)
    assert crashed.is_error and "outcome of this call is unknown" in crashed.text
    (own.folder / "down").touch()
    own.kill()
    restarted = own.toolset()  # As in a new process, it knows the tools only from the store.
    for each in (toolset, restarted):
        assert re.match(r"Not run. The MCP server .* cannot be reached", await echoes(sim, each, store=sqlite))
    (own.folder / "reversed").touch()
    await own.up()
    assert await echoes(sim, toolset, store=sqlite) == await echoes(sim, restarted, store=sqlite) == "hello"
    assert own.noted("calls") == ["crash", "echo", "echo"]
    assert len({request.raw.partition(b'"messages"')[0] for request in sim.requests}) == 1
    assert all(request.read_tokens for request in sim.requests[1:])


@on_both
async def test_an_older_server_may_restart_between_calls_and_announce_new_tools(sim, own):
    (own.folder / "older").touch()
    await own.up()
    toolset = own.toolset()
    assert await echoes(sim, toolset) == "hello"
    if not own.is_http:
        os.kill(int(own.noted("pids")[0]), signal.SIGKILL)
        await until(lambda: not toolset._client._connection.is_usable)
    await own.up()
    assert await echoes(sim, toolset) == "hello"
    await results(sim, toolset, Call("grow"))
    await until(lambda: toolset._client._connection.tools_changed)
    assert "grown" in [spec.name for spec in await toolset.discover()]
    # Over HTTP the client tries to resume the answer. That it cannot connect does not mean that nothing ran.
    (crashed,) = await results(sim, toolset, Call("crash", {"after_s": 0.1}))
    assert "outcome of this call is unknown" in crashed.text and own.noted("calls").count("crash") == 1


@on_both
async def test_a_current_server_announces_new_tools_to_our_subscription(sim, own):
    await own.up()
    toolset = own.toolset()
    await results(sim, toolset, Call("grow"))
    await until(lambda: toolset._client._connection.tools_changed)
    assert "grown" in [spec.name for spec in await toolset.discover()]


async def test_a_late_server_holds_up_one_run_and_joins_when_it_can(sim, own, sqlite, monkeypatch):
    monkeypatch.setattr(client, "BRIEF_WAIT_S", 0.01)
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    await echoes(sim, own.toolset(), store=sqlite)
    (own.folder / "late").touch()
    late = own.toolset(connect_timeout_s=0.2)
    assert "cannot be reached" in await echoes(sim, late, store=sqlite)
    assert sim.requests[-1].tools == sim.requests[0].tools
    with pytest.raises(ConfigError, match="not known from an earlier run"):
        await echoes(sim, late, store="memory")
    (own.folder / "late").unlink()
    late.close()
    await until(lambda: not any(map(is_running, own.noted("pids")[1:])))


async def test_the_child_gets_no_provider_key_and_ends_with_its_toolset(sim, own, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "provider-key")
    toolset = MCP.stdio(sys.executable, SERVER, own.folder, env={"GIVEN": "yes"})
    await toolset.discover()
    environment = json.loads(await toolset.call(ToolCall("1", "environment", "{}")))
    assert environment["GIVEN"] == "yes" and not any(name.startswith("ANTHROPIC") for name in environment)
    del toolset
    gc.collect()
    await until(lambda: not is_running(own.noted("pids")[0]))


def test_a_child_that_ignores_the_end_of_its_input_does_not_outlive_the_program(own):
    (own.folder / "stubborn").touch()
    program = "import asyncio, sys, symloop.mcp as m, mcp.client.stdio as s; s.PROCESS_TERMINATION_TIMEOUT = 0.1; "
    program += "kept = m.MCP.stdio(*sys.argv[1:]); asyncio.run(kept.discover())"
    done = subprocess.run([sys.executable, "-c", program, sys.executable, SERVER, own.folder], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert not is_running(own.noted("pids")[0])


@on_http
async def test_secrets_stay_out_of_keys_logs_and_errors(sim, own, caplog):
    caplog.set_level(logging.DEBUG)
    (own.folder / "token").write_text("Bearer another")
    await own.up()
    toolset, missing = own.toolset(), MCP.stdio(f"no-such-server --token={SECRET}")
    with pytest.raises(ConfigError, match="HTTP 401") as refused:
        await echoes(sim, toolset)
    with pytest.raises(ConfigError, match=r"'no-such-server'.*No such file") as not_found:
        await echoes(sim, missing)
    (own.folder / "token").write_text(f"Bearer {SECRET}")
    assert await echoes(sim, toolset) == "hello"
    shown = [caplog.text, toolset.key, repr(toolset), missing.key]
    shown += [line for error in (refused, not_found) for line in traceback.format_exception(error.value)]
    assert SECRET not in "".join(shown)


def test_the_key_survives_a_new_token_and_tells_servers_apart():
    def key(token, url="https://tools.invalid/mcp", **options):
        return MCP.http(url, headers={"Authorization": token}, **options).key

    assert key("old") == key("new")
    assert len({key("old"), key("old", "https://tools.invalid/v2"), key("old", prefix="a"), key("old", allow=[])}) == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MCP.http("tools.invalid/mcp"), "must be like"),
        (lambda: MCP.http("http://tools.invalid:port"), "must be like"),
        (lambda: MCP.http("http://tools.invalid", headers={"Authorization": "token\n"}), "one line of ASCII"),
        (lambda: MCP.stdio(["python", "server.py"]), "word by word"),
        (lambda: MCP.stdio("server", env={"TOKEN": None}), "must be a string"),
        (lambda: MCP.stdio("server", approval="delete"), "must be a list"),
        (lambda: MCP.stdio("server", connect_timeout_s=0), "above zero"),
    ],
)
def test_bad_settings_are_refused_at_once(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
