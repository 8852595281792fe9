"""The traffic that meters have recorded in a store, as lines of a trace."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from symloop.meter.traces import recorded_conversations
from symloop.replay.export import Sized, fit_sizes, share_out
from symloop.store import Store
from symloop.usage import Usage

Step = Mapping[str, Any]


async def metered_traces(store: Store, user: str | None = None) -> AsyncIterator[dict[str, Any]]:
    """A line for each conversation that went through a meter or the gateway: everyone's, or one user's."""
    async for conversation_id, steps in recorded_conversations(store, user):
        yield _to_trace(conversation_id, steps)


def _to_trace(conversation_id: str, recorded: Sequence[Step]) -> dict[str, Any]:
    # A trace has one prefix. It is the smallest, and what the others have more goes into their messages.
    tools_tokens, system_tokens = min((_head(step) for step in recorded if not step["keep"]), key=sum)
    steps, blocks = [], list[Sized]()
    for previous, step in zip([None, *recorded], recorded, strict=False):
        del blocks[step["keep"] :]
        added = [(kind, max(1, tokens)) for kind, tokens in step["append"]] or ([] if blocks else [("user", 1)])
        if step["prompt_tokens"] and added:
            added = fit_sizes(blocks, added, max(0, step["prompt_tokens"] - tools_tokens - system_tokens))
        steps.append({"keep": len(blocks), "append": added, **_circumstances(step, previous)})
        blocks += added
    first = recorded[0]
    return {
        "id": conversation_id,
        "source": "meter",
        "agent": first["meter"],
        "started_at": first["started_at"],
        "prefix_id": first["prefix_id"],
        "tools_tokens": tools_tokens,
        "system_tokens": system_tokens,
        "model": first["model"],
        "steps": steps,
    }


def _head(step: Step) -> list[int]:
    """The sizes of the tools and the instructions, from a request that keeps nothing of the one before."""
    guesses = [step["tools_tokens"], step["system_tokens"], *(tokens for _, tokens in step["append"])]
    return share_out(step["prompt_tokens"] or sum(guesses), guesses)[:2]


def _circumstances(step: Step, previous: Step | None) -> dict[str, Any]:
    usage = Usage(**step["usage"]) if step["usage"] else None
    fields: dict[str, Any] = {
        "gap_s": round(max(0.0, step["started_at"] - previous["started_at"]), 3) if previous else None,
        "api_s": round(max(0.0, step["api_s"]), 3),
        "output_tokens": usage and usage.output_tokens,
        "after": step["after"],
    }
    if previous and previous["model"] != step["model"]:
        fields["model_changed"] = True
    elif previous and previous["prefix_id"] != step["prefix_id"]:
        fields["prefix_changed"] = True
    if usage and usage.cache_read_tokens is not None:
        written, long = usage.cache_write_tokens or 0, usage.cache_write_by_ttl.get("1h", 0)
        fields["observed"] = [usage.uncached_tokens, written - long, long, usage.cache_read_tokens]
    return fields
