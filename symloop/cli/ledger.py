"""`symloop ledger`."""

from __future__ import annotations

import csv
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from symloop.budget.balance import NO_TOTALS, Totals, effect
from symloop.budget.pot_keys import window
from symloop.cli.common import ExitCode, JsonOption, LimitOption, StoreOption, blocking, existing_store, place_of
from symloop.cli.terminal import (
    amount_json,
    count,
    dollars,
    moment,
    note,
    one_line,
    plural,
    print_json,
    print_table,
    say,
)
from symloop.errors import ConfigError, StoreError
from symloop.money import Amount, to_usd
from symloop.store import Keys, LedgerEntry, Reconciliation, Report, Store, read_public_keys

app = typer.Typer(name="ledger", help="Show, verify, correct and export the ledger.", no_args_is_help=True)

SinceOption = Annotated[str | None, typer.Option(metavar="DAY", help="The first day, in UTC, as 2027-01-01.")]
UntilOption = Annotated[str | None, typer.Option(metavar="DAY", help="The last day, which is included.")]

_END = 2**62
_TEXT_COLUMNS = ("at", "kind", "hold", "model", "purpose", "pots", "reason")
_CHANGE_COLUMNS = tuple(f"{total}_{unit}" for total in Totals._fields for unit in ("usd", "tokens"))
_LABEL_COLUMNS = ("day", "agent", "user", "session", "tags")


