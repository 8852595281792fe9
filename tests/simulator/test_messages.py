"""Claude's cache, prices and 400s, as seen over the Messages API."""

import base64
import copy
import json
import struct
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from symloop.clock import VirtualClock
from symloop.models import find_model
from symloop.simulator import Call, Reply, Simulator
from symloop.simulator.apis import messages as messages_api

MODEL = "claude-sonnet-5-6"
LONG = "x" * 4000
HEADERS = {"authorization": "Bearer any", "anthropic-version": "2026-10-21"}
TOOL = {"name": "find", "description": LONG, "input_schema": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}}


def text(words="Hello"):
    return {"type": "text", "text": words}


def mark(block, ttl="5m"):
    return {**block, "cache_control": {"type": "ephemeral", "ttl": ttl}}


def user(*blocks):
    return {"role": "user", "content": list(blocks or [text()])}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def use(call_id="a"):
    return {"type": "tool_use", "id": call_id, "name": "find", "input": {}}


def result(call_id="a", content="ok"):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


def encode(**fields):
    return json.dumps({"model": MODEL, "max_tokens": 100, "messages": [user()], **fields}).encode()


async def send(sim, **fields):
    return (await sim.http_client().post("/v1/messages", content=encode(**fields), headers=HEADERS)).json()


@pytest.fixture
def sim():
    return Simulator(clock=VirtualClock())


def test_every_field_that_the_sdk_sends_is_known():
    from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming

    assert MessageCreateParamsStreaming.__annotations__.keys() - {"betas"} <= messages_api.FIELDS


async def test_each_kind_of_token_is_billed_at_its_own_price(sim):
    fields = {"system": [mark(text(LONG), "1h")], "messages": [user(mark(text(LONG)))]}
    sim.script = lambda request: Reply("Hi", output_tokens=10)
    await send(sim, **fields)
    await sim.clock.sleep(300)
    await send(sim, **fields)
    rest = 1003 * Decimal("2.5") + 3 * 2 + 10 * 10
    assert [request.cost * 10**6 for request in sim.requests] == [1000 * 4 + rest, 1000 * Decimal("0.1") + rest]
    assert (sim.bill - sim.input_bill, sim.billed_tokens) == (Decimal("0.0002"), 2 * 2016)
    assert sim.requests[0].markers == ((0, "1h"), (1, "5m"))


@pytest.mark.parametrize(
    ("fields", "tokens", "input_price", "output_price"),
    [
        ({"model": "claude-haiku-5-5"}, 100_000, "0.1", "0.5"),
        ({"model": "claude-haiku-5-5"}, 100_001, "0.5", "2.5"),
        ({"speed": "fast", "inference_geo": "us"}, 100, "4.4", "22"),
        ({"model": "unlisted"}, 100, "0", "0"),
    ],
)
async def test_tiers_and_surcharges_reprice_the_whole_request(sim, fields, tokens, input_price, output_price):
    sim.script = ["Hi"]
    await send(sim, messages=[user(text("four" * (tokens - 6)))], **fields)
    assert sim.bill * 10**6 == tokens * Decimal(input_price) + Decimal(output_price)


@pytest.mark.parametrize(
    ("reply", "billed"),
    [
        (Reply(stop="refusal", refusal_category="cyber"), False),
        (Reply(stop="refusal", refusal_category="bio"), True),
        (Reply("Well", stop="refusal"), True),
    ],
)
async def test_a_refusal_before_any_output_is_mostly_free(sim, reply, billed):
    sim.script = [reply]
    assert (await send(sim))["usage"]["input_tokens"] > 0
    assert bool(sim.bill) == billed


async def test_reported_usage_can_be_false_while_the_bill_stays_true(sim):
    sim.script = [Reply("Hi"), Reply("Hi", usage={"input_tokens": -1}), Reply("Hi", usage=None)]
    assert [(await send(sim)).get("usage") for _ in range(3)][1:] == [{"input_tokens": -1}, None]
    assert sim.bill == 3 * sim.requests[0].cost


async def test_the_limit_cuts_inside_a_calls_arguments(sim):
    sim.script = [Reply("Writing.", [Call("write", {"path": "a", "text": LONG}), Call("later")])]
    message = await send(sim)
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("max_tokens", 100)
    assert [block.get("input") for block in message["content"]] == [None, {"path": "a"}]


