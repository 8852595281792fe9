"""A client's request and our answer, in no protocol's words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from symloop.cache import CachePolicy, Policy
from symloop.messages import Media, Message, Text, ToolCall, ToolResult, ToolSpec, to_json
from symloop.money import to_usd
from symloop.results import Result
from symloop.runtime.openings import Decisions
from symloop.server.problems import Problem
from symloop.session import Approval


class Turn(NamedTuple):
    """What the client adds to a conversation."""

    results: Sequence[ToolResult] = ()
    blocks: Sequence[Text | Media] = ()

    @property
    def messages(self) -> list[Message]:
        """As a session keeps them: the results, and then the rest."""
        return [Message("user", tuple(part)) for part in self if part]

    @property
    def prompt(self) -> list[ToolResult | Text | Media] | None:
        return [*self.results, *self.blocks] or None


@dataclass(frozen=True, slots=True)
class Ask:
    agent: str
    system: tuple[str, ...] = ()
    tools: Sequence[ToolSpec] = ()
    history: Sequence[Message] = ()
    """Through the assistant's last message."""
    turn: Turn = Turn()  # noqa: RUF009
    max_output_tokens: int | None = None
    cache: CachePolicy | None = None
    approvals: Decisions | None = None

    @property
    def before_prompt(self) -> list[Message]:
        """The history, with the results of its last calls, so that no call is left open for the server to run."""
        return [*self.history, *Turn(self.turn.results).messages] if self.history else []


class Answer(NamedTuple):
    text: str
    calls: Sequence[ToolCall]
    """Those that the client must run."""
    result: Result
    session_id: str | None

    @property
    def message(self) -> Message:
        return Message("assistant", (Text(self.text), *self.calls))

    def details(self) -> dict[str, Any]:
        """What neither protocol has a field for."""
        result = self.result
        return {
            "outcome": result.outcome,
            "session": self.session_id,
            "cost_usd": None if result.cost is None else f"{result.cost:f}",
            "prompt_caching": describe_policy(result.policy),
            "approvals": describe_approvals(result.approvals),
        }


def describe_policy(policy: Policy) -> dict[str, Any]:
    # Where nobody has chosen, what applies is a new installation's global default.
    is_default = policy.enabled and policy.source == "agent"
    return {"enabled": policy.enabled, "source": "global" if is_default else policy.source}


def describe_approvals(approvals: Iterable[Approval]) -> list[dict[str, Any]]:
    return [{"id": each.id, "tool": each.call.name, "arguments": each.call.arguments} for each in approvals]


def usd_text(pico: int | None) -> str | None:
    """Dollars as a string, which JSON carries exactly."""
    return None if pico is None else f"{to_usd(pico):f}"


def output_text(output: object) -> str:
    return "" if output is None else output if isinstance(output, str) else to_json(to_jsonable_python(output))


def split_turn(messages: Iterable[Message]) -> tuple[list[Message], Turn]:
    """The history, in the shape in which a session keeps it, and the new turn after it."""
    history: list[Message] = []
    turn = None
    for role, run in groupby((each for each in messages if each.blocks), key=lambda message: message.role):
        blocks = [block for message in run for block in message.blocks]
        if role == "user":
            results = [block for block in blocks if isinstance(block, ToolResult)]
            turn = Turn(results, [block for block in blocks if isinstance(block, Text | Media)])
            if history:
                _check_answers(history[-1].calls, results)
            continue
        if turn and not history:
            _check_answers([], turn.results)
        # Chat applications open with the assistant's greeting, and some providers want the user to be first.
        history += turn.messages if turn else [Message.note("The conversation begins.")]
        history.append(Message("assistant", tuple(blocks)))
        turn = None
    if turn is None:
        raise Problem(400, "messages: The last message must be the user's or a tool's, and must not be empty.")
    return history, turn


def _check_answers(calls: Sequence[ToolCall], results: Sequence[ToolResult]) -> None:
    asked, answered = sorted(call.id for call in calls), sorted(result.call_id for result in results)
    if asked != answered or len(set(asked)) < len(asked):
        raise Problem(
            400, f"messages: Each tool call needs one result, right after it. Calls: {asked}. Results: {answered}."
        )
