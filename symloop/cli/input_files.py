"""The inputs of `symloop run --each`: a file of lines, JSON Lines or CSV, with a prompt for each."""

from __future__ import annotations

import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from symloop.config import MAX_TEXT_CHARS
from symloop.errors import ConfigError

_USUAL_FIELD = "prompt"
_DELIMITERS = ",;\t|"
# Empty, a number, a sentence, or very long.
_NO_COLUMN_NAME = re.compile(r"|[\d\W]+|.*\s.*[.?!]|.{65,}", re.DOTALL)


class Input(NamedTuple):
    """One line or row."""

    line: int
    """Where it starts in the file, from 1."""
    value: Any
    """As the file has it: text, a JSON value, or a row by its columns' names."""
    text: str
    """What the model is given."""
    field: str | None
    """The column or key that the text comes from, unless it is the whole value."""


def read_inputs(path: str, field: str | None) -> Iterator[Input]:
    """Each input that is not blank. The file's name says which kind it is, and `-` is lines on standard input."""
    suffix = Path(path).suffix.lower()
    if suffix in (".json", ".xlsx", ".xls", ".ods", ".parquet"):
        raise ConfigError(f"{path} is not a file of lines. Save it as JSON Lines (.jsonl) or as CSV (.csv).")
    read = {".csv": _rows, ".tsv": _rows, ".jsonl": _json_values, ".ndjson": _json_values}.get(suffix, _texts)
    try:
        with io.TextIOWrapper(sys.stdin.buffer if path == "-" else Path(path).open("rb"), encoding="utf-8-sig") as file:
            yield from _with_texts(read(_lines(file), field), field)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save or convert it as UTF-8 (in Excel, CSV UTF-8).") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_CHARS + 1), ""), 1):
        if len(line) > MAX_TEXT_CHARS:
            raise ConfigError(f"line {number} has more than {MAX_TEXT_CHARS:,} characters. Split it.")
        if "\0" in line:
            raise ConfigError(f"line {number} has a NUL, so this is not UTF-8 text. Save or convert it as UTF-8.")
        yield line


def _texts(lines: Iterator[str], field: str | None) -> Iterator[tuple[int, Any]]:
    if field:
        raise ConfigError("--field is for files whose names end in .csv, .tsv or .jsonl.")
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _json_values(lines: Iterator[str], field: str | None) -> Iterator[tuple[int, Any]]:
    for number, line in _texts(lines, None):
        try:
            yield number, json.loads(line, parse_constant=lambda _: None)  # pandas writes NaN for a missing value.
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "it is too large")
            raise ConfigError(f"line {number} is not JSON ({why}). Put one whole value on each line.") from None


def _rows(lines: Iterator[str], field: str | None) -> Iterator[tuple[int, Any]]:
    before = 0
    for first in lines:
        if first.strip(f"{_DELIMITERS} \n"):
            break
        before += 1
    else:
        return
    if stated := re.fullmatch(r"sep=(.)\n", first):  # As Excel writes and reads it.
        delimiter, before = stated[1], before + 1
    else:
        delimiter, lines = max(_DELIMITERS, key=re.sub(r'"[^"]*"', "", first).count), chain([first], lines)
    csv.field_size_limit(MAX_TEXT_CHARS)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), before + 1
    names: list[str] = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and names:
                yield line, _by_name(cells, names, line)
            elif any(cells):
                names = _column_names(cells, line, field)
            line = before + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f'the row on line {line} is not valid CSV ({error}). In a cell, write " as "".') from None


def _column_names(cells: list[str], line: int, field: str | None) -> list[str]:
    named = [cell for cell in cells if cell]
    if repeated := next((name for name in named if named.count(name) > 1), None):
        raise ConfigError(f"line {line} names two columns {repeated!r:.80}. Rename one.")
    is_header = any(_find(name, named) for name in (field, _USUAL_FIELD) if name)
    if not is_header and (odd := next(filter(_NO_COLUMN_NAME.fullmatch, named), None)):
        raise ConfigError(
            f"line {line} must name the columns, and {odd!r:.80} does not look like a name. Put a line of names "
            "first. If it is one, choose the column of the prompts with --field."
        )
    return cells


def _by_name(cells: list[str], names: list[str], line: int) -> dict[str, str]:
    # An unnamed first column is the index that pandas and R write.
    is_unnamed = any(cell for place, cell in enumerate(cells) if place and not "".join(names[place : place + 1]))
    if is_unnamed or len(cells) < len(names) - names.count(""):
        raise ConfigError(
            f"line {line} has cells that do not match the columns {[name for name in names if name]!r:.200}. The first "
            "line must name every column, with no title above it, and a cell that holds a separator needs quotes."
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name or cell}


def _with_texts(values: Iterator[tuple[int, Any]], field: str | None) -> Iterator[Input]:
    """The first record settles which field is sent: the chosen one, or `prompt`, or the only one, or else all."""
    is_settled = field is not None
    for line, value in values:
        names = list(value) if isinstance(value, dict) else []
        if names and not is_settled:
            field, is_settled = _find(_USUAL_FIELD, names) or (names[0] if len(names) == 1 else None), True
        name = _find(field, names) if field else None
        if field and name is None and not isinstance(value, str):
            raise ConfigError(f"line {line} has no field {field!r}. It has {names or 'none'!r:.200}.")
        sent = value if name is None else value[name]
        text = sent if isinstance(sent, str) else "" if sent is None else json.dumps(sent, ensure_ascii=False)
        yield Input(line, value, text, name)


def _find(wanted: str, names: list[str]) -> str | None:
    return wanted if wanted in names else next((name for name in names if name.lower() == wanted.lower()), None)
