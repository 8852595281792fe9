"""The CPU parts of `benchmarks.meter`: a meter beside the SDK's own call, and the gateway beside LiteLLM's proxy."""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from statistics import median

import anthropic
import httpx2
from aiohttp import web

from symloop import Budget, Meter
from symloop.server.credentials import issue_token
from symloop.simulator import Simulator
from tests.integrations.processes import reserve_port

MODEL_ID = "claude-sonnet-5-6"
STEPS_OF_SIZE = {"11 KB": 2, "400 KB": 330, "4 MB": 3300}
ROUNDS, CALLS = 5, 20
TOOLS = [{"name": "lookup", "description": "Look a key up.", "input_schema": {"type": "object"}}]
LITELLM_DOWNLOADS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
CANNED = [sys.executable, "-m", "benchmarks.meter_cpu"]

_conversations = count()


def requests(steps, *, length):
    """Conversations that are each met at this many steps, and go on for `length` requests."""
    while True:
        number = next(_conversations)
        messages = [{"role": "user", "content": f"Task {number}."}]
        for step in range(steps + length - 1):
            call = {"type": "tool_use", "id": f"toolu_{number}_{step}", "name": "lookup", "input": {"key": step}}
            text = "The value is this. " * (52 if step < steps else 2)
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": text}
            messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
            if step + 1 >= steps:
                head = {"model": MODEL_ID, "max_tokens": 4096, "system": "Be brief. " * 800, "tools": TOOLS}
                yield head | {"messages": messages.copy()}


def reply_to(content):
    usage = {"input_tokens": 3, "cache_read_input_tokens": len(content) // 5, "output_tokens": 20}
    call = {"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": {"key": 1}}
    reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL_ID, "content": [call]}
    return reply | {"stop_reason": "tool_use", "usage": usage}


def canned(request):
    return httpx2.Response(200, json=reply_to(request.content))


def serve_canned(port):
    async def answer(request):
        return web.json_response(reply_to(await request.read()))

    app = web.Application(client_max_size=2**25)
    app.router.add_post("/v1/messages", answer)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None)


def ms_per_call(client, bodies, runner):
    """Of all of this process's threads. The first request, which opens the conversation, is not timed."""

    async def send(batch):
        for body in batch:
            await client.messages.create(**body)

    def timed(batch):
        start = time.process_time()
        if isinstance(client, anthropic.AsyncAnthropic):
            runner.run(send(batch))
        else:
            for body in batch:
                client.messages.create(**body)
        return (time.process_time() - start) * 1000 / len(batch)

    timed(bodies[:1])
    return timed(bodies[1:])


def meter_cpu():
    small, large, huge = ((size, steps, CALLS + 1) for size, steps in STEPS_OF_SIZE.items())
    unseen = [(f"{size}, never seen before", steps, 1) for size, steps, _ in (small, large)]
    with server(CANNED, {}) as (_, http):
        options = {"api_key": "key", "base_url": str(http.base_url)}
        clients = anthropic.AsyncAnthropic(**options), anthropic.Anthropic(**options)
        compare("CPU ms a call, on loopback", clients, [small, large, huge, *unseen])
    transport = httpx2.MockTransport(canned)
    clients = (
        anthropic.AsyncAnthropic(http_client=httpx2.AsyncClient(transport=transport), **options),
        anthropic.Anthropic(http_client=httpx2.Client(transport=transport), **options),
    )
    compare("The same, with no HTTP at all", clients, [small, large])


def compare(title, clients, shapes):
    print(f"{title:<36}{'the SDK':>9}{'a meter with a budget adds':>28}")
    with asyncio.Runner() as runner:
        for name, steps, length in shapes:
            for kind, plain in zip(("async", "sync"), clients, strict=True):
                metered, rounds = Meter(budget=Budget(usd=10**6)).wrap(plain), []
                calls = CALLS if steps < 100 else CALLS // 4
                for _ in range(ROUNDS if steps < 1000 else 1):
                    bodies = list(islice(requests(steps, length=length), calls + 1))
                    rounds.append((ms_per_call(plain, bodies, runner), ms_per_call(metered, bodies, runner)))
                own, added = median(own for own, _ in rounds), median(both - own for own, both in rounds)
                print(f"{f'{name}, {kind}':<36}{own:>9.2f}{added:>28.2f}")


@contextmanager
def server(command, environment):
    """A server process and a client of it, once it answers."""
    port = reserve_port()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen([*command, "--port", str(port)], env=os.environ | environment, **quiet) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx2.TransportError):
                    http.get("/")
                    break
                time.sleep(0.2)
            assert process.poll() is None, f"{command[0]} did not start"
            yield process, http
        finally:
            process.terminate()


def cpu_ms(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")


def gateway_cpu(litellm):
    symloop = [sys.executable, "-m", "symloop"]
    os.environ.update(SYMLOOP_TOKEN_SECRET="s" * 32, SYMLOOP_ADMIN_KEY="benchmark")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        upstream = str(stack.enter_context(server(CANNED, {}))[1].base_url)
        environment = Simulator.environ(upstream) | {"XDG_CONFIG_HOME": folder}
        serve = [*symloop, "serve", "--gateway", "--store", f"sqlite:///{folder}/ledger.db"]
        process, http = stack.enter_context(server(serve, environment))
        for budget in ("user-daily", "server-daily"):
            http.put(f"/api/budgets/{budget}", json={"usd": "1000"}, headers={"x-admin-key": "benchmark"})
        proxies = {"gateway, SQLite ledger": (process, http, "/anthropic/v1/messages", issue_token("ann"))}
        if litellm:
            model = {"model": f"anthropic/{MODEL_ID}", "api_base": upstream, "api_key": "simulated"}
            config = {"model_list": [{"model_name": MODEL_ID, "litellm_params": model}]}
            Path(folder, "litellm.yaml").write_text(json.dumps(config))
            command = [litellm, "--config", f"{folder}/litellm.yaml", "--host", "127.0.0.1", "--telemetry", "False"]
            offline = {f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_DOWNLOADS}
            offline["LITELLM_MASTER_KEY"] = "sk-benchmark-" + "k" * 32
            started = stack.enter_context(server(command, environment | offline))
            proxies["LiteLLM, no database"] = (*started, "/v1/messages", offline["LITELLM_MASTER_KEY"])
        sizes = dict(islice(STEPS_OF_SIZE.items(), 2))
        print(f"{'CPU ms a request, in the proxy':<36}" + "".join(f"{size:>9}" for size in sizes))
        for name, proxy in proxies.items():
            print(f"{name:<36}" + "".join(f"{proxy_ms(*proxy, steps=steps):>9.2f}" for steps in sizes.values()))


def proxy_ms(process, http, path, token, *, steps):
    headers = {"x-api-key": token, "anthropic-version": "2026-10-21"}
    bodies = requests(steps, length=CALLS)

    def send(calls):
        for body in islice(bodies, calls):
            http.post(path, json=body, headers=headers).raise_for_status()

    send(CALLS)
    start = cpu_ms(process)
    send(ROUNDS * CALLS)
    return (cpu_ms(process) - start) / (ROUNDS * CALLS)


if __name__ == "__main__":
    serve_canned(int(sys.argv[-1]))
