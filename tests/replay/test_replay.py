import json
import re
from html.parser import HTMLParser

import pytest

from symloop.cache import CachePolicy
from symloop.errors import ConfigError
from symloop.replay import TraceError, html_report, read_traces, replay

MODEL = "claude-sonnet-5-6"
PLAIN, WRITE, READ = 2e-6, 2.5e-6, 0.1e-6
KEPT_ALIVE = {"kept": CachePolicy("ladder", keep_alive=True)}


def conversation(**second):
    first = {"gap_s": None, "api_s": None, "keep": 0, "append": [["user", 1000]], "after": "user"}
    then = {"gap_s": None, "keep": 1, "append": [["tool_use", 100], ["tool_result", 900]], "after": "tool"}
    return {"id": "a", "tools_tokens": 3000, "system_tokens": 1000, "steps": [first, then | second]}


def usd(conversations, strategies, **options):
    result = replay(conversations, MODEL, strategies, **options).to_json()
    return result["ideal_usd"], *(bill["input_usd"] for bill in result["strategies"].values())


def test_the_bill_is_as_worked_out_by_hand():
    ideal = 6000 * WRITE + 5000 * READ
    expected = (ideal, 11_000 * PLAIN, ideal, 6000 * 4e-6 + 5000 * READ)
    assert usd([conversation()], ["off", "ladder", "automatic:1h"]) == pytest.approx(expected)


def test_each_conversation_starts_cold():
    assert usd([conversation()] * 2, ["ladder"])[1] == pytest.approx(2 * usd([conversation()], ["ladder"])[1])


@pytest.mark.parametrize(("change", "cause"), [("prefix_changed", "tools_changed"), ("model_changed", "model_changed")])
def test_a_changed_prefix_or_model_voids_the_cache_and_the_ideal_too(change, cause):
    result = replay([conversation(**{change: True})], MODEL, ["ladder"]).to_json()
    assert result["ideal_usd"] == result["strategies"]["ladder"]["input_usd"] == pytest.approx(11_000 * WRITE)
    assert list(result["strategies"]["ladder"]["misses"]) == [cause]


def test_refreshes_are_billed_after_the_last_request_too_unless_the_session_is_closed():
    slow_tool = [conversation(gap_s=600)]
    ideal, closed = usd(slow_tool, KEPT_ALIVE, closed=True)
    assert closed == pytest.approx(ideal + 2 * 5000 * READ)
    assert usd(slow_tool, KEPT_ALIVE)[1] == pytest.approx(closed + 4 * 6000 * READ)


def test_nothing_is_refreshed_while_the_reply_is_still_being_written():
    slow_reply = conversation(gap_s=400)
    slow_reply["steps"][0]["api_s"] = 350
    assert usd([slow_reply], KEPT_ALIVE, closed=True)[1] == pytest.approx(11_000 * WRITE)


def test_by_default_every_built_in_that_the_model_can_run_is_billed():
    assert list(replay([conversation()], "gpt-6.2-sol").bills)[-3:] == ["automatic:30m", "automatic:12h", "adaptive"]


@pytest.mark.parametrize(
    ("model", "strategy", "complaint"),
    [("nobody", "off", "No prices"), (MODEL, "lader", "no strategy"), (MODEL, "ladder:12h", "Use 5m or 1h")],
)
def test_what_cannot_be_billed_is_refused(model, strategy, complaint):
    with pytest.raises(ConfigError, match=complaint):
        replay([conversation()], model, [strategy])


