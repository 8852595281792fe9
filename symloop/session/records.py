"""The entries of a session's log."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from symloop.messages import Block, Media, Message, Opaque, Purpose, Stop, Text, Thinking, ToolCall, ToolResult
from symloop.usage import Usage


@dataclass(frozen=True, slots=True)
class RunBegan:
    """A prompt began a run. Resuming keeps the id, and with it what per-run budgets have spent."""

    id: str
    budgets: tuple[dict[str, Any], ...] = ()
    """The budgets given on the call, which still apply when the run is resumed."""
    tags: tuple[tuple[str, str], ...] = ()
    agents: tuple[str, ...] = ()
    """The name of the agent that was called, and of each to which the conversation has been handed since."""


@dataclass(frozen=True, slots=True)
class PackedHead:
    """The instructions and the tools that a model was given. Each is JSON, compressed with zlib, in base64."""

    instructions: str = field(repr=False)
    tools: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Epoch:
    """From here on requests have this model and prefix."""

    model: str
    prefix: str
    stale_messages: int
    """How many messages come from earlier epochs, and so have lost their thinking."""
    tools_tokens: int
    instructions_tokens: int
    account: str = ""
    """A digest of the endpoint and the credentials, where they are known."""
    head: PackedHead | None = None
    """Kept where the model takes changes as messages, since the epoch's later requests must then repeat it."""


@dataclass(frozen=True, slots=True)
class HeadChanged:
    """The model has been told of other instructions or tools in a message, and the epoch goes on."""

    prefix: str
    """Identifies the new instructions and tools, as an epoch's does."""
    head: PackedHead
    appended_tokens: int
    """The size of all the instructions that have been appended in this epoch."""


@dataclass(frozen=True, slots=True)
class Step:
    """One successful model call."""

    purpose: Purpose
    model: str
    started_at: float
    duration_s: float
    messages: int
    """How many of the session's messages the request held."""
    fingerprint: str
    """Identifies the request up to those messages, so that its reported size can be trusted again."""
    markers: tuple[tuple[int, str | None], ...]
    stop: Stop
    usage: Usage | None
    pico: int | None
    miss: dict[str, Any] | None
    planner: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Paused:
    """These calls wait for approval, and no call of their turn has started. With none, the turn may run."""

    call_ids: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Withdrawn:
    """The provider rejected the last prompt. Were it kept, every later request would be rejected too."""


@dataclass(frozen=True, slots=True)
class Unsent:
    """No budget could pay for the last prompt. Resuming sends it after all, and a new prompt replaces it."""


@dataclass(frozen=True, slots=True)
class Queued:
    """A user's message that came while calls were open. It joins the messages once they have their results."""

    message: Message


@dataclass(frozen=True, slots=True)
class Finished:
    """A tool has ended the run with this output."""

    output_json: str


@dataclass(frozen=True, slots=True)
class Revised:
    """How version 0.1 stored an edit of the last tool results: the model sees these in their place."""

    results: tuple[ToolResult, ...]


@dataclass(frozen=True, slots=True)
class Replacement:
    """The model sees `blocks` in place of `session.messages[message].blocks[block]`. With none, that is left out."""

    message: int
    block: int
    blocks: tuple[Block, ...] = ()


TRIM = "trim"
"""The reason of an edit that clears old tool results."""


@dataclass(frozen=True, slots=True)
class Edited:
    """Changes earlier messages as the model sees them. The transcript keeps the originals.

    Messages keep their positions. Thinking from the first changed message on is never sent again, and the cache is
    written again from there.
    """

    reason: str
    """A short label that holds no user's text, such as "image" or "trim"."""
    replacements: tuple[Replacement, ...]

    @property
    def positions(self) -> tuple[int, ...]:
        """Where the changed messages are in `session.messages`, in order."""
        return tuple(sorted({replacement.message for replacement in self.replacements}))


@dataclass(frozen=True, slots=True)
class Compaction:
    """Replaces the history. It holds all that is needed to go on, so loading can start here."""

    messages: tuple[Message, ...]
    run: RunBegan | None
    pico: int | None
    planner: dict[str, Any] = field(repr=False)


Record = (
    Message
    | ToolResult
    | Queued
    | Edited
    | Revised
    | Withdrawn
    | Unsent
    | Compaction
    | RunBegan
    | Epoch
    | HeadChanged
    | Step
    | Paused
    | Finished
)

# These names are stored, so they outlive any renaming of the classes.
STORED_TYPES: dict[str, Any] = {
    "message": Message,
    "text": Text,
    "media": Media,
    "thinking": Thinking,
    "opaque": Opaque,
    "call": ToolCall,
    "result": ToolResult,
    "run": RunBegan,
    "epoch": Epoch,
    "packed_head": PackedHead,
    "head_changed": HeadChanged,
    "step": Step,
    "paused": Paused,
    "withdrawn": Withdrawn,
    "unsent": Unsent,
    "queued": Queued,
    "finished": Finished,
    "revised": Revised,
    "replacement": Replacement,
    "edited": Edited,
    "compaction": Compaction,
}
