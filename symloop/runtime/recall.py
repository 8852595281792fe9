"""The tool with which the model of a trimmed run gets back what was cleared."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Literal

from symloop.conversation import Conversation, Sessions
from symloop.errors import ToolError
from symloop.messages import Block, Media, ToolCall, ToolResult
from symloop.session import TRIM, Edited, Record, Session
from symloop.tools import tool

CONVERSATION: ContextVar[Conversation] = ContextVar("symloop_conversation")
"""The conversation of the tool call that is running."""


@tool(idempotent=True)
async def recall_cleared(id: str, part: Literal["result", "arguments"] = "result") -> object:
    """Bring back an earlier tool call's result or arguments that were cleared to save space."""
    conversation = CONVERSATION.get()
    session, kind = conversation.session, ToolResult if part == "result" else ToolCall
    found = _cleared(session.log, id, kind)
    if found is None and session.start and session.stored:  # What came before a summary is only in the store.
        found = _cleared(await Sessions(conversation.own_store).records(session), id, kind)
    if isinstance(found, ToolResult):
        media = [part for part in found.content if isinstance(part, Media)]
        return [found.text, *media] if media else found.text
    if isinstance(found, ToolCall):
        return found.arguments_json
    raise ToolError(f"Nothing is kept of the {part} of call {id!r}. If you cannot see it, call its tool again.")


def _cleared(log: Iterable[Record], call_id: str, kind: type[ToolCall | ToolResult]) -> Block | None:
    """The block as it was when trimming cleared it. What any other edit took out, such as a secret, stays out."""
    earlier, found = Session("replayed"), None
    for record in log:
        if isinstance(record, Edited):
            for each in record.replacements:
                block = earlier.messages[each.message].blocks[each.block]
                if isinstance(block, kind) and (block.id if isinstance(block, ToolCall) else block.call_id) == call_id:
                    found = (found or block) if record.reason == TRIM else None
        earlier.append(record)
    return found
