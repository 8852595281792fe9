"""`symloop sessions`."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any

import typer

from symloop.cli.common import (
    JsonOption,
    LimitOption,
    SessionArgument,
    StoreOption,
    UserOption,
    blocking,
    existing_store,
    place_of,
)
from symloop.cli.terminal import dollars, moment, note, plural, print_json, print_table, prose, say
from symloop.conversation import Sessions
from symloop.errors import ConfigError, SessionError
from symloop.messages import Block, Media, Text, Thinking, ToolCall, ToolResult
from symloop.session.history import transcript
from symloop.store import SessionKey

app = typer.Typer(name="sessions")

_EVERY = 10**9
_UNITS_S = {"h": 3600, "d": 86400, "w": 7 * 86400}
_AGE = re.compile(r"(\d{1,6}(?:\.\d+)?) *(h|hours?|d|days?|w|weeks?)", re.ASCII)


@app.callback(invoke_without_command=True)
def sessions(
    context: typer.Context,
    user: UserOption = None,
    limit: LimitOption = 100,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List, show, fork, delete and export sessions."""
    if context.invoked_subcommand:  # An option means the same before the subcommand as after it.
        given = {"user": user, "limit": limit, "store": store, "as_json": as_json}
        context.default_map = {context.invoked_subcommand: given}
    else:
        list_sessions(user, limit, store, as_json)


@app.command("list")
@blocking
async def list_sessions(
    user: UserOption = None,
    limit: LimitOption = 100,
    store: StoreOption = None,
    as_json: JsonOption = False,
    search: Annotated[str, typer.Option(metavar="WORDS", help="Only those whose id or first prompt has these.")] = "",
) -> None:
    """List the sessions, the last used first."""
    opened = await existing_store(store)
    infos, total = await opened.find_sessions(user, text=search, limit=limit)
    found: list[dict[str, Any]] = [
        {"id": each.key.id, "user": each.key.owner or None, "agent": each.agent, "updated_at": moment(each.updated_at)}
        for each in infos
    ]
    if as_json:
        print_json(found)
    elif found:
        print_table(
            ("session", "user", "agent", "last used"), ([cell or "-" for cell in row.values()] for row in found)
        )
    else:
        note(f"There are no {'such ' if search else ''}sessions in {place_of(opened)}.")
    if total > len(found):
        note(f"These are {len(found):,} of {total:,}. Raise --limit to see more.")


@app.command()
@blocking
async def show(
    session: SessionArgument, user: UserOption = None, store: StoreOption = None, as_json: JsonOption = False
) -> None:
    """Print a session's whole transcript."""
    from symloop.cli.view import approval_json

    found = await Sessions(await existing_store(store)).get(session, user=user)
    messages = transcript(found.log)
    if as_json:
        described = [{"role": each.role, "blocks": list(map(_block_json, each.blocks))} for each in messages]
        waiting = list(map(approval_json, found.approvals))
        print_json({"id": found.id, "user": user, "cost_usd": found.cost, "messages": described, "approvals": waiting})
        return
    for number, message in enumerate(messages, 1):
        speaker = "tools" if message.results else "symloop" if message.is_note else message.role
        say(f"{number}. {speaker}", "bold")
        for block in message.blocks:
            # Indented, so that no text can pass for the heading of another message.
            print("   " + prose(_block_text(block)).rstrip().replace("\n", "\n   "))
    for approval in found.approvals:
        say(f"{approval.call.name} waits for approval {approval.id}", "yellow")
    say(f"{plural(len(messages), 'message')}, {dollars(found.cost)}", "dim")


