import asyncio
import json

import pytest
from opentelemetry import trace
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai

from symloop import Budget, CachePolicy, ProviderError, StoreError, ToolError
from symloop.simulator import Call, Fault, Reply
from symloop.store import open_store
from symloop.telemetry import Tracing
from tests.integrations.traces import Traces
from tests.kit import MODEL_ID, agent_on, looks_up

CHAT = f"chat {MODEL_ID}"


@pytest.fixture
def traces(caplog):
    traces = Traces()
    yield traces
    assert traces.started == len(traces.named()), "a span was left open"
    assert [record.getMessage() for record in caplog.get_records("call")] == []


@pytest.fixture
def traced(sim, traces):
    return lambda content=False, **settings: agent_on(
        sim, subscribers=[Tracing(traces.provider, content=content)], **settings
    )


async def test_spans_carry_the_providers_counts_and_cost_under_the_conventions_names(sim, traces, traced):
    sim.script = looks_up(1)
    result = await traced(name="Support").run("Where is it?")
    assert traces.tree() == [("invoke_agent Support", [CHAT, "execute_tool lookup", CHAT])]
    for span, request in zip(traces.named("chat"), sim.requests, strict=True):
        expected = {
            gen_ai.GEN_AI_OPERATION_NAME: gen_ai.GenAiOperationNameValues.CHAT.value,
            gen_ai.GEN_AI_PROVIDER_NAME: gen_ai.GenAiProviderNameValues.ANTHROPIC.value,
            gen_ai.GEN_AI_REQUEST_MODEL: MODEL_ID,
            gen_ai.GEN_AI_RESPONSE_MODEL: MODEL_ID,
            gen_ai.GEN_AI_USAGE_INPUT_TOKENS: request.input_tokens,
            gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS: request.output_tokens,
            gen_ai.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS: request.read_tokens,
            gen_ai.GEN_AI_USAGE_CACHE_CREATION_INPUT_TOKENS: request.write_tokens,
            "symloop.cost.usd": float(request.cost),
        }
        assert span.kind is trace.SpanKind.CLIENT and expected.items() <= dict(span.attributes).items()
    (run,) = traces.named("invoke_agent")
    assert run.attributes["symloop.cost.usd"] == float(sim.bill)
    assert run.attributes[gen_ai.GEN_AI_CONVERSATION_ID] == result.session.id
    assert run.attributes[gen_ai.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS] > 0


def test_sub_agents_and_the_applications_spans_nest_across_threads(sim, traces, traced):
    def query() -> str:
        with traces.span("database"):
            return "rows"

    child = traced(name="Child", tools=[query])
    sim.script = [Call("Child", {"task": "Look."}), Call("query"), "Found.", "Done."]
    with traces.span("request"):
        traced(name="Parent", tools=[child.as_tool()]).run_sync("Go.")
    below = ("invoke_agent Child", [CHAT, ("execute_tool query", ["database"]), CHAT])
    assert traces.tree() == [("request", [("invoke_agent Parent", [CHAT, ("execute_tool Child", [below]), CHAT])])]


async def test_concurrent_runs_and_calls_keep_their_own_parents(sim, traces, traced):
    both = Reply(calls=[Call("lookup", {"order": 1}, id="a"), Call("lookup", {"order": 2}, id="b")])
    sim.script = lambda request: "Done." if request.step else both
    agent = traced()
    await asyncio.gather(*(agent.run("Go.") for _ in range(3)))
    await agent.run("Go.")
    assert traces.tree() == [("invoke_agent Agent", [CHAT, *["execute_tool lookup"] * 2, CHAT])] * 4
    assert not trace.get_current_span().get_span_context().is_valid


