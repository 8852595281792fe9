"""What replies share on Responses and Chat Completions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from symloop.messages import Block, Message, Reply, Stop
from symloop.providers.base import WireRequest
from symloop.providers.calls import with_new_ids
from symloop.usage import Usage


def reply_of(
    response: dict[str, Any],
    blocks: Iterable[Block],
    *,
    stop: Stop,
    usage: Usage | None,
    refusal: str | None,
    platform: str,
    request: WireRequest,
) -> Reply:
    """A reply with these blocks, served at the response's tier. `refusal` is what the model said as it declined."""
    if usage and (tier := response.get("service_tier")) not in (None, "default"):
        usage = replace(usage, surcharges=(f"service_tier:{tier}",))
    output_tokens = usage.output_tokens if usage else 0
    message = Message("assistant", with_new_ids(blocks, request.call_ids), platform, output_tokens=output_tokens)
    return Reply(
        message,
        Stop.REFUSED if refusal else stop,
        usage,
        refusal_category="content_filter" if stop is Stop.REFUSED else None,
        refusal_explanation=refusal or None,
        response_id=response.get("id"),
        response_model=response.get("model"),
    )
