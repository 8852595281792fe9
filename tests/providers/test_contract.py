"""What holds on every protocol. Changing the model is the only change."""

import asyncio
import hashlib
from base64 import b64encode
from decimal import Decimal

import anthropic
import pytest
from pydantic import BaseModel

from symloop import Budget, CachePolicy, Media, ProviderError, ToolError, UsageError
from symloop.events import HoldExceeded, TextDelta, ThinkingDelta
from symloop.providers import Anthropic
from symloop.simulator import Call, Fault, Reply
from symloop.store import open_store
from tests.kit import assert_each_reads_the_last, looks_up, of_type
from tests.providers.kit import PROTOCOLS, agent_over, agent_with, ask

PICTURE = Media(b"\x89PNG not really", "image/png")
PAPER = Media(b"%PDF-1.4 /Type /Page", "application/pdf")
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@pytest.fixture
async def over_loopback(protocol, sim, monkeypatch):
    """The model, reached over HTTP: by name where it has one, and else through the cloud's own client."""
    model_id = PROTOCOLS[protocol][1]
    with sim.serve() as url:
        for name, value in sim.environ(url).items():
            monkeypatch.setenv(name, value)
        if protocol == "bedrock":
            client = anthropic.AsyncAnthropicBedrock(base_url=url, aws_region="us-east-1", api_key="dummy")
        elif protocol == "vertex":
            client = anthropic.AsyncAnthropicVertex(base_url=url, region="global", project_id="p", access_token="dummy")
        else:
            yield f"{protocol}:{model_id}"
            return
        async with client:
            yield Anthropic(model_id, client)


@both_ways
async def test_two_turns_with_a_tool_are_signed_for_and_billed_exactly(protocol, over_loopback, sim, sqlite, streamed):
    sim.script = [Reply("Looking.", [Call("lookup", {"order": 7})], thinking="Which?"), "Shipped.", "Welcome."]
    agent = agent_with(over_loopback, store=sqlite, budget=Budget(usd=5, name="team"))
    first = await ask(agent, "Where is order 7?", streamed=streamed, session="s")
    second = await ask(agent, "Thanks.", streamed=streamed, session="s")

    assert (first.output, second.output) == ("Shipped.", "Welcome.")
    assert [(request.protocol, request.status) for request in sim.requests] == [(protocol, 200)] * 3
    assert "Order 7 has shipped." in sim.requests[1].results[0]
    assert second.usage.cache_read_tokens == sim.requests[2].read_tokens > 0

    await open_store(sqlite).close()
    store = open_store(sqlite)
    (balance,) = await store.balances(name="team")
    assert first.cost + second.cost == balance.spent.usd == sim.bill > 0
    assert (balance.spent.tokens, balance.held.pico, balance.uncertain.pico) == (sim.billed_tokens, 0, 0)
    assert (await store.verify()).ok
    if protocol not in ("bedrock", "vertex"):  # Their clients edit the body after it was hashed.
        ledger = repr(await store.entries())
        assert all(hashlib.sha256(request.raw).hexdigest() in ledger for request in sim.requests)


@both_ways
async def test_invalid_counts_stop_the_tools_and_leave_the_hold_charged(over_loopback, sim, streamed):
    ran = []
    counts = dict.fromkeys(("input_tokens", "output_tokens", "prompt_tokens", "completion_tokens"), -1)
    sim.script = Reply(calls=[Call("act")], usage=counts)

    def act():
        ran.append(True)

    with pytest.raises(UsageError) as raised:
        await ask(agent_with(over_loopback, tools=[act]), "Go.", streamed=streamed)
    assert not ran
    assert raised.value.uncertain_cost >= sim.bill > 0


@both_ways
@pytest.mark.parametrize("fault", [Fault.stream_error(), Fault.cut(), Fault.garbage()], ids=lambda fault: fault.kind)
async def test_a_failure_after_http_200_is_retried_and_stays_charged(sim, protocol, fault, streamed):
    sim.script = [fault, "Done."]
    result = await ask(agent_over(sim, protocol), "Hi", streamed=streamed)
    assert result.output == "Done."
    assert result.cost == sim.requests[1].cost
    assert result.uncertain_cost >= sim.requests[0].cost > 0


async def test_the_providers_own_error_costs_nothing(sim, protocol):
    sim.script = [Fault.status(429, retry_after_s=1), Fault.status(503), "Done."]
    result = await agent_over(sim, protocol).run("Hi")
    assert (result.output, result.cost, result.uncertain_cost) == ("Done.", sim.bill, 0)


async def test_a_prompt_over_the_window_has_one_name_and_is_not_retried(sim, protocol):
    sim.bytes_per_token = 1
    with pytest.raises(ProviderError) as raised:
        await agent_over(sim, protocol).run("word " * 220_000)
    assert (raised.value.kind, raised.value.uncertain_cost, len(sim.requests)) == ("context_length_exceeded", 0, 1)


@both_ways
@pytest.mark.parametrize(
    ("stop", "outcome"), [("refusal", "refused"), ("max_tokens", "truncated"), ("brand_new", "unknown_stop")]
)
async def test_each_ending_is_an_outcome(sim, protocol, streamed, stop, outcome):
    sim.script = Reply("Well", stop=stop)
    result = await ask(agent_over(sim, protocol), "Hi", streamed=streamed)
    assert (result.outcome, result.cost) == (outcome, sim.bill)


async def test_text_and_thinking_are_streamed_once(sim, protocol):
    sim.script = Reply("It has shipped, and arrives on Monday.", thinking="Let me see, it is order seven.")
    events = [event async for event in agent_over(sim, protocol).stream("Hi")]
    assert "".join(event.text for event in of_type(events, TextDelta)) == "It has shipped, and arrives on Monday."
    hidden = protocol == "openai-chat"
    assert "".join(event.text for event in of_type(events, ThinkingDelta)) == "Let me see, it is order seven." * (
        not hidden
    )


