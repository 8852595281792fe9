"""`symloop run` and `symloop chat`."""

from __future__ import annotations

import io
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from symloop.budget import Budget
from symloop.bulk import JobOptions
from symloop.cli.common import (
    AgentArgument,
    ExitCode,
    JsonOption,
    StoreOption,
    UserOption,
    default_store,
    load_agent,
    settle_stopped_calls,
)
from symloop.cli.terminal import ask, note, plural
from symloop.config import MAX_TEXT_CHARS
from symloop.conversation import GENERATED
from symloop.errors import ConfigError, SessionError
from symloop.runtime import run_blocking

if TYPE_CHECKING:
    from symloop.cli.terminal_session import TerminalSession

SessionOption = Annotated[
    str | None, typer.Option("--session", metavar="ID", help="A session to go on with, or start.")
]
CacheOption = Annotated[str | None, typer.Option("--cache", metavar="NAME[:TTL]", help="A strategy, or off.")]
ModelOption = Annotated[str | None, typer.Option("--model", metavar="PROVIDER:ID", help="In place of the agent's.")]

_QUIET_PIPE_S = 3


def run(
    agent: AgentArgument,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="It follows any piped input. Leave both out to resume.")
    ] = None,
    session: SessionOption = None,
    user: UserOption = None,
    budget: Annotated[
        str | None, typer.Option(metavar="USD", help="The most that this prompt or job may cost, resumes included.")
    ] = None,
    cache: CacheOption = None,
    model: ModelOption = None,
    approve: Annotated[list[str] | None, typer.Option(metavar="ID", help="Say yes to a call that waits.")] = None,
    deny: Annotated[list[str] | None, typer.Option(metavar="ID", help="Say no to a call that waits.")] = None,
    each: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Run once for each line, or each row of a .csv or .jsonl file. Prints JSON."),
    ] = None,
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --each: the column or key that holds the prompt.")
    ] = None,
    job: Annotated[str | None, typer.Option(metavar="NAME", help="With --each: a job to go on with, or start.")] = None,
    max_wait: Annotated[
        str | None, typer.Option(metavar="TIME", help="With --each: how long it may take to save money, such as 24h.")
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="With --each: how many runs may be at work at once.")
    ] = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="With --each: only estimate the cost.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give an agent one prompt or a file of them, or resume a session."""
    from symloop.cli.terminal_job import TerminalJob, seconds_in
    from symloop.cli.terminal_session import TerminalSession

    if each is not None:
        if session or approve or deny:
            raise ConfigError("--each starts a session for each input. Leave out --session, --approve and --deny.")
        options = JobOptions(user=user, cache=cache, job=job, max_wait_s=seconds_in(max_wait) if max_wait else None)
        options["budget"] = None if budget is None else Budget(usd=budget)
        if concurrency:
            options["concurrency"] = concurrency
        found = load_agent(agent)
        found = found.replace(model=found.model if model is None else model, store=default_store(store, found))
        raise typer.Exit(TerminalJob(found, prompt, options).run(each, field, only_estimates=estimate))
    if field or job or max_wait or concurrency or estimate:
        raise ConfigError("--field, --job, --max-wait, --concurrency and --estimate are for a file. Add --each FILE.")
    decisions = dict.fromkeys(approve or (), True) | dict.fromkeys(deny or (), False)
    if decisions and (prompt is not None or session is None):
        raise ConfigError("--approve and --deny resume a session. Give --session, and no prompt.")
    limit = None if budget is None else Budget(usd=budget, per="run")
    talk = TerminalSession(
        agent, session=session, user=user, budget=limit, cache=cache, model=model, store=store, as_json=as_json
    )
    code = talk.turn(None if decisions else _prompt(prompt), decisions, is_last=True)
    if code is ExitCode.AWAITING_APPROVAL:
        talk.suggest_decisions()
    elif code is ExitCode.BUDGET_EXHAUSTED:
        talk.suggest(f"To resume, {'with a higher --budget' if budget else 'once the budget is raised'}", "run")
    elif code in (ExitCode.INTERRUPTED, ExitCode.FAILED, ExitCode.MAX_STEPS, ExitCode.TRUNCATED):
        talk.suggest("To resume", "run")
    elif talk.has_begun and talk.store.durable:
        note(f"Session {talk.session}", "dim")
    raise typer.Exit(code)


