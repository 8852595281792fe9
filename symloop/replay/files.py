"""Finding the traffic in a file or a folder, whether that holds traces or Claude Code's logs."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from symloop.replay.claude_code import conversations_of
from symloop.replay.claude_log import ClaudeLog
from symloop.replay.trace import TraceError, Traffic, open_lines, read_traces

_LINES_TO_TELL_BY = 20


def read_traffic(path: str | os.PathLike[str], progress: Callable[[float], None] | None = None) -> Traffic:
    """The conversations in a file, or in every .jsonl file under a folder. `progress` gets the fraction read.

    A damaged line in a log is skipped and counted. One in a trace raises `TraceError`.
    """
    path = Path(path).expanduser()
    is_folder = path.is_dir()
    files = sorted(each for each in path.rglob("*.jsonl") if each.is_file()) if is_folder else [path]
    traffic, logs = Traffic(), []
    for done, file in enumerate(files, 1):
        if _is_log(file, default=is_folder):
            with open_lines(file) as lines:
                logs.append(ClaudeLog(lines, file.stem))
        else:
            traffic += read_traces(file)
        if progress:
            progress(done / len(files))
    traffic += conversations_of(logs)
    traffic.damaged_lines = sum(log.damaged_lines for log in logs)
    if not traffic and (logs or is_folder):
        raise TraceError(
            f"{path} has no requests to replay (.jsonl files: {len(files):,}; lines that are damaged or not UTF-8: "
            f"{traffic.damaged_lines:,}). Give a trace, or a folder of Claude Code's logs such as ~/.claude/projects."
        )
    return traffic


def _is_log(file: Path, *, default: bool) -> bool:
    with open_lines(file) as lines:
        for line in islice(lines, _LINES_TO_TELL_BY):
            with suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line), dict) and record.keys() & {"steps", "type"}:
                    return "steps" not in record
    return default
