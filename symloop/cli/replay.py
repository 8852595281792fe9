"""`symloop replay`."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from symloop.cli.common import ImportOption, JsonOption, StoreOption, UserOption, import_source
from symloop.cli.sessions import stored_traces
from symloop.cli.terminal import count, dollars, note, plural, print_json, print_table, progress, say
from symloop.errors import ConfigError
from symloop.money import to_usd

if TYPE_CHECKING:
    from symloop.replay import Replay


def replay(
    model: Annotated[str, typer.Option(metavar="ID", help="Whose prices and cache rules apply.")],
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="A trace: one conversation a line.")] = None,
    strategy: Annotated[
        list[str] | None, typer.Option(metavar="NAME[:TTL]", help="Repeat it to compare. The default is the built-ins.")
    ] = None,
    closed: Annotated[bool, typer.Option("--closed", help="No keep-alives while waiting on a user.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="OUT", help="Also write a report to this file.")] = None,
    session: Annotated[list[str] | None, typer.Option(metavar="ID", help="A stored session, in place of FILE.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every stored session, or every one of --user.")] = False,
    user: UserOption = None,
    store: StoreOption = None,
    imports: ImportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Bill recorded traffic under each cache strategy."""
    import symloop.replay as library

    if sum(map(bool, (file, session, every))) != 1:
        raise ConfigError("Say what to replay, with exactly one of: a trace FILE, --session ID, --all.")
    if html and file and html.exists() and file.exists() and html.samefile(file):
        raise ConfigError(f"--html {html} would overwrite the trace. Name another file.")
    for source in imports or ():
        import_source(source)
    with progress("Replaying") as advance:
        traces = library.read_traces(file, advance) if file else _stored(store, session or (), user, advance)
        result = library.replay(traces, model, strategy or (), closed=closed)
    if as_json:
        print_json(result.to_json())
    else:
        _print(result)
    if html:
        _write_report(result, html)


def _stored(
    store: str | None, ids: Sequence[str], user: str | None, advance: Callable[[float], None]
) -> Iterator[dict[str, Any]]:
    async def read() -> list[dict[str, Any]]:
        return [trace async for trace in stored_traces(store, ids, user)]

    traces = asyncio.run(read())
    for done, trace in enumerate(traces, 1):
        yield trace
        advance(done / len(traces))


def _print(result: Replay) -> None:
    traffic = f"{plural(result.requests, 'request')} in {plural(result.conversations, 'conversation')}"
    say(f"Simulated input bill of {traffic}, on {result.model}", "bold")
    say(f"Sessions are {'closed' if result.closed else 'held open'} between turns.")
    say()
    rows = [["ideal", dollars(to_usd(result.ideal_pico)), "1.000", "", ""]]
    for name, bill in result.bills.items():
        causes = Counter({cause: misses.count for cause, misses in bill.misses.items()}).most_common()
        misses = ", ".join(f"{times:,} {cause}" for cause, times in causes)
        rows.append([name, dollars(to_usd(bill.pico)), f"{result.over_ideal(name):.3f}", count(bill.refreshes), misses])
    print_table(("strategy", ">input", ">over ideal", ">keep-alives", "misses"), rows)


def _write_report(result: Replay, path: Path) -> None:
    from symloop.replay import html_report

    try:
        path.write_text(html_report(result), "utf-8")
    except OSError as error:
        raise ConfigError(f"The report cannot be written to {path}: {error.strerror}.") from None
    note(f"Wrote {path}", "dim")
