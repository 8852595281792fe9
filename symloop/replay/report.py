"""A replay as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from symloop.cache import Cause
from symloop.money import to_usd
from symloop.replay.bills import Bill, Replay, StepBill
from symloop.replay.charts import Column, column_chart, name_steps, runs_of_steps

_CONVERSATIONS_LISTED, _EVENTS_LISTED = 10, 12
_TOKEN_PARTS = ("read", "written", "uncached")


def html_report(result: Replay, title: str = "Replay") -> str:
    """Cost by strategy, the dearest conversations, one of them step by step, misses by cause and tokens per step."""
    # Conversations are shown under the default strategy, or else under the cheapest.
    name = "adaptive" if "adaptive" in result.bills else min(result.bills, key=result.over_ideal)
    bill, model = result.bills[name], escape(result.model)
    token_charts = "".join(_token_chart(label, each) for label, each in result.bills.items())
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{files("symloop.replay").joinpath("report.css").read_text("utf-8")}</style>
<h1>{escape(title)}</h1>
<p>The simulated input bill of {result.traffic}, at the prices and under the cache rules of {model}.
{" ".join(result.conditions)}</p>
<h2>Cost by strategy</h2>
<p>An ideal cache, in which nothing expires or is trimmed, would cost {_dollars(result.ideal_pico)}.<br>
{_key(read="up to the ideal", written="above it")}</p>
{_costs(result)}
<h2>The dearest conversations</h2>
<p>Under {escape(name)}.</p>
{_conversations(result, bill)}
<h2>The dearest one, step by step</h2>
<p>{escape(result.summaries[bill.dearest].id)} under {escape(name)}. Keep-alives count with the step before them.<br>
{_key(read="read", written="written", uncached="uncached", refreshed="keep-alives")}
{_key(miss="miss", clearing="clearing")}</p>
<div class="charts pair">{_dollar_chart(bill.dearest_steps)}{_events(bill.dearest_steps)}</div>
<h2>Misses by cause</h2>
<p>A miss reads less than the request before it had left in the cache. Its price is what those tokens cost over a read.
What a strategy never marked is no miss.</p>
{_misses(result)}
<h2>Tokens per step</h2>
<p>The mean prompt at each step, over the conversations that got so far. Keep-alives are left out.<br>
{_key(read="read", written="written", uncached="uncached")}</p>
<div class="charts">{token_charts}</div>
</html>
"""


def _costs(result: Replay) -> str:
    ideal = result.ideal_pico
    rows = [
        (name, bill.pico, f"{bill.refreshes:,}", _dollars(bill.refresh_pico), f"{bill.clearings:,}")
        for name, bill in result.bills.items()
    ]
    if result.observed.requests:
        rows.append((result.observed_label, result.observed.pico, "", "", ""))
    dearest, table = max(1, *(row[1] for row in rows)), []
    headings = ["Input bill", "Times ideal", "Keep-alives", "Their cost"]
    headings += ["Clearings"] if any(bill.clearings for bill in result.bills.values()) else []
    for name, pico, *counts in sorted(rows, key=lambda row: row[1]):
        parts = {"read": min(pico, ideal), "written": max(0, pico - ideal)}
        bar = "".join(f'<i class="{part}" style="width:{size / dearest:.2%}"></i>' for part, size in parts.items())
        cells = _cells(headings, (_dollars(pico), f"{pico / max(1, ideal):.3f}", *counts))
        table.append((name, f'<td class="bar"><div>{bar}</div></td>{cells}'))
    return _table(("Strategy", "", *headings), table)


def _conversations(result: Replay, bill: Bill) -> str:
    headings = ["Input bill", "Requests", "Ideal", *(["Observed"] if result.observed.requests else [])]
    rows = []
    for position, pico in heapq.nlargest(_CONVERSATIONS_LISTED, bill.by_conversation.items(), key=lambda item: item[1]):
        each = result.summaries[position]
        observed = _dollars(each.observed.pico) if each.observed.requests else ""
        rows.append(
            (each.id, _cells(headings, (_dollars(pico), f"{each.requests:,}", _dollars(each.ideal_pico), observed)))
        )
    return _table(("Conversation", *headings), rows)


