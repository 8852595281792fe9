"""The report's charts: stacked columns, as SVG with no script."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

_LEFT, _TOP, _WIDTH, _HEIGHT = 46, 22, 290, 130


class Column(NamedTuple):
    """One step, or a run of steps that share a column."""

    steps: range
    parts: dict[str, float]
    """From the bottom up, by CSS class."""
    text: str
    """Its figures in words."""
    has_miss: bool = False
    has_clearing: bool = False


def runs_of_steps(count: int, at_most: int) -> list[range]:
    """Steps 1 to `count`, in so many equal runs or fewer."""
    width = math.ceil(count / at_most)
    return [range(start, min(start + width, count + 1)) for start in range(1, count + 1, width)]


def name_steps(steps: range) -> str:
    """Such as "Step 3" or "Steps 3 to 5"."""
    return f"Step {steps[0]}" if len(steps) == 1 else f"Steps {steps[0]} to {steps[-1]}"


def column_chart(columns: Sequence[Column], *, label: str, format_tick: Callable[[float], str]) -> str:
    """The chart, followed by its figures as a list, so that they can be read without a mouse."""
    tallest = max(1, *(sum(column.parts.values()) for column in columns))
    unit = 2 * 10 ** max(0, int(math.log10(tallest / 2)))
    top_value, each, bottom = math.ceil(tallest / unit) * unit, _WIDTH / len(columns), _TOP + _HEIGHT
    marks = [
        f'<line x1="{_LEFT}" x2="{_LEFT + _WIDTH}" y1="{y}" y2="{y}"/>'
        f'<text x="{_LEFT - 4}" y="{y + 3}" text-anchor="end">{format_tick(value)}</text>'
        for y, value in ((_TOP, top_value), (_TOP + _HEIGHT / 2, top_value / 2), (bottom, 0))
    ]
    for number, column in enumerate(columns):
        x, y, width = _LEFT + number * each, float(bottom), each * 0.85
        marks.append(f"<g><title>{escape(column.text)}</title>")
        for part, value in column.parts.items():
            if height := value / top_value * _HEIGHT:
                y -= height
                marks.append(
                    f'<rect class="{part}" x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"/>'
                )
        if column.has_miss:
            y -= 6
            marks.append(f'<circle class="miss" cx="{x + width / 2:.1f}" cy="{y + 1:.1f}" r="2.3"/>')
        if column.has_clearing:
            marks.append(f'<path class="clearing" d="M{x + width / 2:.1f} {y - 2:.1f}l-3-5h6z"/>')
        marks.append("</g>")
    marks.append(f'<text x="{_LEFT}" y="{bottom + 14}">step 1</text>')
    marks.append(f'<text x="{_LEFT + _WIDTH}" y="{bottom + 14}" text-anchor="end">{columns[-1].steps[-1]:,}</text>')
    figures = "".join(f"<li>{escape(column.text)}</li>" for column in columns)
    return (
        f'<svg viewBox="0 0 340 {bottom + 20}" role="img" aria-label="{escape(label)}">{"".join(marks)}</svg>'
        f"<details><summary>Figures</summary><ul>{figures}</ul></details>"
    )