def test_a_file_as_editors_save_it_reads_the_same_and_shows_progress(tmp_path):
    line, path, progress = json.dumps(conversation()), tmp_path / "t.jsonl", []
    path.write_bytes(f"\ufeff{line}\r\n\r\n  \r\n{line.replace('1000', '1000.0')}".encode())
    assert usd(read_traces(path, progress.append), ["ladder"]) == usd([conversation()] * 2, ["ladder"])
    assert progress == pytest.approx([0.5, 1], abs=0.05)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"steps": [', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", 'an object with a list of "steps"'),
        (conversation() | {"tools_tokens": None}, "tools_tokens is None"),
        (conversation(keep=2), "step 2: keep is 2, but the request before it has 1"),
        (conversation(gap_s=-1), "step 2: gap_s is -1"),
        (conversation(gap_s=float("nan")), "gap_s is nan"),
        (conversation(after="lunch"), "after is 'lunch'"),
        (conversation(append=[["image", 5]]), "must be .kind, tokens."),
        (conversation(append=[["user", 1.5]]), "size is 1.5"),
        (conversation(keep=0, append=[]), "no messages"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, complaint):
    path = tmp_path / "t.jsonl"
    path.write_text(f"{json.dumps(conversation())}\n\n{line if isinstance(line, str) else json.dumps(line)}\n")
    with pytest.raises(TraceError, match=f"t.jsonl, line 3: .*{complaint}"):
        list(read_traces(path))


def test_a_missing_empty_or_utf_16_file_says_so(tmp_path):
    path = tmp_path / "t.jsonl"
    with pytest.raises(TraceError, match="cannot be read"):
        replay(read_traces(path), MODEL)
    for text, encoding, complaint in (("", "utf-8", "no requests"), (json.dumps(conversation()), "utf-16", "UTF-8")):
        path.write_text(text, encoding)
        with pytest.raises(TraceError, match=complaint):
            replay(read_traces(path), MODEL)


def test_the_report_stands_alone_and_keeps_names_as_text():
    hostile = '<script src="x">'
    page = html_report(replay([conversation(gap_s=400)], MODEL, {hostile: "ladder"}), hostile)
    attributes, text, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, pairs: attributes.update(name for name, _ in pairs)
    parser.handle_data = text.append
    parser.feed(page)
    assert not attributes & {"src", "href"}
    assert {hostile, "$0.0275", "Expired", "Step 2: 0 read, 6,000 written, 0 uncached"} <= set(text)


@pytest.mark.parametrize(
    ("name", "ideal_usd", "separately_calculated", "adaptive_at_most"),
    [
        ("claude-code-logs", 175.91, (3.88, 1.307), 1.17),
        ("claude-code-timed", 413.49, (4.16, 1.376), 1.23),
        ("swe-mini", 12.44, (8.97, 1.310), 1.02),
        ("tau-airline", 2.34, (1.25, 1.427), 1.02),
    ],
)
def test_recorded_traffic_is_billed_as_a_separate_calculation_found(
    shared_data, name, ideal_usd, separately_calculated, adaptive_at_most
):
    traces = read_traces(shared_data / "traces" / f"{name}.jsonl")
    ideal, *fixed, adaptive = usd(traces, ["sticky", "automatic:1h", "adaptive"])
    assert ideal == pytest.approx(ideal_usd, abs=0.005)
    assert [bill / ideal for bill in fixed] == pytest.approx(separately_calculated, rel=0.02)
    assert adaptive / ideal <= adaptive_at_most


def long_run(steps, tokens=1500, gap_s=5):
    turn = {"append": [["tool_use", 50], ["tool_result", tokens]], "after": "tool", "gap_s": gap_s}
    first = conversation()["steps"][0]
    return conversation() | {"steps": [first, *(turn | {"keep": 1 + 2 * number} for number in range(steps))]}


def test_trimming_halves_a_long_run_under_the_same_keys_and_beats_the_baselines():
    plain = replay([long_run(300)], MODEL, ["adaptive"]).to_json()
    trimmed = replay([long_run(300)], MODEL, ["adaptive"], trim=True, baselines=True).to_json()
    usd = {name: bill["input_usd"] for name, bill in trimmed["strategies"].items()}
    assert (trimmed.keys(), trimmed["ideal_usd"]) == (plain.keys(), plain["ideal_usd"])
    assert usd["adaptive"] < plain["strategies"]["adaptive"]["input_usd"] / 2
    assert min(usd, key=usd.get) == "adaptive"
    assert list(usd) == ["adaptive", "timer", "masking", "clear-at-100k"]


@pytest.mark.parametrize(("after", "refreshes"), [("user", 4), ("tool", 18)])
def test_the_timer_refreshes_for_20_minutes_for_a_person_and_90_for_a_tool(after, refreshes):
    bill = replay([conversation(after=after, gap_s=9000)], MODEL, ["timer"]).bills["timer"]
    assert bill.dearest_steps[0].refreshes == refreshes


def test_the_report_shows_the_dearest_conversation_with_its_misses_keep_alives_and_clearings():
    dear = long_run(15) | {"id": "<dear>"}
    dear["steps"][14]["gap_s"] = 50_000
    page = html_report(replay([conversation(), dear], MODEL, ["adaptive"], trim=True))
    assert page.index("<th>&lt;dear&gt;</th>") < page.index("<th>a</th>")
    assert re.search(r"Step 14, \$0\.\d+:</b> \d+ keep-alives for \$", page)
    assert re.search(r"Step 15, \$0\.\d+:</b> cleared 5,840 tokens; missed [\d,]+ tokens \(expired\)", page)


def test_trimming_adds_under_one_percent_to_recorded_runs_that_are_too_short_to_gain(shared_data):
    traces = read_traces(shared_data / "traces" / "swe-mini.jsonl")
    assert replay(traces, MODEL, ["adaptive"], trim=True).over_ideal("adaptive") <= 1.01
