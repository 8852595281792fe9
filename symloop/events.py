"""What happens in a run. One stream of these feeds streaming, logs, traces, metrics and the terminal."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from decimal import Decimal
from functools import cache
from typing import Any, Literal

from symloop.budget import Balance, Exhausted
from symloop.cache import Markers, Miss
from symloop.messages import Media, Purpose, Stop, ToolCall, ToolResult
from symloop.money import NOTHING, Amount
from symloop.results import Result
from symloop.usage import Usage

EpochReason = Literal["compaction", "model", "account", "prefix"]


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened in the run with this id."""

    run_id: str

    def to_json(self) -> dict[str, Any]:
        """The event as plain JSON values, with its `type`, such as "text_delta". Dollars are exact strings.

        It leaves out a result's history, an exception's text, the bytes of media, and providers' own forms of blocks.
        """
        return {"type": _type_name(type(self).__name__), **_fields_of(self)}


@dataclass(frozen=True, slots=True)
class RunStarted(Event):
    """A run has its session, and is about to begin."""

    agent: str
    session_id: str
    parent_run_id: str | None
    parent_call_id: str | None
    """The tool call of the parent's in which this sub-agent runs."""


@dataclass(frozen=True, slots=True)
class CallStarted(Event):
    """One attempt at a model call has its hold and is about to be sent."""

    hold_id: str
    provider: str
    model: str
    purpose: Purpose
    markers: Markers
    held: Amount
    max_output_tokens: int


@dataclass(frozen=True, slots=True)
class TextDelta(Event):
    """More of the reply's text has arrived. It is provisional, since `ReplyDiscarded` can take it back."""

    text: str


@dataclass(frozen=True, slots=True)
class ThinkingDelta(Event):
    """More of the model's reasoning has arrived. It is provisional, like text."""

    text: str


@dataclass(frozen=True, slots=True)
class PartialOutput(Event):
    """The typed answer as far as it has come, as plain JSON values. Each field in it has passed its own check."""

    value: Any


@dataclass(frozen=True, slots=True)
class ReplyDiscarded(Event):
    """The reply that was being streamed has failed or was refused. Its deltas and partial output no longer count."""


@dataclass(frozen=True, slots=True)
class CallFinished(Event):
    """A model call has been answered and settled."""

    hold_id: str
    provider: str
    model: str
    purpose: Purpose
    stop: Stop
    usage: Usage | None
    """None when the provider reported none, which leaves the whole hold charged as uncertain."""
    charged: Amount
    duration_s: float
    balances: tuple[Balance, ...]
    unconfirmed: Amount = NOTHING
    """Charged as uncertain on top of `charged`, for what the reported usage does not account for."""
    response_id: str | None = None
    response_model: str | None = None
    """The provider's own name for the model that answered."""


@dataclass(frozen=True, slots=True)
class CallFailed(Event):
    """An attempt at a model call has failed. `uncertain` is what stays charged for it."""

    hold_id: str
    provider: str
    model: str
    kind: str
    status: int | None
    uncertain: Amount


@dataclass(frozen=True, slots=True)
class ToolStarted(Event):
    """A tool call is about to run."""

    call: ToolCall


@dataclass(frozen=True, slots=True)
class ToolFinished(Event):
    """A tool call has its result, which is saved."""

    call: ToolCall
    result: ToolResult
    exception: BaseException | None
    duration_s: float


@dataclass(frozen=True, slots=True)
class Steered(Event):
    """A message from `Agent.steer` has been added to the session."""

    text: str


@dataclass(frozen=True, slots=True)
class HandedOff(Event):
    """One agent has handed the conversation to another."""

    from_agent: str
    to_agent: str


@dataclass(frozen=True, slots=True)
class CacheNotice(Event):
    """Caching does less than was asked, and why."""

    code: str
    message: str


@dataclass(frozen=True, slots=True)
class CacheMissed(Event):
    """A request read less from the cache than the one before it had left there."""

    miss: Miss


@dataclass(frozen=True, slots=True)
class EpochStarted(Event):
    """The request no longer extends the one before, so earlier thinking is dropped and the cache starts again."""

    reason: EpochReason
    cost: Decimal | None
    """The input bill of the first call of the new epoch."""


@dataclass(frozen=True, slots=True)
class HistoryEdited(Event):
    """Parts of earlier messages are set aside, and the model no longer sees them. The transcript keeps them."""

    reason: str
    """What the provider rejected, such as "image", "thinking" or "overflow"; or "refused"; or "trim"."""
    messages: tuple[int, ...]
    """The positions of those messages in `session.messages`."""


@dataclass(frozen=True, slots=True)
class BudgetWarning(Event):
    """A pot is 80% used, or has no room for a step."""

    balance: Balance


@dataclass(frozen=True, slots=True)
class HoldExceeded(Event):
    """The provider billed more than our worst case. The true amount is recorded, and later holds are larger."""

    hold_id: str
    held: Amount
    charged: Amount


@dataclass(frozen=True, slots=True)
class SubagentEvent(Event):
    """An event of a sub-agent, at any depth, as it appears in the stream of a run above it."""

    event: Event


@dataclass(frozen=True, slots=True)
class RunFinished(Event):
    """The run has ended with a result."""

    result: Result


@dataclass(frozen=True, slots=True)
class RunFailed(Event):
    """The run has ended with an error, or was cancelled."""

    error: BaseException


_LEFT_OUT_OF_JSON = ("native", "uncut", "policy")


@cache
def _type_name(class_name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", class_name).lower()


def _fields_of(value: Any, *, but: tuple[str, ...] = ()) -> dict[str, Any]:
    names = [each.name for each in fields(value)] if is_dataclass(value) else value._fields
    return {name: _plain(getattr(value, name)) for name in names if name not in _LEFT_OUT_OF_JSON + but}


def _plain(value: Any) -> Any:
    match value:
        case str() | int() | None:
            return value
        case float():
            return value if math.isfinite(value) else None
        case Decimal():
            return format(value, "f")
        case Event():
            return value.to_json()
        case Result():
            from pydantic_core import to_jsonable_python

            output = to_jsonable_python(value.output, fallback=str, bytes_mode="base64", inf_nan_mode="null")
            return {"output": output, "session_id": value.session.id, **_fields_of(value, but=("output", "session"))}
        case Exhausted():
            return str(value)
        case BaseException():  # Its text may quote a prompt or a secret.
            return type(value).__name__
        case Amount():
            return {"usd": _plain(value.usd), "tokens": value.tokens}
        case Balance():
            return {"pot": value.pot, "spent": _plain(value.spent), "used": min(value.used, 1.0)}
        case Usage():
            return value.counts()
        case ToolCall():
            return {"id": value.id, "name": value.name, "arguments": _plain(value.arguments)}
        case Media():
            return {"media_type": value.media_type, "bytes": len(value.data)}
        case Mapping():
            return {name: _plain(item) for name, item in value.items()}
    return _fields_of(value) if is_dataclass(value) or hasattr(value, "_fields") else [_plain(item) for item in value]
