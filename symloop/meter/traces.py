"""The record from which `symloop replay` can bill a metered request again: sizes and times, and no text."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from symloop.meter.conversations import Answered, Conversation
from symloop.metering import Labels, Receipt
from symloop.store import Store

TRACE_KEY = "trace"
_PAGE = 1000


def trace_step(
    conversation: Conversation, answered: Answered, receipt: Receipt, labels: Labels
) -> dict[tuple[str, ...], Any]:
    """The document for a request, by its key. Call it while the conversation's last request is still the one before."""
    outline = answered.prompt.outline
    last = conversation.last if conversation.steps else None  # A fork's trace starts with its own first request.
    head, before = outline.blocks[: outline.head_count], last.prompt.outline if last else None
    is_same_head = before is not None and (before.model, before.head_digest) == (outline.model, outline.head_digest)
    keep = max(0, receipt.plan.shared - outline.head_count) if is_same_head else 0
    usage = receipt.settlement.usage
    step = {
        "version": 1,
        "meter": labels.agent,
        "model": outline.model.name,
        "prefix_id": outline.head_digest,
        "tools_tokens": sum([block.tokens for block in head if block.kind == "tool"]),
        "system_tokens": sum([block.tokens for block in head if block.kind != "tool"]),
        "keep": keep,
        "append": [[block.kind, block.tokens] for block in outline.blocks[outline.head_count + keep :]],
        "started_at": receipt.started_at,
        "api_s": receipt.duration_s,
        "after": last.wait if last else "user",
        "prompt_tokens": answered.usage and answered.usage.input_tokens,
        "usage": usage and usage.counts(),
    }
    return {("user", labels.user or "", TRACE_KEY, conversation.id, f"{conversation.steps:08d}"): step}


async def recorded_conversations(store: Store, user: str | None) -> AsyncIterator[tuple[str, list[dict[str, Any]]]]:
    """Each recorded conversation's id and steps. Where a step was not saved, those after it are left out."""
    prefix = ("user",) if user is None else ("user", user, TRACE_KEY)
    conversation_id, steps, after = "", list[dict[str, Any]](), None
    while page := await store.list_documents(prefix, after=after, limit=_PAGE):
        for key, step in page:
            if key[2:3] != (TRACE_KEY,):
                continue
            if key[3] != conversation_id:
                if steps:
                    yield conversation_id, steps
                conversation_id, steps = key[3], []
            if int(key[4]) == len(steps):
                steps.append(step)
        after = page[-1][0]
    if steps:
        yield conversation_id, steps
