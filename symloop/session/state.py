"""What a session's log adds up to.

Invariants: the state is a function of the log alone, and `messages` is valid history whenever no call is open.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Never, Self

from symloop.errors import SessionError
from symloop.messages import Message, Reply, ToolCall, ToolResult, json_bytes
from symloop.money import to_usd
from symloop.session.formats import MessageFormat, messages_in_format, records_from_messages
from symloop.session.portable import PortableSession
from symloop.session.records import (
    Compaction,
    Edited,
    Epoch,
    Finished,
    HeadChanged,
    Paused,
    Queued,
    Record,
    Revised,
    RunBegan,
    Step,
    Unsent,
    Withdrawn,
)
from symloop.session.visible import READ_ONLY, VisibleMessages

GENERATED = "auto-"
"""How the id of a session starts when the caller gave none."""


def generated_id() -> str:
    """An id that no session has had."""
    return GENERATED + os.urandom(12).hex()


@dataclass(frozen=True, slots=True)
class Approval:
    """A tool call that waits for a yes or a no. The id names this one call with these arguments."""

    id: str
    call: ToolCall


class Session:
    """One conversation. Pass it as `session=` to go on with it."""

    def __init__(self, id: str, user: str | None = None, *, stored: bool = False, may_be_new: bool = False) -> None:
        self.id = id
        self.user = user
        self.stored = stored
        self.may_be_new = may_be_new
        """False once it is known to have existed, so that using a deleted session cannot bring it back empty."""
        self.ledger_id: str | None = None
        """What a store has named it for good. A copy made with `to_json` keeps that, and so its per-session budgets."""
        self.is_from_json = False
        self._only_in_store: set[str] = set()
        """The ids of the calls whose uncut output is no longer in memory."""
        self.reset()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The session that `to_json` wrote. Pass it as `session=`. It stays out of the agent's store."""
        saved = PortableSession.from_json(text)
        session = cls(saved.id, saved.user)
        session.ledger_id, session.is_from_json = saved.ledger_id, True
        session.reset(saved.start)
        try:
            session.extend(saved.records)
        except (AttributeError, IndexError, TypeError) as error:
            raise SessionError(f"Record {len(session.log)} of this session is damaged.") from error
        return session

    def to_json(self) -> str:
        """All of the session as text, with what lets its next turn read the cache."""
        return PortableSession(self.id, self.user, self.ledger_id, self.start, self.log).to_json()

    @classmethod
    def from_messages(
        cls, messages: Iterable[Any], format: MessageFormat, *, id: str | None = None, user: str | None = None
    ) -> Self:
        """A new session that has had this conversation, given as the message list of a provider's API."""
        session = cls(id or generated_id(), user)
        session.extend(records_from_messages(messages, format))
        return session

    def to_messages(self, format: MessageFormat) -> list[dict[str, Any]]:
        """What the model sees, as the message list of a provider's API."""
        results = tuple(self._results[call_id] for call_id in self._calls if call_id in self._results)
        messages = [*self._messages, Message("user", results)]
        return messages_in_format([message for message in messages if message.blocks], format)

    def reset(self, start: int = 0) -> None:
        """Forget everything, to load the log from position `start`."""
        self.start = start
        self.log: list[Record] = []
        self._messages = VisibleMessages()
        self.run: RunBegan | None = None
        self.epoch: Epoch | None = None
        self.head_change: HeadChanged | None = None
        """The latest of this epoch."""
        self.last_step: Step | None = None
        """The last call whose request the next one extends."""
        self.last_reply: Reply | None = None
        """Its reply, until a user message follows."""
        self.pico: int | None = 0
        self.finished: Finished | None = None
        """How a tool ended the last run, until a message follows."""
        self.has_unsent_prompt = False
        self.uncut_chars = 0
        """How much tool output is in memory beside the shortened form that the model saw."""
        self._queued: list[Message] = []
        self._paused: tuple[str, ...] = ()
        self._calls: dict[str, ToolCall] = {}
        self._results: dict[str, ToolResult] = {}
        self._turn_position = 0

    def __repr__(self) -> str:
        return f"Session({self.id!r}, {len(self.messages)} messages)"

    def __str__(self) -> str:
        return self.id

    @property
    def messages(self) -> VisibleMessages:
        """What the model sees: everything since the last summary, with any edits. It is a read-only list."""
        return self._messages

    @messages.setter
    def messages(self, value: Never) -> None:
        raise AttributeError(READ_ONLY)

    @property
    def length(self) -> int:
        """How many records the whole log has."""
        return self.start + len(self.log)

    @property
    def was_compacted(self) -> bool:
        """Whether a summary has replaced some of its messages."""
        return any(isinstance(record, Compaction) for record in self.log)

    @property
    def cost(self) -> Decimal | None:
        """USD settled for this session's own calls over all its runs, keep-alives included."""
        return to_usd(self.pico)

    @property
    def agent(self) -> str | None:
        """The name of the agent that last had the conversation."""
        return self.run.agents[-1] if self.run and self.run.agents else None

    @property
    def steps(self) -> list[Step]:
        """The model calls that are loaded, which are those since the last summary."""
        return [record for record in self.log if isinstance(record, Step)]

    @property
    def open_calls(self) -> list[ToolCall]:
        """The last reply's tool calls that have no result yet."""
        return [call for call in self._calls.values() if call.id not in self._results]

    @property
    def unanswered_results(self) -> list[ToolResult]:
        """The results of the last reply's calls, once all are in."""
        at = self._after_last_reply()
        return self.messages[at].results if at < len(self.messages) else []

    @property
    def approvals(self) -> tuple[Approval, ...]:
        """The calls that wait for a yes or a no."""
        return tuple(Approval(self._approval_id(call), call) for call in self.open_calls if call.id in self._paused)

    def full_output(self, call_id: str) -> str:
        """The whole text that a tool returned, also where the model saw it cut."""
        for record in reversed(self.log):
            carried = record.messages if isinstance(record, Compaction) else ()
            for result in (record, *(each for message in reversed(carried) for each in message.results)):
                if isinstance(result, ToolResult) and result.call_id == call_id:
                    if result.uncut is None and call_id in self._only_in_store:
                        raise SessionError(f"The output of {call_id!r} is only in the store. Use sessions.get.")
                    return result.uncut or result.text
        raise SessionError(f"No result for call {call_id!r} since the last compaction. Read the stored transcript.")

    def extend(self, records: Iterable[Record]) -> None:
        """Add these records to the log."""
        for record in records:
            self.append(record)

    def append(self, record: Record) -> None:
        """Add a record to the log. On a stored session, only what is added during a run is saved."""
        match record:
            case Message():
                self._add_message(record)
            case ToolResult():
                self._add_result(record)
            case Step():
                self._add_step(record)
            case RunBegan():
                self.run = record
            case Epoch():
                self.epoch, self.head_change = record, None
            case HeadChanged():
                self.head_change = record
            case Paused():
                self._paused = record.call_ids
            case Withdrawn():
                list.pop(self._messages)
                self.has_unsent_prompt = False
            case Unsent():
                self.has_unsent_prompt = True
            case Queued():
                self._queued.append(record.message)
                self._add_queued()
            case Finished():
                self.finished = record
            case Revised():
                list.__setitem__(self._messages, self._after_last_reply(), Message("user", record.results))
            case Edited():
                self._apply_edit(record)
            case Compaction():
                self._messages = VisibleMessages(record.messages)
                self.run, self.pico = record.run, record.pico
                self.epoch = self.head_change = self.last_step = self.last_reply = None
        self.log.append(record)

    def drop_before(self, position: int) -> None:
        """Free the log ahead of a compaction."""
        self.log, self.start = self.log[position - self.start :], position
        self.uncut_chars = sum(len(record.uncut or "") for record in self.log if isinstance(record, ToolResult))

    def drop_uncut_output(self, *, keep_chars: int, before: int) -> None:
        """Free the oldest uncut tool output among the first `before` records, which a store must have."""
        log, lighter = self.log.copy(), dict[int, ToolResult]()
        for at, record in enumerate(self.log[: before - self.start]):
            if self.uncut_chars > keep_chars and isinstance(record, ToolResult) and record.uncut:
                log[at] = lighter[id(record)] = replace(record, uncut=None)
                self.uncut_chars -= len(record.uncut)
                self._only_in_store.add(record.call_id)
        self._results = {call_id: lighter.get(id(result), result) for call_id, result in self._results.items()}
        self._messages, self.log = self._messages.with_results(lighter), log

    def _after_last_reply(self) -> int:
        ends = range(len(self.messages), 0, -1)
        return next((end for end in ends if self.messages[end - 1].role == "assistant"), 0)

    def _add_message(self, message: Message) -> None:
        if self._calls:
            raise SessionError(f"Tool calls {[call.id for call in self.open_calls]} need results before a message.")
        list.append(self._messages, message)
        self._calls = {call.id: call for call in message.calls}
        self._turn_position, self.finished, self.has_unsent_prompt = self.length, None, False
        is_reply = message.role == "assistant"
        self.last_reply = Reply(message, self.last_reply.stop) if is_reply and self.last_reply else None

    def _add_result(self, result: ToolResult) -> None:
        if result.call_id not in self._calls or result.call_id in self._results:
            raise SessionError(f"No tool call {result.call_id!r} is waiting for a result.")
        self._results[result.call_id] = result
        self.uncut_chars += len(result.uncut or "")
        if len(self._results) == len(self._calls):
            # Results are logged as they finish, and sent in the order of the calls.
            list.append(self._messages, Message("user", tuple(self._results[call_id] for call_id in self._calls)))
            self._calls, self._results, self._paused = {}, {}, ()
            self._add_queued()

    def _add_queued(self) -> None:
        while self._queued and not self._calls:
            self._add_message(self._queued.pop(0))

    def _apply_edit(self, edit: Edited) -> None:
        edited = self._messages.edited(edit)
        if self._calls and edited[-1].calls != list(self._calls.values()):
            raise SessionError("An edit cannot change tool calls that still wait for their results.")
        self._messages = edited

    def _add_step(self, step: Step) -> None:
        if step.usage is not None:
            self.pico = None if self.pico is None or step.pico is None else self.pico + step.pico
        if step.purpose in ("step", "closing"):
            self.last_step, self.has_unsent_prompt = step, False
            self.last_reply = Reply(Message("assistant", ()), step.stop)  # An empty reply leaves no message.

    def _approval_id(self, call: ToolCall) -> str:
        # Some servers reuse call ids, and a repeated yes must not cover the next call.
        identity = [self.user, self.id, self._turn_position, call.id, call.name, call.arguments_json]
        return hashlib.sha256(json_bytes(identity)).hexdigest()[:16]