@app.command()
@blocking
async def fork(
    session: SessionArgument,
    at: Annotated[int | None, typer.Option(metavar="N", help="Keep the first N messages, as `show` counts.")] = None,
    new_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The new session's id.")] = None,
    user: UserOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a session, or its start, and print the new id."""
    made = await Sessions(await existing_store(store)).fork(session, at=at, id=new_id, user=user)
    if as_json:
        print_json({"id": made.id, "user": made.user})
    else:
        say(made.id)


@app.command()
@blocking
async def delete(
    session: Annotated[
        str | None, typer.Argument(metavar="SESSION", help="An id, as `symloop sessions` lists it.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Every session unused for so long, as 12h, 30d or 8w.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="All sessions and preferences of --user.")] = False,
    user: UserOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove the text of one session, of old sessions or of one user's sessions, for good."""
    if [session is not None, older_than is not None, every].count(True) != 1:
        raise ConfigError("Say what to delete in one way: a session's id, --older-than AGE, or --all with --user.")
    if session is None:
        deleted = await _delete_many(older_than=older_than, user=user, store=store)
        if as_json:
            print_json({"deleted": deleted, "user": user})
        else:
            what = plural(deleted, "session") + (" and the user's preferences" if every else "")
            say(f"Deleted {what}. Charges stay in the ledger.")
        return
    if not await Sessions(await existing_store(store)).delete(session, user=user):
        raise SessionError(f"There is no session {session!r}. One that has a user needs that --user.")
    if as_json:
        print_json({"deleted": session, "user": user})
    else:
        say(f"Deleted {session}. Its charges stay in the ledger.")


@app.command()
@blocking
async def export(
    ids: Annotated[list[str] | None, typer.Argument(metavar="SESSION", help="The sessions' ids.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every session, or every one of --user.")] = False,
    user: UserOption = None,
    store: StoreOption = None,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True,
) -> None:
    """Print sessions as traces: sizes and times, but no text."""
    if bool(ids) == every:
        raise ConfigError("Name the sessions to export, or give --all.")
    async for trace in stored_traces(store, ids or (), user):
        print_json(trace)


async def stored_traces(store: str | None, ids: Sequence[str], user: str | None) -> AsyncIterator[dict[str, Any]]:
    """The traces of these sessions; with no ids, of all that have made a request, the oldest first."""
    from symloop.replay.export import to_trace

    opened = await existing_store(store)
    kept = Sessions(opened)
    keys = [SessionKey(user or "", each) for each in ids] or [
        each.key for each in sorted(await kept.list(user=user, limit=_EVERY), key=lambda each: each.created_at)
    ]
    for key in keys:
        session = key.id
        records, info = await kept.records(session, user=key.owner or None), await opened.session_info(key)
        if trace := to_trace(session, records, agent=info.agent if info else ""):
            yield trace
        elif ids:
            raise SessionError(f"Session {session!r} has made no request, so it has no trace.")


async def _delete_many(*, older_than: str | None, user: str | None, store: str | None) -> int:
    if user == "" or (user is None and older_than is None):
        raise ConfigError("Give the user's id with --user. To delete everyone's sessions, give only --older-than 0d.")
    if older_than is None:
        return await (await existing_store(store)).delete_user(user or "")
    age = _AGE.fullmatch(older_than.strip().lower())
    if age is None:
        raise ConfigError(f"--older-than {older_than!r:.40} is not an age. Give hours, days or weeks: 12h, 30d or 8w.")
    age_s = float(age[1]) * _UNITS_S[age[2][0]]
    return await (await existing_store(store)).delete_sessions(older_than_s=age_s, owner=user)


def _block_json(block: Block) -> dict[str, Any]:
    match block:
        case Text() | Thinking():
            return {"type": type(block).__name__.lower(), "text": block.text}
        case ToolCall():
            return {"type": "tool_call", "id": block.id, "name": block.name, "arguments": block.arguments}
        case ToolResult():
            content = list(map(_block_json, block.content))
            return {"type": "tool_result", "call_id": block.call_id, "is_error": block.is_error, "content": content}
        case Media():
            return {"type": "media", "media_type": block.media_type, "bytes": len(block.data)}
    return {"type": "other"}


def _block_text(block: Block) -> str:
    match block:
        case Text():
            return block.text
        case Thinking():
            return f"[thinking] {block.text}"
        case ToolCall():
            return f"-> {block.name} {block.arguments_json}"
        case ToolResult():
            return ("<- [error] " if block.is_error else "<- ") + "\n".join(map(_block_text, block.content))
        case Media():
            return f"[{block.media_type}, {len(block.data):,} bytes]"
    return "[a block of the provider's own]"
