"""Sessions on a server that we did not write: llama.cpp, on all three of its protocols.

Run with SYMLOOP_TEST_LLAMA=1 and micromamba on the PATH. The first run installs llama.cpp from conda-forge and
converts a small model, in the user's cache folder. The server ignores markers, so this checks wire and accounts.
"""

import os
import re
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import platformdirs
import pytest

from symloop import Agent, Budget, Prices, ProviderError
from symloop.events import HoldExceeded
from symloop.providers import Anthropic, OpenAI, OpenAIChat
from symloop.store import open_store
from tests.kit import of_type
from tests.providers.kit import ask

pytestmark = [
    pytest.mark.skipif(os.environ.get("SYMLOOP_TEST_LLAMA") != "1", reason="set SYMLOOP_TEST_LLAMA=1 to run"),
    pytest.mark.timeout(1800),
]
on_each_protocol = pytest.mark.parametrize(("kind", "path"), [(Anthropic, ""), (OpenAIChat, "/v1"), (OpenAI, "/v1")])

FILES = Path(__file__).parent / "llama"
HOME = platformdirs.user_cache_path("symloop") / "llama"
PROGRAMS, MODEL = HOME / "env" / "bin", HOME / "smollm2.gguf"


def install():
    partial = MODEL.with_suffix(".partial")
    channel = ("--override-channels", "-c", "conda-forge")
    for command in (
        ("micromamba", "create", "-qy", "-p", PROGRAMS.parent, *channel, "llama.cpp=*=cpu*", "python=3.12", "pip"),
        (PROGRAMS / "python", "-m", "pip", "install", "-q", "gguf", "ml_dtypes", "huggingface_hub", "safetensors"),
        (PROGRAMS / "python", FILES / "convert.py", partial),
    ):
        subprocess.run(command, check=True)
    partial.rename(MODEL)


@pytest.fixture(scope="module")
def server():
    if not MODEL.exists():
        install()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --offline --no-ui --metrics --threads 1 --parallel 1 -c 2048 --temp 0"
    command = [PROGRAMS / "llama-server", "-m", MODEL, "--chat-template-file", FILES / "chat.jinja", *flags.split()]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command) as process:
        try:
            while not is_ready(url):
                assert process.poll() is None, "llama-server stopped"
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def is_ready(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    return False


def work_done(url):
    """The tokens that the server has read afresh and has written, by its own meters."""
    meters = httpx2.get(f"{url}/metrics", trust_env=False).text
    names = ("prompt_tokens_total", "tokens_predicted_total")
    return [int(re.search(rf"^llamacpp:{name} (\d+)", meters, re.MULTILINE)[1]) for name in names]


@on_each_protocol
@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
async def test_the_ledger_of_a_session_equals_what_the_server_counted(server, sqlite, kind, path, streamed):
    asked, events = [], []

    def weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "sunny"

    prices = Prices.per_million(input=1, output=1000, cache_read=0)
    agent = Agent(
        model=kind("smollm2", base_url=server + path, prices=prices),
        instructions="Answer briefly.",
        tools=[weather],
        max_output_tokens=48,
        max_steps=4,
        store=sqlite,
        budget=Budget(usd=5, name="llama"),
        subscribers=[events.append],
    )
    before = work_done(server)
    first, second = [
        await ask(agent, f"What is the weather in {city}?", streamed=streamed, session="s")
        for city in ("Paris", "Rome")
    ]
    read, written = (after - earlier for after, earlier in zip(work_done(server), before, strict=True))

    assert asked == ["Paris", "Rome"]
    assert (first.outcome, second.outcome) == ("done", "done")
    usage = first.usage + second.usage
    assert (usage.uncached_tokens, usage.output_tokens) == (read, written)
    assert usage.cache_read_tokens > 0
    (balance,) = await open_store(sqlite).balances(name="llama")
    assert balance.spent == ((read + 1000 * written) * 10**6, usage.total_tokens)
    assert (balance.held.pico, balance.uncertain.pico, of_type(events, HoldExceeded)) == (0, 0, [])
    assert (await open_store(sqlite).verify()).ok


@on_each_protocol
async def test_a_prompt_over_its_window_is_named_and_costs_nothing(server, kind, path):
    model = kind("smollm2", base_url=server + path, prices=Prices.per_million(input=1, output=1))
    with pytest.raises(ProviderError) as raised:
        await Agent(model=model).run("word " * 3000)
    assert (raised.value.kind, raised.value.uncertain_cost) == ("context_length_exceeded", 0)