async def test_typed_output(sim, protocol):
    class Status(BaseModel):
        order: int

    sim.script = Call("final_answer", {"order": 7})
    assert (await agent_over(sim, protocol, output_type=Status).run("Hi")).output == Status(order=7)


async def test_parallel_results_and_errors_reach_the_model(sim, protocol):
    def check(order: int):
        if order == 2:
            raise ToolError("No such order.")
        return 'Fine "é\n'

    sim.script = [Reply(calls=[Call("check", {"order": 1}), Call("check", {"order": 2})])]
    await agent_over(sim, protocol, tools=[check]).run("Hi")
    fine, failed = sim.requests[1].results
    assert fine == 'Fine "é\n'
    assert failed.endswith("No such order.")
    assert failed.startswith("Error:") or b'"is_error":true' in sim.requests[1].raw


@pytest.mark.parametrize("cache", [None, "off"])
async def test_images_and_pdfs_travel_in_prompts_and_in_results(sim, protocol, cache):
    def scan():
        return ["Two files.", PICTURE, PAPER]

    sim.script = [Reply(calls=[Call("scan"), Call("scan")]), "Seen."]
    events = []
    agent = agent_over(sim, protocol, tools=[scan], cache=cache, subscribers=[events.append])
    assert (await agent.run(["Look.", PICTURE, PAPER], budget=Budget(usd=100))).output == "Seen."
    assert [sim.requests[1].raw.count(b64encode(media.data)) for media in (PICTURE, PAPER)] == [3, 3]
    assert not of_type(events, HoldExceeded)


@pytest.mark.parametrize("cache", [None, "ladder", "automatic"])
async def test_each_request_reads_what_the_last_one_cached(sim, protocol, cache):
    if (protocol, cache) == ("bedrock", "automatic"):
        pytest.skip("Bedrock has no top-level marker")
    sim.script = looks_up(4)
    agent = agent_over(sim, protocol, cache=cache)
    result = await agent.run("Hi")
    await agent.run("Again", session=result.session)
    assert_each_reads_the_last(sim.requests)
    assert all(request.input_tokens - request.read_tokens - request.write_tokens < 10 for request in sim.requests)


@pytest.mark.parametrize(
    ("protocol", "ttl", "usd"),
    [("anthropic", "5m", "2.5"), ("bedrock", "1h", "4"), ("openai", "30m", "2.5"), ("openai", "12h", "5")],
)
async def test_a_write_whose_ttl_the_reply_leaves_out_is_priced_at_the_one_asked_for(sim, protocol, ttl, usd):
    claude = {"input_tokens": 0, "cache_creation_input_tokens": 1000}
    gpt = {"input_tokens": 1000, "input_tokens_details": {"cache_write_tokens": 1000}}
    sim.script = Reply("Hi", usage={"output_tokens": 0} | (gpt if protocol == "openai" else claude))
    assert (await agent_over(sim, protocol, cache=f"ladder:{ttl}").run("Hi")).cost == Decimal(usd) / 1000


async def test_runs_that_start_together_write_the_prefix_once(sim, protocol):
    agent = agent_over(sim, protocol, cache="prefix")
    await asyncio.gather(*(agent.run(f"Question {number}") for number in range(10)))
    assert sum(request.write_tokens > 0 for request in sim.requests) == 1


async def test_a_long_tool_is_kept_alive_cheaply(sim, protocol):
    async def build():
        await sim.clock.sleep(2400)
        return "Built."

    sim.script = lambda request: "Done." if request.results else Call("build")
    policy = CachePolicy("ladder", keep_alive=True)
    result = await agent_over(sim, protocol, tools=[build], cache=policy, tool_timeout_s=9000).run("Go")
    first, *refreshes, last = sim.requests
    assert refreshes
    assert all(request.output_tokens <= 16 and not request.write_tokens for request in refreshes)
    assert last.read_tokens == first.write_tokens > 0
    assert result.cost == sim.bill


@pytest.mark.parametrize("instructions", ["", ["One.", 'Two "é".']])
@pytest.mark.parametrize("tools", [{}, {"tools": []}])
async def test_any_mix_of_tools_and_instructions_is_a_valid_request(sim, protocol, instructions, tools):
    result = await agent_over(sim, protocol, instructions=instructions, **tools).run(["Hi", "there"])
    assert (result.outcome, sim.requests[0].prompt) == ("done", "there")


async def test_concurrent_runs_never_overspend_at_one_token_per_byte(sim, protocol):
    sim.bytes_per_token, sim.miss_rate, sim.script = 1, 0.5, looks_up(50)
    events, budget = [], Budget(usd="0.60")
    agent = agent_over(sim, protocol, max_output_tokens=300, subscribers=[events.append])
    results = await asyncio.gather(*(agent.run(f"注文 {number}", budget=budget) for number in range(5)))
    assert {result.outcome for result in results} == {"budget_exhausted"}
    assert 0.45 < sim.bill <= 0.6
    assert not of_type(events, HoldExceeded)


@pytest.mark.parametrize("protocol", ["anthropic", "bedrock", "vertex", "openai"])
async def test_the_providers_count_lets_a_prompt_fit_that_its_bytes_would_not(sim, protocol):
    result = await agent_over(sim, protocol, max_output_tokens=300).run("word " * 20_000, budget=Budget(tokens=40_000))
    assert result.outcome == "done"
    assert [request.status for request in sim.count_requests] == [200]
