"""Real frameworks, through a meter, against the simulator on loopback."""

from importlib.util import find_spec

import pytest

from symloop import Budget, Meter
from symloop.simulator import Simulator
from symloop.store import MemoryStore
from tests.kit import assert_each_reads_the_last
from tests.meter import frameworks


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("run", "module", "api"),
    [
        (frameworks.pydantic_ai, "pydantic_ai", "anthropic"),
        (frameworks.pydantic_ai, "pydantic_ai", "openai"),
        (frameworks.langchain, "langchain", "anthropic"),
        (frameworks.langchain, "langchain", "openai"),
        (frameworks.openai_agents, "agents", "openai"),
        (frameworks.openai_agents, "agents", "held history"),
        (frameworks.tool_runner, "anthropic", "anthropic"),
    ],
)
async def test_a_framework_runs_two_typed_turns_and_the_ledger_equals_the_bill(run, module, api, stream, monkeypatch):
    if not find_spec(module):
        pytest.skip(f"{module} is not installed")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    sim, store = Simulator(frameworks.script()), MemoryStore()
    meter = Meter(budget=Budget(usd=20), store=store)
    with sim.serve() as url:
        answers = await run(meter, url, stream=stream, api=api)
    meter.stop_keep_alives()
    assert answers == [frameworks.Answer(value=7)] * 2
    assert [request.status for request in sim.requests] == [200] * 6
    (spend,) = await store.spend(by="agent")
    assert spend.spent.usd == meter.cost == sim.bill and spend.uncertain.usd == 0
    assert_each_reads_the_last(sim.requests)
    assert not meter.misses
