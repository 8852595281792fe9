"""A replay as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from html import escape

from symloop.cache import Cause
from symloop.money import to_usd
from symloop.replay.billing import Bill, Replay, Tokens

_MAX_COLUMNS = 60
_PARTS = ("read", "written", "uncached")
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2128; --soft: #59636e; --line: #d8dee4; --paper: #fff;
  --read: #3b82c4; --written: #e8912d; --uncached: #8c959f }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --soft: #9aa5b1; --line: #343c46; --paper: #0f141a } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 62rem; margin: 2.5rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin: 0; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin: 2.5rem 0 0 }
p { color: var(--soft); margin: .3rem 0 1rem } small { color: var(--soft); display: block }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .4rem .6rem; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap }
th:first-child { text-align: left; padding-left: 0 } thead th { color: var(--soft); font-weight: 500 }
.bar { width: 40%; min-width: 8rem } .bar div { display: flex; height: 1rem }
i { display: inline-block; height: 100% } p i { width: .7rem; height: .7rem; margin: 0 .3rem 0 .6rem }
.read { background: var(--read); fill: var(--read) } .written { background: var(--written); fill: var(--written) }
.uncached { background: var(--uncached); fill: var(--uncached) }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)); gap: 1.2rem }
figure { margin: 0 } figcaption { font-weight: 600; overflow-wrap: anywhere }
svg text { fill: var(--soft); font-size: 10px } svg line { stroke: var(--line) }
"""


def html_report(result: Replay, title: str = "Replay") -> str:
    """Cost by strategy, tokens per step and misses by cause."""
    waits = "only while a tool runs" if result.closed else "while a tool runs and while a person is waited for"
    columns = {name: _columns(bill.steps) for name, bill in result.bills.items()}
    legend = "".join(f'<i class="{part}"></i>{part}' for part in _PARTS)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{_STYLE}</style>
<h1>{escape(title)}</h1>
<p>Simulated input bill for {result.requests:,} requests in {result.conversations:,} conversations, at the prices and
under the cache rules of {escape(result.model)}. Entries can be refreshed {waits}.</p>
<h2>Cost by strategy</h2>
<p>An ideal cache would cost {_dollars(result.ideal_pico)}: each request reads all that it shares with the one before,
and nothing expires.<br><i class="read"></i>up to the ideal<i class="written"></i>above it</p>
{_costs(result)}
<h2>Tokens per step</h2>
<p>The mean prompt at each step, over the conversations that got so far. Refreshes are left out. {legend}</p>
<div class="charts">{"".join(_chart(name, each) for name, each in columns.items())}</div>
<h2>Misses by cause</h2>
<p>A miss reads less than the request before it had left in the cache. Its price is what those tokens cost over a read.
What a strategy never marked is no miss.</p>
{_misses(result)}
</html>
"""


def _costs(result: Replay) -> str:
    dearest = max(1, *(bill.pico for bill in result.bills.values()))
    rows = []
    for name, bill in sorted(result.bills.items(), key=lambda item: item[1].pico):
        base = min(bill.pico, result.ideal_pico)
        bar = "".join(
            f'<i class="{part}" style="width:{pico / dearest:.2%}"></i>'
            for part, pico in (("read", base), ("written", bill.pico - base))
        )
        cells = (
            _dollars(bill.pico),
            f"{result.over_ideal(name):.3f}",
            f"{bill.refreshes:,}",
            _dollars(bill.refresh_pico),
        )
        rows.append((name, f'<td class="bar"><div>{bar}</div></td>{_cells(cells)}'))
    return _table(("Strategy", "", "Input bill", "Times ideal", "Refreshes", "Their cost"), rows)


def _misses(result: Replay) -> str:
    def cell(bill: Bill, cause: Cause) -> str:
        misses = bill.misses.get(cause)
        return f"{_dollars(misses.pico)}<small>{misses.count:,} missed</small>" if misses else "&ndash;"

    causes = [cause for cause in Cause if any(cause in bill.misses for bill in result.bills.values())]
    if not causes:
        return "<p>There were none.</p>"
    rows = [(name, _cells(cell(bill, cause) for cause in causes)) for name, bill in result.bills.items()]
    return _table(("Strategy", *(cause.replace("_", " ").capitalize() for cause in causes)), rows)


def _columns(steps: Sequence[Tokens]) -> list[tuple[range, list[float]]]:
    """Runs of steps, each with the mean tokens of every part."""
    width = math.ceil(len(steps) / _MAX_COLUMNS)
    columns = []
    for start in range(0, len(steps), width):
        run = steps[start : start + width]
        requests = sum(step.requests for step in run)
        means = [sum(getattr(step, part) for step in run) / requests for part in _PARTS]
        columns.append((range(start + 1, start + len(run) + 1), means))
    return columns


def _chart(name: str, columns: Sequence[tuple[range, list[float]]]) -> str:
    left, top, width, height = 44, 8, 254, 120
    tallest, each = max(1, *(sum(means) for _, means in columns)), width / len(columns)
    unit = 2 * 10 ** max(0, int(math.log10(tallest)) - 1)
    tallest = math.ceil(tallest / unit) * unit
    marks = [
        f'<line x1="{left}" x2="{left + width}" y1="{y}" y2="{y}"/>'
        f'<text x="{left - 4}" y="{y + 3}" text-anchor="end">{_short(tokens)}</text>'
        for y, tokens in ((top, tallest), (top + height / 2, tallest / 2), (top + height, 0))
    ]
    for number, (steps, means) in enumerate(columns):
        label = f"Step {steps[0]}" if len(steps) == 1 else f"Steps {steps[0]} to {steps[-1]}"
        amounts = ", ".join(f"{mean:,.0f} {part}" for part, mean in zip(_PARTS, means, strict=True))
        marks.append(f"<g><title>{label}: {amounts}</title>")
        y = float(top + height)
        for part, mean in zip(_PARTS, means, strict=True):
            tall = mean / tallest * height
            y -= tall
            place = f'x="{left + number * each:.1f}" y="{y:.1f}" width="{each * 0.85:.1f}" height="{tall:.1f}"'
            marks.append(f'<rect class="{part}" {place}/>' if mean else "")
        marks.append("</g>")
    marks.append(f'<text x="{left}" y="142">step 1</text>')
    marks.append(f'<text x="{left + width}" y="142" text-anchor="end">{columns[-1][0][-1]:,}</text>')
    svg = f'<svg viewBox="0 0 300 146" role="img" aria-label="Tokens per step">{"".join(marks)}</svg>'
    return f"<figure><figcaption>{escape(name)}</figcaption>{svg}</figure>"


def _table(headings: Sequence[str], rows: Sequence[tuple[str, str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "\n".join(f"<tr><th>{escape(name)}</th>{cells}</tr>" for name, cells in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>'


def _cells(values: Iterable[str]) -> str:
    return "".join(f"<td>{value}</td>" for value in values)


def _short(tokens: float) -> str:
    return f"{tokens / 1000:,g}k" if tokens >= 1000 else f"{tokens:g}"


def _dollars(pico: int) -> str:
    usd = to_usd(pico)
    return f"${usd:,.4f}" if 0 < usd < 1 else f"${usd:,.2f}"
