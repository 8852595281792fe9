"""Claude Code's session logs, as they lie on disk."""

import json
from datetime import UTC, datetime
from itertools import count

import pytest

from symloop.replay import TraceError, read_traffic, replay

MODEL = "claude-sonnet-5-6"
UUIDS = count()


class Log:
    """Writes lines as Claude Code does: one for each block of a reply, each with the whole usage."""

    def __init__(self, session="s", **common):
        self.lines, self.parent, self.now = [], None, 1_800_000_000
        self.common = {"sessionId": session, "version": "2.1.0", **common}

    def add(self, kind, **fields):
        self.now += 1
        uuid, time = f"line-{next(UUIDS)}", datetime.fromtimestamp(self.now, UTC).isoformat()
        self.lines.append(
            {**self.common, "type": kind, "uuid": uuid, "parentUuid": self.parent, "timestamp": time} | fields
        )
        self.parent = uuid
        return self

    def user(self, content="Go on"):
        return self.add("user", message={"role": "user", "content": content})

    def result(self):
        return self.user([{"type": "tool_result", "content": [{"type": "text", "text": "x" * 4000}]}])

    def reply(self, name, read, written, calls=0, model="claude-opus-4-6"):
        usage = {"input_tokens": 0, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        for block in [{"type": "text", "text": "Yes. " * 20}] + [{"type": "tool_use", "input": {}}] * calls:
            self.add("assistant", message={"id": name, "model": model, "content": [block], "usage": usage})
        return self

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{json.dumps(line)}\n" for line in self.lines))
        return path


def two_requests(**common):
    return Log(**common).user().reply("a", 5000, 1000, calls=2).result().result().reply("b", 6000, 2000)


def test_a_request_is_its_reply_lines_together_and_has_the_reported_size(tmp_path):
    (conversation,) = read_traffic(two_requests().save(tmp_path / "s.jsonl"))
    first, second = conversation.steps
    assert (conversation.system_tokens, first.append) == (5000, (("user", 1000),))
    assert [kind for kind, _ in second.append] == ["text", "tool_use", "tool_use", "tool_result", "tool_result"]
    assert (second.keep, sum(size for _, size in second.append), second.after, second.gap_s) == (1, 2000, "tool", 5)


def test_each_request_counts_once_across_copies_resumed_sessions_and_subagents(tmp_path):
    log = two_requests()
    log.save(tmp_path / "project" / "copy.jsonl")
    log.user().reply("c", 8000, 100).save(tmp_path / "project" / "s.jsonl")
    log.lines, log.common["sessionId"] = [line | {"sessionId": "resumed"} for line in log.lines], "resumed"
    log.user().reply("d", 8100, 100).save(tmp_path / "other" / "resumed.jsonl")
    helper = Log(isSidechain=True, agentId="h").user().reply("a", 5000, 1000).user().reply("e", 0, 7000)
    helper.save(tmp_path / "project" / "s" / "subagents" / "agent-h.jsonl")
    parent = Log()
    for line in helper.lines:
        parent.add("progress", data={"type": "agent_progress", "agentId": "h", "message": line | {"uuid": None}})
    parent.save(tmp_path / "project" / "progress.jsonl")
    result = replay(read_traffic(tmp_path), MODEL, ["off"]).to_json()
    assert result["observed"] == {"requests": 5, "input_usd": pytest.approx(27_100 * 0.1e-6 + 10_200 * 2.5e-6)}
    assert result["observed_of_subagents"]["requests"] == 1
    assert result["strategies"]["off"]["input_usd"] == pytest.approx(37_300 * 2e-6)


def test_rewinds_compactions_silent_edits_and_other_models_change_what_is_kept(tmp_path):
    log = two_requests()
    after_b = log.parent
    log.user().reply("c", 8000, 500).reply("error", 0, 0, model="<synthetic>")
    log.parent = after_b
    log.user("Said differently").reply("rewound", 8000, 400).user().reply("shrunk", 6000, 900)
    log.parent = None
    log.add("system", subtype="compact_boundary").user("Summary").reply("compacted", 5000, 300)
    log.user().reply("other", 0, 5400, model="claude-haiku-4-5")
    (conversation,) = read_traffic(log.save(tmp_path / "s.jsonl"))
    assert [step.keep for step in conversation.steps] == [0, 1, 6, 6, 1, 0, 1]
    assert [step.model_changed for step in conversation.steps] == [False] * 6 + [True]
    bill = replay([conversation], MODEL, ["off"]).bills["off"]
    assert [step.uncached for step in bill.steps] == [6000, 8000, 8500, 8400, 6900, 5300, 5400]


def test_damaged_lines_are_skipped_and_counted(tmp_path):
    path = two_requests().save(tmp_path / "s.jsonl")
    clean, lines = replay(read_traffic(tmp_path), MODEL).to_json(), path.read_bytes().splitlines()
    bad_usage = lines[1].replace(b"5000", b'"many"').replace(b'"a"', b'"z"').replace(b"line-", b"other-")
    damage = [b'{"type": "user", "mess', b"[]", b"\xff\x00", b'{"type": "assistant"}', bad_usage]
    path.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([lines[0], *damage, b"", *lines[1:]]))
    assert replay(read_traffic(tmp_path), MODEL).to_json() == clean | {"damaged_lines": 5}


def test_a_folder_with_no_requests_says_what_to_give(tmp_path):
    with pytest.raises(TraceError, match=r"no requests to replay .*~/\.claude/projects"):
        read_traffic(tmp_path)


def test_the_sample_logs_give_the_bill_that_a_separate_count_found(shared_data):
    result = replay(read_traffic(shared_data / "claude-code"), MODEL, ["automatic:5m"])
    total, subagents = result.observed, result.observed_of_subagents
    assert (total.requests - subagents.requests, round((total.pico - subagents.pico) / 1e12, 4)) == (205, 4.1304)
    assert result.damaged_lines == 1
    assert result.bills["automatic:5m"].pico == pytest.approx(total.pico, rel=0.15)
