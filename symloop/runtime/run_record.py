"""What a run carries over from its session's earlier runs: its id, its tags, its budgets and its agent."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Sequence

from symloop.budget import Budget, check_tags
from symloop.config import Parts, budgets_in
from symloop.errors import SessionError
from symloop.messages import Message, Text, json_bytes
from symloop.money import to_pico, to_usd
from symloop.runtime.start import Start
from symloop.runtime.subagents import Caller
from symloop.session import Queued, Record, RunBegan, Session, Step, Withdrawn


def run_id_for(start: Start, session: Session) -> str | None:
    """The id that the caller has chosen for the run, if any."""
    if start.idempotency_key is None:
        return start.run_id
    return hashlib.sha256(json_bytes([session.user, session.id, start.idempotency_key])).hexdigest()[:24]


def unless_added_already(prompt: Parts, session: Session, start: Start) -> Parts:
    """A caller that names its run may be asking for the second time, and then only resumes it."""
    if (run_id := run_id_for(start, session)) is None:
        return prompt
    if session.run and session.run.id == run_id:
        was_rejected = start.idempotency_key is not None and isinstance(session.log[-1], Withdrawn)
        if start.idempotency_key and not was_rejected and not callable(start.prompt) and _is_new(prompt, session):
            raise SessionError("This idempotency_key was used for another prompt. Make a new key for each message.")
        return prompt if was_rejected else Parts.empty()
    if not prompt.blocks or any(isinstance(record, RunBegan) and record.id == run_id for record in session.log):
        raise SessionError(f"Session {session.id!r} has gone on with another run, so this one cannot.")
    return prompt


def _is_new(prompt: Parts, session: Session) -> bool:
    """Whether the prompt has words that the session is known not to have had. A summary may have replaced some."""
    if session.was_compacted:
        return False
    messages = [record.message if isinstance(record, Queued) else record for record in session.log]
    blocks = [block for message in messages if isinstance(message, Message) for block in message.blocks]
    return any(isinstance(block, Text) and block not in blocks for block in prompt.blocks)


def run_record(
    start: Start, session: Session, *, is_resumed: bool, agents: tuple[str, ...], caller: Caller | None
) -> tuple[RunBegan, list[Budget]]:
    """The record that names the run in its session's log, and the budgets that count as given on the call.

    Forgetting an argument must not lift a cap. So a resumed run keeps its budgets and tags, and a budget for the whole
    session stays until another is given.
    """
    resumed = session.run if is_resumed else None
    earlier = [Budget.from_json(budget) for budget in session.run.budgets] if session.run else []
    given = earlier if resumed and start.budget is None else budgets_in(start.budget)
    if not any(budget.per == "session" for budget in given):
        given += [budget for budget in earlier if budget.per == "session"]
    inherited = caller.run.tags if caller and caller.shares_its_user else {}
    tags = {**inherited, **dict(resumed.tags if resumed else ()), **check_tags(start.tags)}
    record = RunBegan(
        id=resumed.id if resumed else run_id_for(start, session) or os.urandom(12).hex(),
        budgets=tuple(budget.to_json() for budget in given),
        tags=tuple(sorted(check_tags(tags).items())),
        agents=agents,
    )
    return record, given


def remainders(budgets: Iterable[Budget], session: Session, run_id: str) -> list[Budget]:
    """What the session's log says is left of per-session and per-run budgets, as budgets for this run.

    Without a database, their pots did not come along with a session that was read from JSON.
    """
    first = next((at for at, each in enumerate(session.log) if isinstance(each, RunBegan) and each.id == run_id), None)
    in_run = [] if first is None else session.log[first:]
    spent = {
        "session": (session.pico or 0, _tokens(session.log)),
        "run": (sum(each.pico or 0 for each in in_run if isinstance(each, Step)), _tokens(in_run)),
    }
    left = []
    for budget in budgets:
        pico, tokens = spent.get(budget.per or "", (0, 0))
        if tokens and budget.period is None and (budget.usd, budget.tokens) != (None, None):
            usd = None if budget.usd is None else to_usd(max(0, to_pico(budget.usd) - pico))
            left.append(Budget(usd, None if budget.tokens is None else max(0, budget.tokens - tokens), per="run"))
    return left


def _tokens(records: Sequence[Record]) -> int:
    return sum(record.usage.total_tokens for record in records if isinstance(record, Step) and record.usage)
