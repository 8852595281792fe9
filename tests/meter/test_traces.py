"""A day without caching, recorded with no text, shows what caching would save."""

from symloop.replay import replay
from symloop.replay.metered import metered_traces
from symloop.simulator import Simulator
from symloop.store import open_store
from tests.kit import MODEL
from tests.meter.kit import calls_tool, meter_on, tool_loop


async def two_users(sim, **settings):
    sim.script, meter = calls_tool(5), meter_on(sim, **settings)
    for user in ("ann", "bob"):
        with meter.scope(user=user):
            await tool_loop(meter.wrap(sim.anthropic()), f"The secret of {user}.")
        await sim.clock.sleep(10)


async def test_a_replay_bills_what_was_paid_and_what_would_have_been(sim, tmp_path):
    store, cached = open_store(f"sqlite:///{tmp_path}/meter.db"), Simulator(clock=type(sim.clock)())
    await two_users(sim, cache=False, store=store)
    await two_users(cached)
    traces = [trace async for trace in metered_traces(store)]
    assert [len(trace["steps"]) for trace in traces] == [6, 6]
    assert len([trace async for trace in metered_traces(store, "ann")]) == 1
    bills = replay(traces, MODEL, ["off", "adaptive"], closed=True).bills
    assert bills["off"].pico == sim.input_bill * 10**12
    assert abs(bills["adaptive"].pico / (cached.input_bill * 10**12) - 1) < 0.05

    await store.delete_user("ann")
    assert len([trace async for trace in metered_traces(store)]) == 1
    await store.close()
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("meter.db*") if file.is_file())
    assert not any(text in stored for text in (b"secret", b"briefly", b"long value", b"lookup"))
