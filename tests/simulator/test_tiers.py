"""The tiers' endpoints, through the SDKs' own methods, which check the answers' shapes."""

import json

import anthropic
import openai
import pytest

from symloop.clock import VirtualClock
from symloop.simulator import RateLimit, Simulator, Tiers

HELLO = {"model": "claude-sonnet-5-6", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}


def strict(client):
    return client.with_options(max_retries=0, _extra_kwargs={"_strict_response_validation": True})


async def test_a_message_batch_runs_in_no_order_at_half_price_until_it_expires():
    sim = Simulator(clock=VirtualClock(), tiers=Tiers(batch_s=86_400 * 1.3))
    client = strict(sim.anthropic())
    await client.messages.create(**HELLO)
    full_price, ids = sim.bill, [f"request-{number}" for number in range(10)]
    batch = await client.messages.batches.create(requests=[{"custom_id": each, "params": HELLO} for each in ids])
    assert (batch.processing_status, batch.request_counts.processing) == ("in_progress", 10)
    sim.clock.advance(86_400)
    results = [result async for result in await client.messages.batches.results(batch.id)]
    assert [each.result.type for each in results] == ["succeeded"] * 7 + ["expired"] * 3
    assert [each.custom_id for each in results] != ids == sorted(each.custom_id for each in results)
    assert results[0].result.message.usage.service_tier == "batch"
    assert sim.bill == full_price + 7 * full_price / 2
    assert [each.id async for each in client.messages.batches.list()] == [batch.id]


@pytest.mark.parametrize(
    "requests",
    [[], [("a", {}), ("a", {})], [("not/allowed", {})], [("a", {"max_tokens": 0})], [("a", {"stream": True})]],
)
async def test_a_message_batch_that_breaks_a_rule_is_refused(requests):
    requests = [{"custom_id": key, "params": HELLO | fields} for key, fields in requests]
    with pytest.raises(anthropic.BadRequestError):
        await Simulator().anthropic().messages.batches.create(requests=requests)


@pytest.mark.parametrize(("second_model", "status"), [("gpt-6.2-sol", "completed"), ("gpt-4.1", "failed")])
async def test_a_file_batch_takes_one_model(second_model, status):
    client = strict(Simulator().openai())
    lines = [
        {"custom_id": key, "method": "POST", "url": "/v1/responses", "body": {"model": model, "input": "Hello"}}
        for key, model in (("a", "gpt-6.2-sol"), ("b", second_model))
    ]
    file = await client.files.create(file=("in.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
    batch = await client.batches.create(input_file_id=file.id, endpoint="/v1/responses", completion_window="24h")
    batch = await client.batches.retrieve(batch.id)
    assert (batch.status, bool(batch.output_file_id)) == (status, status == "completed")


async def test_a_background_window_is_only_for_models_that_have_it():
    sim = Simulator(["Done."], VirtualClock(), tiers=Tiers(background_s=60))
    client, asked = sim.openai(), {"input": "Hi", "background": True, "background_options": {"completion_window": "2h"}}
    with pytest.raises(openai.BadRequestError, match="not available"):
        await client.responses.create(model="gpt-4.1", **asked)
    response = await client.responses.create(model="gpt-6.2-sol", **asked)
    assert (response.status, sim.bill) == ("queued", 0)
    sim.clock.advance(60)
    assert (await client.responses.retrieve(response.id)).output_text == "Done."


async def test_a_rate_limit_refuses_for_nothing_and_says_when_to_come_back():
    sim = Simulator(clock=VirtualClock(), rate_limit=RateLimit(requests=1))
    client = strict(sim.anthropic())
    await client.messages.create(**HELLO)
    bill = sim.bill
    with pytest.raises(anthropic.RateLimitError) as refused:
        await client.messages.create(**HELLO)
    headers = refused.value.response.headers
    assert (headers["retry-after"], headers["anthropic-ratelimit-requests-remaining"], sim.bill) == ("60", "0", bill)
    sim.clock.advance(60)
    await client.messages.create(**HELLO)
