"""`symloop spend`."""

from __future__ import annotations

import csv
import sys
from typing import Annotated, Any

import typer

from symloop.cli.common import JsonOption, StoreOption, blocking, existing_store, place_of
from symloop.cli.ledger import SinceOption, UntilOption, spreadsheet_text
from symloop.cli.terminal import count, dollars, note, plural, print_json, print_table
from symloop.errors import ConfigError
from symloop.money import to_usd
from symloop.store import Spend, Store
from symloop.store.ledger.spend import LABELS

_DOLLAR_COLUMNS = {"cost_usd": "spent_pico", "uncertain_usd": "uncertain_pico", "saved_usd": "saved_pico"}
_COUNT_COLUMNS = {
    "calls": "calls",
    "unpriced_calls": "unpriced_calls",
    "tokens": "spent_tokens",
    "uncertain_tokens": "uncertain_tokens",
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": "cache_read_tokens",
    "cache_write_tokens": "cache_write_tokens",
}


@blocking
async def spend(
    by: Annotated[str, typer.Option(metavar="NAME", help="model, agent, user, session, day or a tag.")] = "model",
    since: SinceOption = None,
    until: UntilOption = None,
    user: Annotated[str | None, typer.Option("--user", metavar="ID", help="Only this user's calls.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show what was spent, by model, agent, user, session, day or any tag."""
    if as_json and as_csv:
        raise ConfigError("Give --json or --csv, not both.")
    opened = await existing_store(store)
    lines = await opened.spend(by, since=since, until=until, user=user)
    if as_json:
        print_json([{"value": line.value, by: line.value, **_figures(line)} for line in lines])
    elif as_csv:
        _print_csv(by, lines)
    elif lines:
        _print_table(by, lines)
    else:
        note(f"{place_of(opened)} has no calls that match.")
    if by not in LABELS and [line.value for line in lines] == [None]:
        await _suggest_names(opened, by)


def _figures(line: Spend) -> dict[str, Any]:
    """Dollars are text, which keeps them exact."""
    amounts = {column: f"{to_usd(getattr(line, field)):f}" for column, field in _DOLLAR_COLUMNS.items()}
    return amounts | {column: getattr(line, field) for column, field in _COUNT_COLUMNS.items()}


def _print_csv(by: str, lines: list[Spend]) -> None:
    sheet = csv.writer(sys.stdout, lineterminator="\n")
    sheet.writerow((by, *_DOLLAR_COLUMNS, *_COUNT_COLUMNS))
    sheet.writerows((spreadsheet_text(line.value or ""), *_figures(line).values()) for line in lines)
    sys.stdout.flush()


def _print_table(by: str, lines: list[Spend]) -> None:
    _, *columns = zip(*lines, strict=True)
    total = Spend("total", *map(sum, columns))
    rows = (
        [
            "(none)" if line.value is None else line.value,
            count(line.calls),
            count(line.spent_tokens),
            *(_signed_dollars(pico) for pico in (line.spent_pico, line.uncertain_pico, line.saved_pico)),
        ]
        for line in (*lines, total)
    )
    print_table((by, ">calls", ">tokens", ">cost", ">uncertain", ">saved"), rows)
    if total.unpriced_calls:
        note(f"The cost leaves out {plural(total.unpriced_calls, 'call')} on a model with no known price.")


def _signed_dollars(pico: int) -> str:
    return f"{'-' if pico < 0 else ''}{dollars(to_usd(abs(pico)))}"


async def _suggest_names(store: Store, by: str) -> None:
    names = [name for name in (*LABELS, *await store.tag_names()) if name != by]
    note(f"None of these calls has the tag {by!r}. You can also report by: {', '.join(names)}.")