async def test_a_prewarm_writes_without_output_and_plays_no_script(sim):
    sim.script, system = ["Kept"], [mark(text(LONG))]
    warm = await send(sim, system=system, max_tokens=0)
    assert (warm["content"], warm["stop_reason"], sim.bill) == ([], "max_tokens", sim.input_bill)
    real = await send(sim, system=system)
    assert (real["content"], real["usage"]["cache_read_input_tokens"]) == ([text("Kept")], 1000)


@pytest.mark.parametrize(
    ("change", "levels_kept"),
    [
        ({"max_tokens": 7, "tool_choice": {"type": "auto"}, "output_config": {"effort": "high"}}, 3),
        ({"tools": [mark(TOOL), {**TOOL, "name": "later", "defer_loading": True}]}, 3),
        ({"messages": [user(text(LONG)), user(mark(text()))]}, 3),
        ({"messages": [user(mark(text(LONG)), IMAGE)]}, 2),
        ({"tool_choice": {"type": "none"}}, 2),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, 2),
        ({"system": [mark(text("Other"))]}, 1),
        ({"speed": "fast"}, 1),
        ({"tools": [mark(TOOL), {"type": "web_search_20260209", "name": "web_search"}]}, 1),
        ({"output_config": {"effort": "low"}}, 0),
        ({"thinking": {"type": "adaptive"}}, 0),
        ({"model": "claude-opus-5-6"}, 0),
        ({"tools": [mark(dict(reversed(TOOL.items())))]}, 0),
    ],
)
async def test_a_change_loses_its_own_level_and_those_after_it(sim, change, levels_kept):
    fields = {"tools": [mark(TOOL)], "system": [mark(text(LONG))], "messages": [user(mark(text(LONG)))]}
    await send(sim, **fields)
    await send(sim, **fields | change)
    assert sim.requests[1].read_tokens // 1000 == levels_kept


async def test_parallel_calls_do_not_overflow_the_lookback_but_many_texts_do(sim):
    automatic, ask, ids = {"cache_control": {"type": "ephemeral"}}, user(text(LONG)), map(str, range(30))
    calls = [use(call_id) for call_id in ids]
    await send(sim, messages=[ask], **automatic)
    await send(sim, messages=[ask, assistant(*calls), user(*(result(call["id"]) for call in calls))], **automatic)
    await send(sim, messages=[ask, user(*[text()] * 20)], **automatic)
    assert [request.read_tokens for request in sim.requests] == [0, 1003, 0]
    assert (sim.requests[1].step, sim.requests[1].prompt, sim.requests[1].results) == (1, LONG, ["ok"] * 30)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"system": [mark(text())] * 5}, "A maximum of 4 blocks with cache_control may be provided. Found 5."),
        ({"messages": [user(*[mark(text())] * 4)], **mark({})}, "Found 5."),
        ({"messages": [user(mark(text(), "1h"))], **mark({})}, "different ttl"),
        ({"tools": [mark(TOOL)], **mark({}, "1h")}, "ttl='1h' cache_control block must not come after a ttl='5m'"),
        ({"system": [mark(text(), "30m")]}, "cache_control.ttl"),
        ({"system": [mark(text(""))]}, "cache_control cannot be set for empty text blocks"),
        ({"messages": [user(text(""))]}, "must be non-empty"),
        ({"messages": [user(), assistant(), user()]}, "must have non-empty content"),
        ({"messages": [user(), assistant(mark({"type": "thinking"})), user()]}, "thinking.cache_control: Extra"),
        ({"messages": [user(), assistant(use()), user(result("a", [mark(text())]))]}, "within `tool_result.content`"),
        ({"tools": [mark({**TOOL, "defer_loading": True})]}, "both defer_loading=true and cache_control"),
        ({"messages": [user(), assistant(use())]}, "without `tool_result` blocks immediately after: a"),
        ({"messages": [user(), assistant(use()), user(text(), result())]}, "immediately after: a"),
        ({"messages": [user(result())]}, "unexpected `tool_use_id`"),
        ({"messages": [user(), *[assistant(use()), user(result())] * 2]}, "ids must be unique"),
        ({"messages": [user(), assistant(text())]}, "does not support assistant message prefill"),
        ({"messages": [user(), assistant({"type": "document"}), user()]}, "can only be in `user` messages"),
        ({"messages": [user({**text(), "citations": [{}]})]}, "citations"),
        ({"messages": [{"role": "system", "content": "Hi"}]}, "must follow a user turn"),
        ({"messages": [user(), {"role": "system", "content": "Hi"}], "model": "claude-sonnet-5"}, "not supported"),
        ({"tool_choice": {"type": "any"}}, 'type "tool" and "any" are not supported'),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, '"thinking.type.enabled" is not supported'),
        ({"thinking": {"type": "disabled"}}, '"thinking.type.disabled" is not supported'),
        ({"model": "claude-haiku-4-5", "system": "four" * 200_000}, "prompt is too long"),
        ({"temperature": 0}, "temperature: Extra inputs are not permitted"),
        ({"max_tokens": 128_001}, "maximum allowed"),
        ({"max_tokens": 0, "stream": True}, "cannot be used with stream"),
        ({"max_tokens": 0, "output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
        ({"system": "\ud800"}, "not valid"),
        ({"messages": [{"role": "user"}]}, "content: Field required"),
        ({"messages": 7}, "not valid"),
    ],
)
async def test_a_mistake_is_rejected_in_the_providers_words_and_costs_nothing(sim, fields, message):
    assert message in (await send(sim, **fields))["error"]["message"]
    assert (sim.requests[0].status, sim.bill) == (400, 0)


