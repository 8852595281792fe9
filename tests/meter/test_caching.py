"""Conversations are recognised by their prefix, and are then cached as an agent's are."""

import asyncio
import gc
import tracemalloc

import pytest

from symloop import Budget, CachePolicy, Preferences
from symloop.cache import Cause
from symloop.meter import Meter, caching, conversations
from symloop.simulator import Call, Fault
from symloop.store import MemoryStore
from tests.kit import LONG_INSTRUCTIONS, MODEL_ID, assert_each_reads_the_last
from tests.meter.kit import CHAT_GPT, GPT, HELLO, SCHEMA, TOOLS, Recorder, calls_tool, meter_on, tool_loop

MARK = {"cache_control": {"type": "ephemeral"}}
MARKED_SYSTEM = [{"type": "text", "text": LONG_INSTRUCTIONS, **MARK}]


def refreshes(sim):
    return [request for request in sim.requests if request.body.get("max_tokens") == 0]


def after(seconds, sim):
    async def wait(messages, options):
        await sim.clock.sleep(seconds)

    return wait


async def test_each_step_and_the_second_turn_read_what_the_last_one_wrote(sim):
    sim.script, meter = calls_tool(4), meter_on(sim)
    client = meter.wrap(sim.anthropic())
    await tool_loop(client, "And again.", messages=await tool_loop(client))
    assert_each_reads_the_last(sim.requests)
    assert meter.cost == sim.bill and not meter.misses


@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_gpt_reads_what_the_last_step_wrote(sim, api):
    meter = meter_on(sim)
    client = meter.wrap(sim.openai())
    messages = [{"role": "system", "content": LONG_INSTRUCTIONS}]
    for turn in range(4):
        messages.append({"role": "user", "content": f"Question {turn}. " * 100})
        if api == "chat":
            await client.chat.completions.create(model=CHAT_GPT, messages=messages)
        else:
            await client.responses.create(model=GPT, input=messages)
        messages.append({"role": "assistant", "content": "An answer."})
    assert_each_reads_the_last(sim.requests)
    assert meter.cost == sim.bill and not meter.misses


@pytest.mark.parametrize("prompts", [["Same."] * 20, [f"Task {n}." for n in range(20)]], ids=["same", "different"])
async def test_a_fan_out_writes_its_prefix_once_and_keeps_its_conversations_apart(sim, prompts):
    sim.script, meter = calls_tool(2), meter_on(sim)
    client = meter.wrap(sim.anthropic())
    await asyncio.gather(*(tool_loop(client, prompt) for prompt in prompts))
    assert sum(not request.read_tokens for request in sim.requests) == 1
    assert meter.cost == sim.bill and not meter.misses


async def test_a_first_request_that_is_retried_still_writes_for_its_next_step(sim):
    sim.script = [Fault.status(529, retry_after_s=0.001), Call("lookup"), "Done."]
    await tool_loop(meter_on(sim).wrap(sim.anthropic()))
    assert_each_reads_the_last(sim.requests[1:])


def new_tool(messages, options):
    options["tools"] = [*TOOLS, {"name": "other", "input_schema": SCHEMA}]


def new_instructions(messages, options):
    options["system"] = "Today is Tuesday. " + LONG_INSTRUCTIONS


def new_setting(messages, options):
    options["output_config"] = {"effort": "low"}


def old_result_cleared(messages, options):
    messages[2]["content"][0]["content"] = "Cleared."


def oldest_dropped(messages, options):
    del messages[1:3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (new_tool, Cause.TOOLS_CHANGED),
        (new_instructions, Cause.INSTRUCTIONS_CHANGED),
        (new_setting, Cause.SETTING_CHANGED),
        (old_result_cleared, Cause.MESSAGE_CHANGED),
        (oldest_dropped, Cause.MESSAGE_CHANGED),
        (lambda messages, options: options.update(model="claude-opus-5-6"), Cause.MODEL_CHANGED),
    ],
)
async def test_a_miss_names_its_cause(sim, change, cause):
    async def once(messages, options):
        if len(sim.requests) == 3:
            change(messages, options)

    sim.script, meter = [Call("lookup")] * 4, meter_on(sim)
    await tool_loop(meter.wrap(sim.anthropic()), between=once)
    assert [miss.cause for miss in meter.misses] == [cause]


async def test_a_fork_reads_the_entry_of_the_conversation_that_it_left(sim):
    sim.script, meter = calls_tool(2), meter_on(sim)
    client = meter.wrap(sim.anthropic())
    history = await tool_loop(client)
    shared = sim.requests[-1].read_tokens + sim.requests[-1].write_tokens
    await asyncio.gather(*(tool_loop(client, f"Branch {n}.", messages=history) for n in range(3)))
    assert all(request.read_tokens >= shared for request in sim.requests[-3:]) and not meter.misses


async def test_an_entry_is_kept_alive_during_a_long_tool_and_the_meter_pays_for_it(sim):
    sim.script, meter = calls_tool(1), meter_on(sim, budget=Budget(usd=5))
    await tool_loop(meter.wrap(sim.anthropic()), between=after(600, sim))
    assert len(refreshes(sim)) == 2 and sim.requests[-1].read_tokens == sim.requests[0].write_tokens
    assert meter.cost == sim.bill


