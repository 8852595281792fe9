"""The part of a typed answer that has arrived, while the model is still writing it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from symloop.tools.schemas import Problem, TypeSchema

GROWTH_BETWEEN_READS = 0.02
"""The text is read again once it has grown by this share, so all reads together cost about 50 times the last one."""

_UNFINISHED_NUMBER = re.compile(r"(?<=[:,\[])\s*-?\d[\d.eE+-]*$")
_STILL_TO_COME = ("missing", "missing_argument", "missing_keyword_only_argument", "too_short")
_LEFT_OUT: Any = object()


class PartialAnswerReader:
    """Reads one answer's JSON, a fragment at a time."""

    def __init__(self, arguments: TypeSchema, unwrap: Callable[[dict[str, Any]], Any]) -> None:
        self._arguments, self._unwrap = arguments, unwrap
        self._fragments: list[str] = []
        self._length = self._length_at_last_read = 0
        self._last: Any = None

    def feed(self, fragment: str) -> Any:
        """Add the next fragment. Gives the answer so far if that has changed, and otherwise None.

        The answer so far is plain JSON data. A field is absent until it has begun and passes its own check, so a
        string grows as it is written, while a number, a date or a choice appears once it is whole.
        """
        self._fragments.append(fragment)
        self._length += len(fragment)
        if self._length <= self._length_at_last_read * (1 + GROWTH_BETWEEN_READS):
            return None
        self._length_at_last_read = self._length
        self._fragments = ["".join(self._fragments)]
        value = self._read(self._fragments[0])
        if value in (None, {}, [], self._last):
            return None
        self._last = value
        return value

    def _read(self, text: str) -> Any:
        from pydantic_core import from_json

        if number := _UNFINISHED_NUMBER.search(text, max(0, len(text) - 400)):  # "12" may yet become "125".
            text = text[: number.start()]
        try:
            arguments = from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
            problems, corrector = self._arguments.problems(arguments), self._arguments.corrector
            if corrector.renames_properties or any(kind.endswith("_type") for _, kind in problems):
                arguments = corrector.correct(arguments)
                problems = self._arguments.problems(arguments)
            valid = _without_invalid_parts(arguments, problems)
        except Exception:  # Broken JSON, or a validator that raised. The whole answer's check will report it.
            return None
        return self._unwrap(valid) if isinstance(valid, dict) else None


def _without_invalid_parts(value: Any, problems: list[Problem]) -> Any:
    """`value` without the parts that have problems, other than being unfinished. Each path starts at `value`."""
    by_step: dict[int | str, list[Problem]] = defaultdict(list)
    for path, kind in problems:
        if path:
            by_step[path[0]].append((path[1:], kind))
        elif kind not in _STILL_TO_COME:
            return _LEFT_OUT
    steps = value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0)
    # Under a union, pydantic puts the name of each branch into the path. The branch that fits best counts.
    branches = [inner for step, inner in by_step.items() if step not in steps and any(map(_is_branch_problem, inner))]
    if branches:
        return _without_invalid_parts(value, min(branches, key=_count_faults))
    if not by_step or not isinstance(value, dict | list):
        return value
    kept: Any = value.copy()
    for step in sorted(by_step.keys() & steps, reverse=True):
        kept[step] = _without_invalid_parts(kept[step], by_step[step])
        if kept[step] is _LEFT_OUT:
            del kept[step]
    return kept


def _is_branch_problem(problem: Problem) -> bool:
    """A step that is not in the value is a missing field, if the path ends there, and otherwise a union's branch."""
    path, kind = problem
    return bool(path) or not kind.startswith("missing")


def _count_faults(problems: list[Problem]) -> tuple[int, int]:
    """A branch that refuses the whole value is worse than any that refuses a part."""
    faults = [path for path, kind in problems if kind not in _STILL_TO_COME]
    return faults.count(()), len(faults)
