import json
from decimal import Decimal

import pytest

from symloop import Usage, UsageError

PARSERS = {
    "anthropic": Usage.from_anthropic,
    "openai-chat": Usage.from_chat_completions,
    "openai-responses": Usage.from_responses,
}


def test_every_recorded_usage_parses_unless_it_contradicts_itself(shared_data):
    rows = [json.loads(line) for line in (shared_data / "usage.jsonl").read_text().splitlines()]
    assert len(rows) > 100
    for row in rows:
        parse = PARSERS[row["protocol"]]
        if "cached_gt_prompt" in row["oddities"]:
            with pytest.raises(UsageError, match="exceed the prompt"):
                parse(row["usage"])
        else:
            usage = parse(row["usage"])
            assert usage.total_tokens >= row["usage"].get("total_tokens", 0)
            assert usage.input_tokens >= (usage.cache_read_tokens or 0)


def test_input_is_the_whole_prompt_in_every_protocol():
    cached = {"cached_tokens": 9990}
    usages = [
        Usage.from_anthropic({"input_tokens": 10, "cache_read_input_tokens": 9990, "output_tokens": 5}),
        Usage.from_chat_completions({"prompt_tokens": 10_000, "prompt_tokens_details": cached, "completion_tokens": 5}),
        Usage.from_responses({"input_tokens": 10_000, "input_tokens_details": cached, "output_tokens": 5}),
    ]
    assert usages == [Usage(10_000, 5, cache_read_tokens=9990)] * 3


def test_unreported_cache_counts_are_not_zero():
    usage = Usage.from_anthropic({"input_tokens": 1, "output_tokens": 1, "cache_read_input_tokens": None})
    assert (usage.cache_read_tokens, usage.cache_write_tokens) == (None, None)
    assert (usage + usage).cache_read_tokens is None
    assert (usage + Usage(5, 1, cache_read_tokens=0)).cache_read_tokens == 0


@pytest.mark.parametrize(
    "count", [-1, 1.0, "1", True, 2**63, 10**5000, [], float("nan")], ids=lambda c: type(c).__name__
)
@pytest.mark.parametrize("field", ["input_tokens", "output_tokens", "cache_read_input_tokens"])
def test_a_count_that_cannot_be_true_raises(field, count):
    with pytest.raises(UsageError, match=field):
        Usage.from_anthropic({"input_tokens": 1, "output_tokens": 1, field: count})


@pytest.mark.parametrize("raw", [None, "usage", {}, {"output_tokens": 3}])
@pytest.mark.parametrize("parse", PARSERS.values())
def test_an_incomplete_usage_raises(parse, raw):
    with pytest.raises(UsageError):
        parse(raw)


def test_a_ttl_split_may_fall_short_of_its_total_but_not_exceed_it():
    raw = {"input_tokens": 1, "output_tokens": 1, "cache_creation": {"ephemeral_1h_input_tokens": 60}}
    assert Usage.from_anthropic(raw | {"cache_creation_input_tokens": 100}).cache_write_by_ttl == {"1h": 60}
    with pytest.raises(UsageError, match="writes by TTL"):
        Usage.from_anthropic(raw | {"cache_creation_input_tokens": 59})


def test_chat_may_count_a_token_as_both_read_and_written():
    details = {"cached_tokens": 90, "cache_write_tokens": 90}
    usage = Usage.from_chat_completions(
        {"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": details}
    )
    assert usage.uncached_tokens == 0


def test_tokens_in_the_total_but_in_neither_part_are_output():
    raw = {"prompt_tokens": 35, "completion_tokens": 12, "total_tokens": 109}
    assert Usage.from_chat_completions(raw).output_tokens == 74


def test_server_side_compaction_is_billed_from_iterations():
    iterations = [
        {"type": "compaction", "input_tokens": 60_000, "output_tokens": 500},
        {"type": "message", "input_tokens": 600, "output_tokens": 20},
    ]
    usage = Usage.from_anthropic({"input_tokens": 600, "output_tokens": 20, "iterations": iterations})
    assert (usage.input_tokens, usage.output_tokens) == (60_600, 520)


def test_the_sdks_own_usage_object_is_accepted():
    from anthropic.types import Usage as SdkUsage

    assert Usage.from_anthropic(SdkUsage(input_tokens=3, output_tokens=4, cache_read_input_tokens=5)).input_tokens == 8


def test_a_reported_cost_includes_what_the_users_own_key_paid():
    raw = {"prompt_tokens": 1, "completion_tokens": 1, "cost": 0.1, "cost_details": {"upstream_inference_cost": 0.2}}
    assert Usage.from_chat_completions(raw).reported_cost == Decimal("0.1")
    assert Usage.from_chat_completions(raw | {"is_byok": True}).reported_cost == Decimal("0.3")
