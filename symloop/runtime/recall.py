"""The tool with which the model of a trimmed run gets back what was cleared."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Literal

from symloop.conversation import Conversation, Sessions
from symloop.errors import ToolError
from symloop.messages import Block, Media, Message, ToolCall, ToolResult
from symloop.session import Record
from symloop.tools import tool

CONVERSATION: ContextVar[Conversation] = ContextVar("symloop_conversation")
"""The conversation of the tool call that is running."""


@tool(idempotent=True)
async def recall_cleared(id: str, part: Literal["result", "arguments"] = "result") -> object:
    """Bring back an earlier tool call's result or arguments that were cleared to save space."""
    conversation = CONVERSATION.get()
    session, kind = conversation.session, ToolResult if part == "result" else ToolCall
    found = _original(session.log, id, kind)
    if found is None and session.start and session.stored:  # What came before a summary is only in the store.
        found = _original(await Sessions(conversation.own_store).records(session), id, kind)
    if isinstance(found, ToolResult):
        media = [part for part in found.content if isinstance(part, Media)]
        return [found.text, *media] if media else found.text
    if isinstance(found, ToolCall):
        return found.arguments_json
    raise ToolError(f"Nothing is kept of a call with the id {id!r}. Call its tool again if you need it.")


def _original(log: Iterable[Record], call_id: str, kind: type[ToolCall | ToolResult]) -> Block | None:
    found = None
    for record in log:
        for block in record.blocks if isinstance(record, Message) else (record,):
            if isinstance(block, kind) and (block.id if isinstance(block, ToolCall) else block.call_id) == call_id:
                found = block
    return found