@pytest.mark.parametrize("content", [False, True])
async def test_content_is_recorded_only_when_asked_for(sim, traces, traced, content):
    async def echo(text: str) -> str:
        if text == "raise":
            raise ValueError("private exception")
        raise ToolError("private result" + "." * 40_000)

    calls = [Call("echo", {"text": "private argument"}), Call("echo", {"text": "raise"}), Call("private name")]
    sim.script = [Reply(calls=calls), "private answer"]
    await traced(content, tools=[echo]).run("private prompt", user="private user")
    assert sorted(traces.errors()) == [
        ("execute_tool echo", "ToolError"),
        ("execute_tool echo", "ValueError"),
        ("execute_tool invalid", "ToolError"),
    ]
    assert ("private" in traces.text()) == content and len(traces.text()) < 30_000
    if content:
        (run,) = traces.named("invoke_agent")
        assert json.loads(run.attributes[gen_ai.GEN_AI_OUTPUT_MESSAGES])[0]["parts"][0]["content"] == "private answer"
        assert "private argument" in traces.text() and "private result" in traces.text()
        used = {name for span in traces.named() for name in span.attributes if name.startswith("gen_ai.")}
        used.remove("gen_ai.usage.cache_write.input_tokens")  # The name that Anthropic's SDK uses.
        assert used <= {value for name, value in vars(gen_ai).items() if name.startswith("GEN_AI_")}


async def test_each_failed_attempt_has_a_span_with_what_it_may_have_cost(sim, traces, traced):
    sim.script = [Fault.status(529), Fault.disconnect()]
    with pytest.raises(ProviderError) as raised:
        await traced(max_attempts=2).run("Go.")
    refused, lost, run = (span.attributes for span in traces.named())
    assert len(traces.errors()) == 3 and "Simulated error" not in traces.text()
    assert refused["http.response.status_code"] == 529 and "symloop.cost.uncertain_usd" not in refused
    assert lost["symloop.cost.uncertain_usd"] == run["symloop.cost.uncertain_usd"] == float(raised.value.uncertain_cost)


async def test_unreported_usage_is_left_out_rather_than_zero(sim, traces, traced):
    sim.script = [Reply("Done.", usage=None)]
    await traced().run("Go.")
    (call,) = traces.named("chat")
    assert gen_ai.GEN_AI_USAGE_INPUT_TOKENS not in call.attributes
    assert call.attributes["symloop.cost.uncertain_usd"] > 0


async def test_a_cancel_ends_every_span_from_the_inside_out(sim, traces, traced):
    arrived = asyncio.Event()

    async def script(request):
        if request.prompt == "Go.":
            return Call("Child", {"task": "Look."})
        arrived.set()
        return await asyncio.Future()

    sim.script = script
    run = asyncio.create_task(traced(tools=[agent_on(sim, name="Child").as_tool()]).run("Go."))
    await arrived.wait()
    run.cancel()
    await asyncio.wait([run])
    names = [CHAT, "invoke_agent Child", "execute_tool Child", "invoke_agent Agent"]
    assert traces.errors() == [(name, "CancelledError") for name in names]


async def test_a_failed_settlement_ends_the_calls_span(sim, traces, traced, sqlite, monkeypatch):
    async def fail(*_):
        raise StoreError("The disk is full.")

    monkeypatch.setattr(open_store(sqlite), "settle", fail)
    with pytest.raises(StoreError):
        await traced(store=sqlite).run("Go.")
    assert traces.errors() == [(CHAT, "StoreError"), ("invoke_agent Agent", "StoreError")]
    assert not trace.get_current_span().get_span_context().is_valid


async def test_a_keep_alive_after_the_runs_end_is_a_closed_child_of_that_run(sim, traces, traced):
    agent = traced(cache=CachePolicy("ladder", ttl="5m", keep_alive=True))
    async with agent.session() as session:
        await agent.run("Go.", session=session)
        await sim.clock.sleep(400)
    assert traces.tree() == [("invoke_agent Agent", [CHAT, CHAT])]
    assert traces.named()[-1].attributes["symloop.purpose"] == "refresh"


async def test_misses_and_warnings_are_events_of_the_run(sim, traces, traced):
    agent = traced()
    first = await agent.run("Go.")
    sim.clock.advance(7200)
    await agent.run("Again.", session=first.session)
    await agent.run("Go.", budget=Budget(tokens=1))
    _, missed, stopped = traces.named("invoke_agent")
    assert [(event.name, event.attributes["cause"]) for event in missed.events] == [("symloop.cache_missed", "expired")]
    assert "symloop.budget_warning" in [event.name for event in stopped.events]
    assert stopped.attributes["symloop.outcome"] == "budget_exhausted" and not traces.errors()
