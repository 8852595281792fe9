"""Cache writes whose TTL a reply leaves out, as the protocols allow."""

from __future__ import annotations

from dataclasses import replace

from symloop.messages import Reply
from symloop.providers.base import WireRequest


def with_stated_ttl(reply: Reply, request: WireRequest, long_ttl: str) -> Reply:
    """If the request asked for the long TTL, its writes count as long ones, so that the settlement is never short."""
    usage = reply.usage
    if not (usage and usage.cache_write_tokens) or usage.cache_write_by_ttl:
        return reply
    if b'"ttl":"%b"' % long_ttl.encode() not in request.body:
        return reply
    return replace(reply, usage=replace(usage, cache_write_by_ttl={long_ttl: usage.cache_write_tokens}))