async def test_a_request_needs_a_key(sim):
    assert (await sim.http_client().post("/v1/messages", content=encode())).status_code == 401


async def test_a_paused_turn_can_be_sent_back(sim):
    sim.script = [Reply("Searching.", stop="pause_turn")]
    paused = await send(sim)
    assert (await send(sim, messages=[user(), assistant(*paused["content"])]))["stop_reason"] == "end_turn"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda history: history[0]["content"][0].update(mark({})), None),
        (lambda history: history[1]["content"].pop(0), None),
        (lambda history: history[5]["content"].pop(0), None),
        (lambda history: history[3]["content"].pop(0), "bound to a different conversation"),
        (lambda history: history[2]["content"][0].update(content="trimmed"), "bound to a different conversation"),
        (lambda history: history[5]["content"][0].update(thinking="Other"), "cannot be modified"),
    ],
)
async def test_thinking_is_bound_to_its_history_on_any_simulator(sim, edit, message):
    sim.script, history = lambda request: Reply(calls=[Call("find")], thinking=f"Step {request.step}"), [user()]
    for _ in range(3):
        content = (await send(sim, messages=history))["content"]
        history += [assistant(*content), user(result(content[1]["id"]))]
    edit(history)
    error = (await send(Simulator(), messages=history)).get("error")
    assert message in error["message"] if message else error is None


async def test_thinking_of_an_edited_history_is_dropped_on_request_and_old_models_do_not_check(sim):
    sim.script = [Reply("Hi", thinking=LONG, output_tokens=10)]
    edited = [user(text("Edited")), assistant(*(await send(sim))["content"]), user()]
    lenient = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    for fields in ({"thinking": lenient}, {"model": "claude-sonnet-5"}, {"model": "claude-haiku-4-5"}):
        await send(sim, messages=copy.deepcopy(edited), **fields)
    assert [(request.status, request.input_tokens > 1000) for request in sim.requests[1:]] == [
        (200, False),
        (200, True),
        (200, False),
    ]


async def test_images_count_by_pixels_and_pdfs_by_pages(sim):
    png = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 750, 1000)
    for kind, data in (("image", png), ("document", b"%PDF /Type /Pages" + b" /Type /Page " * 3)):
        source = {"type": "base64", "data": base64.b64encode(data).decode()}
        await send(sim, messages=[user({"type": kind, "source": source})])
    assert [request.input_tokens for request in sim.requests] == [1006, 6906]


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=4))
async def test_at_one_token_a_byte_a_prompt_counts_its_content_and_at_most_its_json(texts):
    history = [user(*map(text, texts)), assistant(use()), user(result("a", texts[0]))]
    sim = Simulator(bytes_per_token=1)
    await send(sim, messages=history)
    encoded = json.dumps(history, ensure_ascii=False, separators=(",", ":")).encode()
    most = len(encoded) + find_model(f"anthropic:{MODEL}").rules.overhead_tokens
    assert len("".join(texts).encode()) < sim.requests[0].input_tokens <= most