async def test_an_entry_is_kept_alive_for_a_person_but_not_for_ever(sim):
    client = meter_on(sim).wrap(sim.anthropic())
    history = await tool_loop(client)
    await sim.clock.sleep(600)
    await tool_loop(client, messages=history)
    assert sim.requests[-1].read_tokens == sim.requests[0].write_tokens
    before = sim.bill
    await sim.clock.sleep(24 * 3600)
    assert 0 < sim.bill - before < sim.requests[0].cost


async def test_a_streamed_gpt_request_is_kept_alive_with_no_output(sim):
    meter = meter_on(sim, cache=CachePolicy("sticky", keep_alive=True))
    stream = await meter.wrap(sim.openai()).responses.create(model=GPT, input=LONG_INSTRUCTIONS * 2, stream=True)
    assert [event async for event in stream]
    await sim.clock.sleep(1800)
    first, refresh = sim.requests
    assert first.write_tokens > 0
    assert (refresh.read_tokens, refresh.output_tokens, meter.cost) == (first.write_tokens, 0, sim.bill)


async def test_a_client_that_pings_for_itself_is_not_pinged_for_twice(sim):
    async def ping_while_waiting(messages, options):
        for _ in range(3):
            await sim.clock.sleep(270 if len(sim.requests) == 1 else 290)
            await client.messages.create(**options | {"max_tokens": 1}, messages=messages[:-1])

    sim.script, meter = calls_tool(1), meter_on(sim)
    client = meter.wrap(sim.anthropic())
    await tool_loop(client, between=ping_while_waiting)
    assert len(sim.requests) == 5 and not refreshes(sim)
    assert all(request.read_tokens == sim.requests[0].write_tokens for request in sim.requests[1:])


@pytest.mark.parametrize("how", ["closed", "told", "preference", "token limit"])
async def test_keep_alives_stop(sim, how):
    store = MemoryStore()
    meter = meter_on(sim, store=store, budget=Budget(tokens=10**6) if how == "token limit" else None)
    client = meter.wrap(sim.anthropic())
    await tool_loop(client)
    if how == "closed":
        await client.close()
    elif how == "told":
        meter.stop_keep_alives()
    elif how == "preference":
        await Preferences(store).set(CachePolicy(keep_alive=False))
    await sim.clock.sleep(3600)
    assert len(sim.requests) == 1 and meter.uncertain_cost == 0


async def test_the_clients_markers_stay_and_ours_take_the_other_slots(sim):
    sim.script = calls_tool(2)
    await tool_loop(meter_on(sim).wrap(sim.anthropic()), system=MARKED_SYSTEM, tools=[TOOLS[0] | MARK])
    assert all(request.body["system"] == MARKED_SYSTEM for request in sim.requests)
    assert_each_reads_the_last(sim.requests)


async def test_a_named_strategy_replaces_the_clients_markers(sim):
    sim.script = calls_tool(1)
    await tool_loop(meter_on(sim, cache="sticky:1h").wrap(sim.anthropic()), system=MARKED_SYSTEM, **MARK)
    assert {ttl for request in sim.requests for _, ttl in request.markers} == {"1h"}
    assert not any(request.automatic for request in sim.requests)


def test_markers_that_we_would_call_illegal_are_the_providers_to_judge():
    provider, meter = Recorder(), Meter()
    request = HELLO | {"system": MARKED_SYSTEM * 5}
    meter.wrap(provider.anthropic()).messages.create(**request)
    assert provider.bodies == [request] and "left_unmarked" in [notice.code for notice in meter.notices]


async def test_a_marked_text_part_and_the_same_text_as_a_string_are_one_conversation(sim):
    meter = meter_on(sim, cache="sticky")
    create = meter.wrap(sim.anthropic()).messages.create
    history = []
    for turn in range(3):
        text = f"{turn} {LONG_INSTRUCTIONS}"
        marked = {"role": "user", "content": [{"type": "text", "text": text, **MARK}]}
        await create(model=MODEL_ID, max_tokens=100, messages=[*history, marked])
        history += [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]
    await sim.clock.sleep(3600)
    await create(model=MODEL_ID, max_tokens=100, messages=[*history, {"role": "user", "content": "So?"}])
    assert [miss.cause for miss in meter.misses] == [Cause.EXPIRED]


async def test_a_users_preference_turns_caching_off_for_that_user(sim):
    store = MemoryStore()
    await Preferences(store).set(False, user="bob")
    meter = meter_on(sim, store=store)
    for user in ("bob", "eve"):
        with meter.scope(user=user):
            await tool_loop(meter.wrap(sim.anthropic()))
    assert [bool(request.markers) for request in sim.requests] == [False, True]


async def test_what_it_remembers_is_bounded_in_bytes(sim, monkeypatch):
    monkeypatch.setattr(conversations, "MAX_REMEMBERED_BYTES", 200_000)
    monkeypatch.setattr(caching, "MAX_KEPT_BODY_BYTES", 500_000)
    sim.keep_requests = False
    create = meter_on(sim, cache="adaptive:5m").wrap(sim.anthropic()).messages.create

    async def start(numbers):
        for number in numbers:
            await create(**HELLO | {"system": f"{number} " + LONG_INSTRUCTIONS * 20})

    await start(range(5))
    tracemalloc.start()
    await start(range(5, 65))
    gc.collect()
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/simulator/*")])
    tracemalloc.stop()
    assert sum(each.size for each in kept.statistics("filename")) < 2_000_000  # 7 MB of prompts went through.
