"""The server as a process: connections that end early, signals, restarts, the demo and the wheel."""

import asyncio
import http.client
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from symloop.cli import main
from symloop.messages import json_bytes
from symloop.server.limits import MAX_OTHER_BYTES, MAX_PROMPT_BYTES
from symloop.simulator import Call, Fault
from symloop.store import open_store
from tests.integrations.processes import is_listening
from tests.kit import assert_each_reads_the_last
from tests.server.kit import ADMIN, AGENTS, GLOBAL, SETTINGS, as_user, asking, serving, wait_until

ROOT = Path(__file__).parents[2]


def connection(server):
    return closing(http.client.HTTPConnection(server.base_url.host, server.base_url.port, timeout=60))


def test_a_body_over_the_limit_is_refused_before_it_is_sent(server):
    with connection(server) as raw:
        raw.request("POST", "/v1/messages", headers=as_user() | {"content-length": MAX_PROMPT_BYTES + 1})
        response = raw.getresponse()
        assert response.status == 413 and b"32 MiB" in response.read()
    of_unknown_length = iter([b" " * MAX_OTHER_BYTES, b"{}"])
    assert server.put(SETTINGS, content=of_unknown_length, headers=as_user()).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("leaves_during", ["call", "tool"])
def test_a_client_that_leaves_ends_its_run_and_its_holds(server, provider, tmp_path, stream, leaves_during):
    has_left = threading.Event()

    async def play(request):
        if request.prompt != "Hello":
            return "Yes."
        if leaves_during == "call":
            await asyncio.to_thread(has_left.wait, 60)
        return Call("wait_for", {"path": str(tmp_path / "no")})

    provider.script = play
    before, session = server.pot(), f"{stream}-{leaves_during}"
    with connection(server) as raw:
        body = json_bytes(asking("Hello", model="shop", stream=stream))
        raw.request("POST", "/v1/messages", body, as_user(session=session))
        column = "held" if leaves_during == "call" else "spent"
        wait_until(lambda: server.pot()[column] > before[column])
    # The next turn can only start once that run has ended.
    assert server.ask("Are you there?", model="shop", session=session).status_code == 200
    has_left.set()  # The abandoned call is read to its end, and settled at its real cost.
    wait_until(lambda: server.pot()["held"] == 0)
    after = server.pot()
    assert len(provider.requests) == 2
    charged = sum(after.values()) - sum(before.values())
    assert charged == sum(request.cost for request in provider.requests)
    assert "Traceback" not in server.output.read_text()


def test_sigterm_drains_and_settles_and_a_restart_finds_everything(tmp_path, environment, provider):
    store, release = f"sqlite:///{tmp_path}/server.db", tmp_path / "release"
    scripts = {
        "Finish": [Call("wait_for", {"path": str(release)}), "Finished."],
        "Hang": [Call("lookup", {"order": 1}), Fault.silence()],
    }
    provider.script = lambda request: scripts[request.prompt][request.step] if request.prompt in scripts else "Yes."
    arguments = (*AGENTS, "--store", store, "--drain-s", "2")
    with serving(tmp_path, *arguments, **environment) as server, ThreadPoolExecutor() as pool:
        server.put(GLOBAL, json={"enabled": False}, headers=ADMIN)
        server.put(SETTINGS, json={"enabled": True}, headers=as_user())
        server.put("/api/budgets/server-daily", json={"usd": 7}, headers=ADMIN)
        asked = [pool.submit(server.ask, prompt, model="shop", session=prompt) for prompt in scripts]
        wait_until(lambda: len(provider.requests) == 3)
        server.put("/api/sessions/Finish/prompt-caching", json={"strategy": "ladder"}, headers=as_user())
        server.process.terminate()
        wait_until(lambda: not is_listening(server.base_url.port))
        release.touch()
        finished, stopped = (each.result() for each in asked)
        server.process.join()
    assert finished.json()["content"][0]["text"] == "Finished."
    assert (stopped.status_code, stopped.headers["x-should-retry"]) == (503, "false")
    assert server.process.exitcode == 0 and len(server.output.read_text().splitlines()) == 4
    report = asyncio.run(open_store(store).entries(limit=1000))
    assert [entry.fields["reason"] for entry in report if entry.fields["kind"] == "uncertain"] == ["CancelledError"]

    with serving(tmp_path, *arguments, **environment) as server:
        assert server.pot()["held"] == 0
        own = server.get("/api/sessions/Finish/prompt-caching", headers=as_user()).json()
        assert (own["global_default"], own["user_override"], own["strategy"]) == (False, True, "ladder")
        assert server.get("/api/budgets", headers=ADMIN).json()["limits"][0]["usd"] == "7.00"
        assert sum(hour["calls"] for hour in server.get("/api/activity", headers=ADMIN).json()["buckets"]) == 3
        server.ask("Finish", "Finished.", "Again?", model="shop", session="Finish").raise_for_status()
    assert_each_reads_the_last(provider.requests[-2:])


def test_mistakes_on_the_command_line_are_explained(server, capsys, monkeypatch):
    def error_of(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        assert ended.value.code == 2
        return capsys.readouterr().err

    monkeypatch.setattr(sys, "path", list(sys.path))
    assert "no agent to serve" in error_of("serve")
    assert "either --demo" in error_of("serve", "--demo", AGENTS[0])
    assert "Add --gateway" in error_of("serve", AGENTS[0], "--allowance", "1")
    assert "Two agents" in error_of("serve", AGENTS[0], AGENTS[0])
    assert "--jwks-url" in error_of("serve", AGENTS[0], "--issuer", "me")
    assert "another --port" in error_of("serve", AGENTS[0], "--port", str(server.base_url.port))
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "symloop[server]" in error_of("serve", "--demo") and "symloop[server]" in error_of("token", "ann")


def test_the_wheel_has_the_page(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = {path.relative_to(ROOT).as_posix() for path in (ROOT / "symloop/server/page").iterdir()}
    with zipfile.ZipFile(wheel) as archive:
        assert "symloop/server/page/index.html" in files <= set(archive.namelist())
