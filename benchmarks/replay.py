"""CPU time to read Claude Code's logs and to replay them, at one size and at ten times it.

python -m benchmarks.replay [--logs FOLDER]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from symloop.replay import read_traffic, replay

MODEL = "anthropic:claude-sonnet-5-6"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logs", type=Path, default=Path(__file__).parents[2] / "shared" / "data" / "claude-code")
    logs = sorted(parser.parse_args().logs.rglob("*.jsonl"))
    if not logs:
        parser.error("there are no .jsonl files there")
    replay([long_run(20)], MODEL, ["adaptive"])  # Imports and looks up what the first call needs.
    for copies in (3, 30):
        with tempfile.TemporaryDirectory() as folder:
            files = [write_copy(log, Path(folder), number) for log in logs for number in range(copies)]
            parsing_s, _ = cpu_s(parse_only, files)
            reading_s, traffic = cpu_s(read_traffic, folder)
            megabytes = sum(file.stat().st_size for file in files) / 1e6
        replay_s, result = cpu_s(replay, traffic, MODEL, ["adaptive"], trim=True)
        print(
            f"{megabytes:,.0f} MB, {result.requests:,} requests: reading {reading_s:.2f} s "
            f"(json.loads alone {parsing_s:.2f} s), replay with trimming {replay_s:.2f} s"
        )
    for steps in (300, 3000):
        plain_s, trimmed_s = (cpu_s(replay, [long_run(steps)], MODEL, ["adaptive"], trim=on)[0] for on in (False, True))
        print(f"One run of {steps:,} steps: replay {plain_s:.2f} s, with trimming {trimmed_s:.2f} s")


def write_copy(log, folder, number):
    """With other ids, so that its requests count again."""
    text = log.read_text("utf-8", "replace").replace('"msg_', f'"msg_{number}')
    copy = folder / f"{number}-{log.name}"
    copy.write_text(text.replace('"sessionId":"', f'"sessionId":"{number}'), "utf-8")
    return copy


def parse_only(files):
    for file in files:
        with file.open(encoding="utf-8") as lines:
            for line in lines:
                if line.endswith("}\n"):
                    json.loads(line)


def long_run(steps):
    turn = {"append": [["tool_use", 50], ["tool_result", 1500]], "after": "tool"}
    first = {"keep": 0, "append": [["user", 1000]], "after": "user"}
    later = [turn | {"keep": 1 + 2 * number} for number in range(steps - 1)]
    return {"tools_tokens": 3000, "system_tokens": 1000, "steps": [first, *later]}


def cpu_s(function, *arguments, **keywords):
    started = time.process_time()
    result = function(*arguments, **keywords)
    return time.process_time() - started, result


if __name__ == "__main__":
    main()
