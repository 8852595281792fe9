"""What comes before a conversation, and changes to it that are appended so that the cache stays valid."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from symloop.messages import Message, Opaque, ToolSpec, to_json


@dataclass(frozen=True, slots=True)
class RequestHead:
    """All of a request that comes before the conversation."""

    instructions: Sequence[str]
    tools: Sequence[ToolSpec]
    options: Mapping[str, Any]
    has_changes: bool = False
    """Whether the conversation holds a `HeadChange`, for which a provider may need to be told of a beta."""


@dataclass(frozen=True, slots=True)
class HeadChange:
    """New instructions or tools. Sent as a message, they leave all before them as it was cached."""

    instructions: tuple[str, ...] | None = None
    """All of the new instructions, or None if they are unchanged."""
    added: tuple[ToolSpec, ...] = ()
    """Tools that are new, or that have a new definition."""
    removed: tuple[str, ...] = ()

    @classmethod
    def between(cls, old: RequestHead, new: RequestHead) -> HeadChange | None:
        """What turns the old instructions and tools into the new ones; None if they are the same."""
        old_tools, new_names = {spec.name: _stored(spec) for spec in old.tools}, {spec.name for spec in new.tools}
        change = cls(
            instructions=None if tuple(old.instructions) == tuple(new.instructions) else tuple(new.instructions),
            added=tuple(spec for spec in new.tools if to_json(old_tools.get(spec.name)) != to_json(_stored(spec))),
            removed=tuple(name for name in old_tools if name not in new_names),
        )
        return None if change == cls() else change

    def applied_to(self, head: RequestHead) -> RequestHead:
        """The instructions and tools that the model has after this change."""
        replaced = {*self.removed, *(spec.name for spec in self.added)}
        tools = [*(spec for spec in head.tools if spec.name not in replaced), *self.added]
        instructions = head.instructions if self.instructions is None else self.instructions
        return replace(head, instructions=instructions, tools=tools)

    @property
    def text(self) -> str | None:
        """What the model is told of the new instructions."""
        if self.instructions is None:
            return None
        if not self.instructions:
            return "Your earlier instructions no longer apply."
        return "\n\n".join(("From here on, these instructions replace all of your earlier ones.", *self.instructions))

    def to_message(self) -> Message:
        """The change as a note, which a session stores like any other message."""
        stored = {
            "type": "head_change",
            "instructions": self.instructions,
            "added": [_stored(spec) for spec in self.added],
            "removed": self.removed,
        }
        return replace(Message.note(""), blocks=(Opaque(to_json(stored)),))

    @classmethod
    def in_message(cls, message: Message) -> HeadChange | None:
        """The change that `to_message` put in this message, if it holds one."""
        if not (message.is_note and message.blocks and isinstance(block := message.blocks[0], Opaque)):
            return None
        stored = json.loads(block.native)
        if stored.get("type") != "head_change":
            return None
        return cls(
            instructions=None if stored["instructions"] is None else tuple(stored["instructions"]),
            added=tuple(ToolSpec(**spec) for spec in stored["added"]),
            removed=tuple(stored["removed"]),
        )


def _stored(spec: ToolSpec) -> dict[str, Any]:
    values = {field.name: getattr(spec, field.name) for field in fields(spec)}
    return {name: dict(value) if isinstance(value, Mapping) else value for name, value in values.items()}
