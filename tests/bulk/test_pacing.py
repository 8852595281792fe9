import asyncio

import pytest

from symloop import ProviderError
from symloop.metering.rate_limits import Load, RateLimits
from symloop.simulator import Fault, RateLimit
from tests.bulk.kit import answers, documents, extractor, outputs, simulator


@pytest.mark.parametrize(
    ("provider", "limit"),
    [
        ("claude", {}),
        ("responses", {}),
        ("claude", {"sends_headers": False}),
        ("claude", {"refills_steadily": False}),
        ("chat", {"refills_steadily": False, "sends_headers": False}),
    ],
)
async def test_gathered_runs_slow_down_together_to_about_the_limit(provider, limit):
    sim = simulator(rate_limit=RateLimit(requests=50, **limit))
    agent, began = extractor(sim, provider, instructions=""), sim.clock.now()
    results = await asyncio.gather(*map(agent.run, documents(120, words=1)))
    assert outputs(results) == answers(120)
    assert sum(request.status == 429 for request in sim.requests) < 60
    assert sim.clock.now() - began < 130


async def test_a_limit_on_tokens_is_kept_to_as_well():
    sim = simulator(rate_limit=RateLimit(input_tokens=30_000))
    results = await extractor(sim, instructions="").run_many(documents(80), concurrency=16)
    assert outputs(results) == answers(80)
    assert sum(request.status == 429 for request in sim.requests) < 10


async def test_refusals_that_say_nothing_of_the_wait_are_backed_away_from():
    def script(request):
        return Fault.status(429) if len(sim.requests) > 5 and request.started_at < began + 60 else "Done."

    sim = simulator(script)
    began = sim.clock.now()
    assert outputs(await extractor(sim).run_many(documents(30, words=1), concurrency=10)) == ["Done."] * 30
    assert sum(request.status == 429 for request in sim.requests) < 25


async def test_an_account_that_refuses_everything_still_fails_each_run():
    sim = simulator(lambda request: Fault.status(429, retry_after_s=1))
    results = await extractor(sim, max_attempts=2).run_many(documents(5, words=1))
    assert [type(result) for result in results] == [ProviderError] * 5
    assert len(sim.requests) == 10


@pytest.mark.parametrize(
    ("limit", "remaining", "reset", "wait_s"),
    [
        ("600", "0", "1m0s", 0.1),
        ("60", "0", "500ms", 1 / 120),
        ("60", "0", "", 1),
        ("-1", "-1", "0", 0),
        ("x", "", "", 0),
    ],
)
def test_headers_are_read_as_servers_write_them(limit, remaining, reset, wait_s):
    headers = {f"x-ratelimit-{name}-requests": value for name, value in locals().items() if name != "wait_s"}
    limits = RateLimits()
    limits.read_headers(headers, sent_then=Load(), sent_at=0, now=0)
    assert limits.wait_s(Load(1), now=0) == pytest.approx(wait_s)