def chat(
    agent: Annotated[
        str | None, typer.Argument(metavar="AGENT", help="As for `run`. With none, talk to --model itself.")
    ] = None,
    session: SessionOption = None,
    user: UserOption = None,
    budget: Annotated[str | None, typer.Option(metavar="USD", help="The most that this session may cost.")] = None,
    cache: CacheOption = None,
    model: ModelOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Talk to an agent, keeping its cache warm as you type."""
    from symloop.cli.terminal_session import TerminalSession

    if not (agent or model):
        raise ConfigError("There is nobody to talk to. Name an agent as module:Name, or give --model.")
    limit = None if budget is None else Budget(usd=budget, per="session")
    talk = TerminalSession(
        agent, session=session, user=user, budget=limit, cache=cache, model=model, store=store, as_json=as_json
    )
    held = AsyncExitStack()
    talk.session = run_blocking(held.enter_async_context(talk.agent.session(session, user=user)))
    try:
        must_exist = bool(session and session.startswith(GENERATED))
        code = _chat_in_terminal(talk, must_exist) if talk.can_ask else _chat_from_pipe(talk)
    except KeyboardInterrupt:
        note()
        code = ExitCode.INTERRUPTED
    finally:
        run_blocking(held.aclose())
        settle_stopped_calls()
    if talk.spend.refreshes:
        note(f"Spent {talk.spend}, with {plural(talk.spend.refreshes, 'keep-alive')}.", "dim")
    if code is ExitCode.AWAITING_APPROVAL:
        talk.suggest_decisions()
    else:
        talk.suggest("To go on", "chat", *(() if budget is None else ("--budget", budget)))
    raise typer.Exit(code)


def _chat_in_terminal(talk: TerminalSession, must_exist: bool) -> ExitCode:
    note("Ctrl-C stops a turn and /resume goes on with it. Ctrl-D or /exit leaves.", "dim")
    code = ExitCode.DONE
    try:
        earlier = run_blocking(talk.agent.sessions.get(str(talk.session), user=talk.user))
    except SessionError:
        if must_exist:
            raise
    else:
        talk.has_begun = True
        note(f"Going on after {plural(len(earlier.messages), 'message')}.", "dim")
        if earlier.approvals:
            code = talk.turn(None)
    while code not in (ExitCode.MISUSED, ExitCode.AWAITING_APPROVAL):
        try:
            line = ask("> ")
        except EOFError:
            note()
            return ExitCode.DONE
        if line.strip() in ("/exit", "/quit"):
            return ExitCode.DONE
        if re.fullmatch(r"/(?!resume$)[a-z]+", line.strip()):  # A mistyped command is not worth a paid turn.
            note("The commands are /resume and /exit.", "dim")
        elif line.strip():
            code = talk.turn(None if line.strip() == "/resume" else line)
    return code


def _chat_from_pipe(talk: TerminalSession) -> ExitCode:
    """A turn for each line. Later lines count on earlier answers, so the first turn without one is the last."""
    with _reading_stdin():
        while line := sys.stdin.readline(MAX_TEXT_CHARS + 2):
            if line.strip() and (code := talk.turn(line.removesuffix("\n"))):
                return code
    return ExitCode.DONE


def _prompt(argument: str | None) -> list[str] | None:
    piped = ""
    if argument == "-" or not sys.stdin.isatty():
        reminder = threading.Timer(
            _QUIET_PIPE_S, note, ["Waiting for standard input to end. For none, add </dev/null."]
        )
        reminder.start()
        try:
            with _reading_stdin():
                piped = sys.stdin.read(MAX_TEXT_CHARS + 1)  # One more than the agent accepts.
        finally:
            reminder.cancel()
    if argument is None:
        return [piped] if piped.strip() else None
    return [piped] if argument == "-" else [piped, argument]


@contextmanager
def _reading_stdin() -> Iterator[None]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        yield
    except UnicodeDecodeError:
        raise ConfigError("The piped input is not UTF-8 text. Save or convert it as UTF-8.") from None