@app.command()
@blocking
async def show(
    limit: LimitOption = 20,
    before: Annotated[int | None, typer.Option(min=1, max=_END, metavar="N", help="End before this entry.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the latest entries."""
    entries = await (await existing_store(store)).entries(before=before or _END, limit=limit, newest_first=True)
    found = [_read(entry) for entry in reversed(entries)]
    if as_json:
        print_json(found)
    else:
        print_table((">entry", "at", "kind", "hold", "model", ">amount", ">tokens", "reason"), map(_row, found))


@app.command()
@blocking
async def verify(
    key: Annotated[list[str] | None, typer.Option(metavar="HEX", help="A public key to trust.")] = None,
    keys: Annotated[Path | None, typer.Option(metavar="FILE", help="Public keys to trust, one a line.")] = None,
    head: Annotated[str | None, typer.Option("--head", metavar="HEAD", help="From an earlier verify.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every entry, and recompute every balance.

    It trusts this host's public keys unless you give others. An earlier head shows that no entry was cut off since.
    """
    opened = await existing_store(store)
    trusted = [*(key or ()), *(read_public_keys(keys) if keys else ())] if key or keys else None
    report = await opened.verify(keys=trusted, head=head)
    if as_json:
        print_json(report_json(report) | {"store": place_of(opened)})
    elif report.ok:
        say(f"Verified {place_of(opened)} (entries: {report.entries:,}, chains: {report.chains:,})", "green")
        say(f"Head, to keep elsewhere: {report.head}")
    else:
        say(f"Not verified: {report.problem}", "red")
    if not report.ok:
        raise typer.Exit(ExitCode.LEDGER_AT_FAULT)


@app.command()
@blocking
async def reconcile(
    hold: Annotated[str | None, typer.Argument(metavar="HOLD", help="Leave it out to list them.")] = None,
    usd: Annotated[str | None, typer.Option("--usd", metavar="USD", help="What the provider billed.")] = None,
    tokens: Annotated[int | None, typer.Option(metavar="N", help="What the provider counted.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Settle all, from the invoice's total in --usd.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="With --all: one model, or PROVIDER: for all.")
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="With --all: only say what would happen.")] = False,
    limit: LimitOption = 100,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the uncertain charges, settle one, or settle them together against an invoice.

    With --all, --usd is the invoice's whole figure for that model and those days. What the settled calls do not
    explain is shared among the uncertain charges.
    """
    if every:
        if hold is not None or usd is None or tokens is not None:
            raise ConfigError("With --all, give the invoice's total as --usd, and no hold or --tokens.")
        opened = await existing_store(store)
        outcome = await opened.reconcile_all(usd=usd, since=since, until=until, model=model, dry_run=dry_run)
        _print_reconciliation(outcome, dry_run=dry_run, as_json=as_json)
        return
    if model or since or until or dry_run:
        raise ConfigError("--model, --since, --until and --dry-run go with --all. Add it, or leave them out.")
    if (hold is None) != (usd is None and tokens is None):
        raise ConfigError(
            "To settle a charge, give its hold's id with --usd, --tokens or both. To settle all against an invoice, "
            "give --all and --usd. To list them, give none of these."
        )
    opened = await existing_store(store)
    if hold is None:
        await _list_uncertain(opened, limit, as_json)
        return
    amount = await opened.reconcile(hold, usd=usd, tokens=tokens)
    if as_json:
        print_json({"hold": hold, **amount_json(amount)})
    else:
        say(f"Settled {hold} at {dollars(amount.usd)} and {amount.tokens:,} tokens.")


@app.command()
@blocking
async def export(
    store: StoreOption = None,
    as_json: Annotated[
        bool, typer.Option("--json/--csv", help="Signed entries, one a line; or what each adds to the totals.")
    ] = True,
) -> None:
    """Print every entry, the oldest first."""
    entries = (await existing_store(store)).export()
    if as_json:
        async for entry in entries:
            print_json(entry.to_json())
        return
    sheet = csv.writer(sys.stdout, lineterminator="\n")
    sheet.writerow(("entry", *_TEXT_COLUMNS, *_CHANGE_COLUMNS, *_LABEL_COLUMNS))
    async for entry in entries:
        sheet.writerow(_sheet_row(_read(entry)))
    sys.stdout.flush()


@app.command()
def key(as_json: JsonOption = False) -> None:
    """Print the public key that this host signs with."""
    keys = Keys()
    _print_key(keys.public(), keys, as_json)


@app.command("rotate-key")
def rotate_key(as_json: JsonOption = False) -> None:
    """Sign with a new key. The old one stays trusted."""
    keys = Keys()
    _print_key(keys.rotate(), keys, as_json)


def report_json(report: Report) -> dict[str, Any]:
    """An audit's findings, as --json prints them."""
    return {"ok": report.ok, **report._asdict()}


def _print_key(public: str, keys: Keys, as_json: bool) -> None:
    if as_json:
        print_json({"public_key": public, "trusted": sorted(keys.trusted())})
    else:
        say(public)


def _print_reconciliation(outcome: Reconciliation, *, dry_run: bool, as_json: bool) -> None:
    settled, charged, billed = map(to_usd, (outcome.settled_pico, outcome.charged_pico, outcome.billed_pico))
    if as_json:
        amounts = {"settled_usd": settled, "charged_usd": charged, "billed_usd": billed}
        print_json({"charges": outcome.charges, **amounts, "dry_run": dry_run})
    else:
        say(
            f"{'Would settle' if dry_run else 'Settled'} {plural(outcome.charges, 'uncertain charge')} of "
            f"{dollars(charged)} at {dollars(billed)}. Settled calls explain the invoice's other {dollars(settled)}."
        )


async def _list_uncertain(store: Store, limit: int, as_json: bool) -> None:
    found: list[dict[str, Any]] = [
        {"hold": each.id, "at": moment(each.reserved_at), "model": each.model, "reason": each.reason}
        | {"agent": each.agent or None, "user": each.user}
        | amount_json(each.amount)
        for each in await store.holds(uncertain=True, limit=limit)
    ]
    if as_json:
        print_json(found)
    elif found:
        columns = ("hold", "at", "model", "user", "reason")
        rows = (
            [*(each[name] or "-" for name in columns), dollars(each["usd"]), count(each["tokens"])] for each in found
        )
        print_table((*columns, ">charged", ">tokens"), rows)
    else:
        note("No charge is uncertain.")


def _read(entry: LedgerEntry) -> dict[str, Any]:
    """An entry's fields, with its time and amount as people read them."""
    try:
        fields = entry.fields
        limit = fields.get("limit") or fields.get("was")
        amount = Amount(limit["limit_pico"], limit["limit_tokens"]) if limit else Amount(*fields["amount"])
        return {"position": entry.position, "at": moment(fields["at_ms"] / 1000), **amount_json(amount), **fields}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StoreError(f"Entry {entry.position} is damaged. Run `symloop ledger verify`.") from None


def _row(entry: dict[str, Any]) -> list[str]:
    start = [str(entry["position"]), entry["at"], entry["kind"]]
    if limit := entry.get("limit") or entry.get("was"):
        usd = "-" if entry["usd"] is None else dollars(entry["usd"])
        tokens = "-" if entry["tokens"] is None else count(entry["tokens"])
        return [*start, "-", "-", usd, tokens, f"{entry['reason']} {limit['name']!r} {limit['user'] or ''}"]
    return [
        *start,
        entry["hold"],
        entry["model"],
        dollars(entry["usd"]),
        count(entry["tokens"]),
        entry.get("reason", ""),
    ]


def _sheet_row(entry: dict[str, Any]) -> list[object]:
    """Each column of amounts sums to the ledger's total, since a row holds what its entry changed."""
    texts = entry | {
        "pots": " ".join(entry.get("pots", ())),
        "day": window("day", entry.get("reserved_at_ms", entry["at_ms"]) / 1000),
        "tags": json.dumps(entry["tags"], ensure_ascii=False) if "tags" in entry else "",
    }
    row: list[object] = [entry["position"], *(spreadsheet_text(texts.get(name, "")) for name in _TEXT_COLUMNS)]
    for change in NO_TOTALS if entry["kind"] == "limit" else effect(entry):
        row += ["" if change.unpriced else f"{to_usd(change.pico):f}", change.tokens]
    return row + [spreadsheet_text(texts.get(name, "")) for name in _LABEL_COLUMNS]


def spreadsheet_text(text: str) -> str:
    """Text that a spreadsheet will not run as a formula. Users and providers choose some of what is exported."""
    text = one_line(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