def _dollar_chart(steps: Sequence[StepBill]) -> str:
    columns = []
    for numbers in runs_of_steps(len(steps), at_most=100):
        run = steps[numbers.start - 1 : numbers.stop - 1]
        parts = {
            "read": sum(step.read_pico for step in run) / len(run),
            "written": sum(step.written_pico for step in run) / len(run),
            "uncached": sum(step.uncached_pico for step in run) / len(run),
            "refreshed": sum(step.refresh_pico for step in run) / len(run),
        }
        events = "".join(f"; {event}" for step in run for event in _describe_events(step))
        text = f"{name_steps(numbers)}: {_dollars(sum(step.pico for step in run))}{events}"
        has_miss = any(step.miss and step.miss.cause is not Cause.CLEARED for step in run)
        columns.append(Column(numbers, parts, text, has_miss, any(step.cleared_tokens for step in run)))
    width = len(columns[0].steps)
    caption = "Dollars per step" if width == 1 else f"Dollars per step, as means of {width}"
    chart = column_chart(columns, label=caption, format_tick=lambda pico: f"${pico / 1e12:.3g}")
    return f"<figure><figcaption>{caption}</figcaption>{chart}</figure>"


def _events(steps: Sequence[StepBill]) -> str:
    eventful = [(number, step) for number, step in enumerate(steps, 1) if _describe_events(step)]
    dearest = sorted(heapq.nlargest(_EVENTS_LISTED, eventful, key=lambda item: item[1].pico), key=lambda item: item[0])
    items = "".join(
        f"<li><b>Step {number}, {_dollars(step.pico)}:</b> {escape('; '.join(_describe_events(step)))}.</li>"
        for number, step in dearest
    )
    caption = "Misses, keep-alives and clearings"
    caption += f": the {len(dearest)} dearest of {len(eventful):,} steps" if len(dearest) < len(eventful) else ""
    return f"<figure><figcaption>{caption}</figcaption><ul>{items or '<li>There were none.</li>'}</ul></figure>"


def _describe_events(step: StepBill) -> list[str]:
    events = []
    if step.cleared_tokens:
        events.append(f"cleared {step.cleared_tokens:,} tokens")
    if step.miss and step.miss.cause is not Cause.CLEARED:
        events.append(f"missed {step.miss.tokens:,} tokens ({step.miss.cause.replace('_', ' ')})")
    if step.refreshes:
        events.append(f"{step.refreshes} keep-alive{'s' * (step.refreshes > 1)} for {_dollars(step.refresh_pico)}")
    return events


def _misses(result: Replay) -> str:
    def cell(bill: Bill, cause: Cause) -> str:
        misses = bill.misses.get(cause)
        return f"<span>{_dollars(misses.pico)} <small>for {misses.count:,}</small></span>" if misses else ""

    causes = [cause for cause in Cause if any(cause in bill.misses for bill in result.bills.values())]
    if not causes:
        return "<p>There were none.</p>"
    headings = [cause.replace("_", " ").capitalize() for cause in causes]
    missing = {name: bill for name, bill in result.bills.items() if bill.misses}
    rows = [(name, _cells(headings, (cell(bill, cause) for cause in causes))) for name, bill in missing.items()]
    return _table(("Strategy", *headings), rows)


def _token_chart(name: str, bill: Bill) -> str:
    columns = []
    for numbers in runs_of_steps(len(bill.steps), at_most=60):
        run = bill.steps[numbers.start - 1 : numbers.stop - 1]
        requests = sum(step.requests for step in run)
        means = {part: sum(getattr(step, part) for step in run) / requests for part in _TOKEN_PARTS}
        amounts = ", ".join(f"{mean:,.0f} {part}" for part, mean in means.items())
        columns.append(Column(numbers, means, f"{name_steps(numbers)}: {amounts}"))
    chart = column_chart(columns, label="Tokens per step", format_tick=_short)
    return f"<figure><figcaption>{escape(name)}</figcaption>{chart}</figure>"


def _key(**labels: str) -> str:
    return "".join(f'<span class="key"><i class="{part}"></i>{label}</span>' for part, label in labels.items())


def _table(headings: Sequence[str], rows: Iterable[tuple[str, str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "\n".join(f"<tr><th>{escape(name)}</th>{cells}</tr>" for name, cells in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>"


def _cells(headings: Sequence[str], values: Iterable[str]) -> str:
    """One for each heading, which a narrow screen shows in the cell."""
    pairs = zip(headings, values, strict=False)
    return "".join(f'<td data-label="{heading}">{value}</td>' if value else "<td></td>" for heading, value in pairs)


def _short(tokens: float) -> str:
    return f"{tokens / 1000:,g}k" if tokens >= 1000 else f"{tokens:g}"


def _dollars(pico: int) -> str:
    usd = to_usd(pico)
    return f"${usd:,.4f}" if 0 < usd < 1 else f"${usd:,.2f}"
