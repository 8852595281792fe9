"""`symloop replay`."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from symloop.cache import CachePolicy
from symloop.cli.common import ImportOption, JsonOption, StoreOption, UserOption, existing_store, import_source
from symloop.cli.sessions import stored_traces
from symloop.cli.terminal import count, dollars, note, print_json, print_table, progress, say
from symloop.errors import ConfigError
from symloop.money import to_usd

if TYPE_CHECKING:
    from symloop.replay import Replay


def replay(
    path: Annotated[
        Path | None, typer.Argument(metavar="[FILE|FOLDER]", help="A trace, or a folder of Claude Code's session logs.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="Whose prices and rules apply. The default is the most used one.")
    ] = None,
    strategy: Annotated[
        list[str] | None, typer.Option(metavar="NAME[:TTL]", help="Repeat it to compare. The default is the built-ins.")
    ] = None,
    closed: Annotated[bool, typer.Option("--closed", help="No keep-alives while waiting on a user.")] = False,
    trim: Annotated[bool, typer.Option("--trim", help="Clear old tool results, as trim=True does.")] = False,
    baselines: Annotated[bool, typer.Option("--baselines", help="Also bill what other frameworks do.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="OUT", help="Also write a report to this file.")] = None,
    session: Annotated[list[str] | None, typer.Option(metavar="ID", help="A stored session, in place of FILE.")] = None,
    every: Annotated[bool, typer.Option("--all", help="All stored and metered traffic, or all of --user.")] = False,
    user: UserOption = None,
    store: StoreOption = None,
    imports: ImportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Bill recorded traffic under each cache strategy."""
    import symloop.replay as library
    from symloop.replay.baselines import BASELINES

    if sum(map(bool, (path, session, every))) != 1:
        raise ConfigError("Say what to replay, with exactly one of: a FILE or FOLDER, --session ID, --all.")
    if html and path and html.exists() and path.exists() and (html.samefile(path) or html.suffix == ".jsonl"):
        raise ConfigError(f"--html {html} would overwrite recorded traffic. Name another file.")
    for source in imports or ():
        import_source(source)
    for name in set(strategy or ()) - BASELINES.keys():
        CachePolicy.of(name)  # A misspelt name is refused before a large folder is read.
    with progress("Reading") as advance:
        traffic = library.read_traffic(path, advance) if path else asyncio.run(_stored(store, session or (), user))
    with progress("Replaying") as advance:
        result = library.replay(
            traffic, model, strategy or (), closed=closed, trim=trim, baselines=baselines, progress=advance
        )
    if as_json:
        print_json(result.to_json())
    else:
        _print(result)
    if html:
        _write_report(result, html)


async def _stored(store: str | None, ids: Sequence[str], user: str | None) -> list[dict[str, Any]]:
    from symloop.replay.metered import metered_traces

    traces = [trace async for trace in stored_traces(store, ids, user)]
    return traces if ids else traces + [trace async for trace in metered_traces(await existing_store(store), user)]


def _print(result: Replay) -> None:
    say(f"Simulated input bill of {result.traffic}, on {result.model}", "bold")
    say()
    ideal = result.ideal_pico
    rows = [["ideal", dollars(to_usd(ideal)), "1.000", "", ""]]
    if (observed := result.observed).requests:
        rows.append(
            [result.observed_label, dollars(to_usd(observed.pico)), f"{observed.pico / max(1, ideal):.3f}", "", ""]
        )
    for name, bill in result.bills.items():
        causes = Counter({cause: misses.count for cause, misses in bill.misses.items()}).most_common()
        misses = ", ".join(f"{times:,} {cause}" for cause, times in causes)
        rows.append([name, dollars(to_usd(bill.pico)), f"{result.over_ideal(name):.3f}", count(bill.refreshes), misses])
    print_table(("strategy", ">input", ">over ideal", ">keep-alives", "misses"), rows)
    say()
    for line in result.conditions:
        say(line)


def _write_report(result: Replay, path: Path) -> None:
    from symloop.replay import html_report

    try:
        path.write_text(html_report(result), "utf-8")
    except OSError as error:
        raise ConfigError(f"The report cannot be written to {path}: {error.strerror}.") from None
    note(f"Wrote {path}", "dim")
