"""A client's request and the server's reply, in a form that both protocols are translated to and from."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from symloop.cache import CachePolicy, Policy
from symloop.messages import Media, Message, Text, ToolCall, ToolResult, ToolSpec, to_json
from symloop.results import Result
from symloop.runtime import Decisions
from symloop.server.output_format import OutputFormat
from symloop.server.problems import Problem
from symloop.session import Approval


class NewInput(NamedTuple):
    """What a request adds to a conversation: results of tool calls, and the user's text and files."""

    results: Sequence[ToolResult] = ()
    blocks: Sequence[Text | Media] = ()

    @property
    def messages(self) -> list[Message]:
        """The input as a session stores it: a message of results, then a message of the rest."""
        return [Message("user", tuple(part)) for part in self if part]

    @property
    def prompt(self) -> list[ToolResult | Text | Media] | None:
        """The input as the prompt of a run, or None if it is empty."""
        return [*self.results, *self.blocks] or None


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientRequest:
    """What a client wants an agent to do."""

    agent: str
    system: tuple[str, ...] = ()
    tools: Sequence[ToolSpec] = ()
    history: Sequence[Message] = ()
    """The conversation up to and including the assistant's last message."""
    new_input: NewInput = NewInput()  # noqa: RUF009
    max_output_tokens: int | None = None
    output_format: OutputFormat | None = None
    cache: CachePolicy | None = None
    approvals: Decisions | None = None
    idempotency_key: str | None = None

    @property
    def history_with_results(self) -> list[Message]:
        """The history, with the results of its last calls, so that no call is left open for the server to run."""
        return [*self.history, *NewInput(self.new_input.results).messages] if self.history else []


class ClientReply(NamedTuple):
    """What the server tells the client when a run has ended."""

    text: str
    calls: Sequence[ToolCall]
    """The tool calls that the client must run."""
    result: Result
    session_id: str | None

    @property
    def message(self) -> Message:
        """The reply as the client will send it back in its next request's history."""
        return Message("assistant", (Text(self.text), *self.calls))

    def details(self) -> dict[str, Any]:
        """The facts that neither protocol has a field for. They are sent under the key `symloop`."""
        result = self.result
        return {
            "outcome": result.outcome,
            "session": self.session_id,
            "cost_usd": None if result.cost is None else f"{result.cost:f}",
            "prompt_caching": describe_policy(result.policy),
            "approvals": describe_approvals(result.approvals),
        }


def describe_policy(policy: Policy) -> dict[str, Any]:
    """Whether caching is on, and which level of preferences decided that, as JSON."""
    # Caching that is on because nobody has set it is shown to clients as the global default.
    is_default = policy.enabled and policy.source == "agent"
    return {"enabled": policy.enabled, "source": "global" if is_default else policy.source}


def describe_approvals(approvals: Iterable[Approval]) -> list[dict[str, Any]]:
    """The tool calls that wait for a decision, as JSON."""
    return [
        {
            "id": each.id,
            "tool": each.call.name,
            "arguments": each.call.arguments,
            # For showing to a person. JavaScript would round a long number if it parsed the arguments.
            "arguments_text": json.dumps(each.call.arguments, indent=2, ensure_ascii=False),
        }
        for each in approvals
    ]


def output_text(output: object) -> str:
    """A run's output as text. Typed output becomes JSON."""
    return "" if output is None else output if isinstance(output, str) else to_json(to_jsonable_python(output))


def split_turn(messages: Iterable[Message]) -> tuple[list[Message], NewInput]:
    """The history, in the shape in which a session keeps it, and the new turn after it."""
    history: list[Message] = []
    turn = None
    for role, run in groupby((each for each in messages if each.blocks), key=lambda message: message.role):
        blocks = [block for message in run for block in message.blocks]
        if role == "user":
            results = [block for block in blocks if isinstance(block, ToolResult)]
            turn = NewInput(results, [block for block in blocks if isinstance(block, Text | Media)])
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
