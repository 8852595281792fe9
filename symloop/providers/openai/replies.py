"""What replies share on Responses and Chat Completions."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from symloop.messages import Block, Message, Reply, Stop, ToolCall, clean, to_json
from symloop.providers.base import WireRequest
from symloop.usage import Usage


def tool_call(call_id: object, name: str, arguments: object, native: str | None) -> ToolCall:
    """Broken JSON is kept as written, so that the model is told what is wrong with it."""
    written = arguments if isinstance(arguments, str) else to_json(arguments or {})
    return ToolCall(clean(str(call_id or "")), clean(name), clean(written) if written.strip() else "{}", native)


def reply_of(
    response: dict[str, Any],
    blocks: Iterable[Block],
    stop: Stop,
    parse_usage: Callable[[object], Usage],
    platform: str,
    request: WireRequest,
) -> Reply:
    """A reply with these blocks, and with the response's usage and service tier."""
    usage = parse_usage(response["usage"]) if response.get("usage") else None
    if usage and (tier := response.get("service_tier")) not in (None, "default"):
        usage = replace(usage, surcharges=(f"service_tier:{tier}",))
    blocks = _with_distinct_ids(blocks, request)
    return Reply(Message("assistant", blocks, platform, usage.output_tokens if usage else 0), stop, usage)


def _with_distinct_ids(blocks: Iterable[Block], request: WireRequest) -> tuple[Block, ...]:
    """Some servers leave a call's id out, or repeat it. Results, approvals and other providers all need it unique."""
    distinct, seen = [], {""}
    for block in blocks:
        if isinstance(block, ToolCall):
            if block.id in seen or block.id in request.call_ids:
                block = replace(block, id=os.urandom(5).hex()[:9])  # The one length that Mistral accepts.
            seen.add(block.id)
        distinct.append(block)
    return tuple(distinct)
