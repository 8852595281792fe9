"""A client's request as one that `metering` can pay for. Only its cache fields and its output limit can change."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import httpx2

from symloop.budget import Hold
from symloop.cache import Plan
from symloop.errors import SymloopError
from symloop.messages import Reply
from symloop.meter.apis import CHAT, MESSAGES, RESPONSES
from symloop.meter.body import Body, decode, encode
from symloop.meter.markers import MarkerUse, with_markers
from symloop.meter.prompt import Prompt
from symloop.meter.relay import Delivery, Relay, unreadable
from symloop.meter.targets import Target
from symloop.meter.upstream import Upstream
from symloop.metering import MarkedBody, MeteredRequest
from symloop.providers import Progress, WireRequest
from symloop.providers.openai.requests import LEAST_OUTPUT_TOKENS

_NOT_IN_A_REFRESH = ("stream", "stream_options", "n")
_COUNTED_ON_RESPONSES = ("instructions", "previous_response_id", "conversation")


@dataclass(kw_only=True, slots=True)
class ClientRequest(MeteredRequest):
    """One HTTP request of a client's, or the keep-alive that repeats it."""

    http: httpx2.Request
    body: Body
    prompt: Prompt
    target: Target
    upstream: Upstream
    marker_use: MarkerUse
    needs_limit: bool
    """Whether the request must be given an output limit even if the budget has room, since nothing else bounds it."""
    delivery: Delivery | None
    """The way to the client. A keep-alive has none."""
    on_response: Callable[[Any, Reply], object] = field(default=lambda response, reply: None)
    """Is given the provider's JSON and the reply in it, even if the client has left."""

    def encode(self, plan: Plan, *, prefers_stream: bool) -> MarkedBody:
        """The body with the plan's markers. Whether it streams is the client's choice."""
        return _OutgoingBody(self, plan)


class _OutgoingBody:
    def __init__(self, request: ClientRequest, plan: Plan) -> None:
        self._request, self._ttls = request, plan.ttls
        self._encoded: dict[int, bytes] = {}
        body = request.body
        self._fields = fields = with_markers(body, request.prompt, plan, request.target, request.marker_use)
        if request.cache_namespace and "openai_fields" in request.model.rules.quirks:
            own_key = body.options.get("prompt_cache_key")
            fields["prompt_cache_key"] = sha256(encode([request.cache_namespace, own_key])).hexdigest()[:32]
        # A Chat stream reports no usage unless it is asked to, and then could only be charged at its worst case.
        stream_options = body.option("stream_options")
        is_silent = body.api is CHAT and body.options.get("stream") and not stream_options.get("include_usage")
        self._hides_usage = bool(is_silent and request.delivery)
        if self._hides_usage:
            fields["stream_options"] = {**stream_options, "include_usage": True}
        if request.delivery is None:
            self._make_refresh()

    def sha256(self, max_output_tokens: int) -> str:
        return sha256(self._with_limit(max_output_tokens)).hexdigest()

    async def send(self, hold: Hold, progress: Progress) -> Reply:
        request, provider = self._request, self._request.target.provider
        content = self._with_limit(hold.output_tokens)
        relay = Relay(provider.assembler(progress), request.delivery, hides_usage=self._hides_usage)
        response = await relay.response_to(self._post(request.http.url, content), request.upstream)
        try:
            reply = provider.read_reply(response, WireRequest(content, {}, False, ttls=self._ttls))
            request.on_response(response, reply)
        except SymloopError:
            raise
        except Exception as error:
            raise unreadable(error) from error
        return reply

    async def count_tokens(self) -> int | None:
        request, body, provider = self._request, self._request.body, self._request.target.provider
        if provider.count_path is None or "thread" in body.options:
            return None
        if body.api is CHAT and "openai_fields" not in request.model.rules.quirks:
            return None
        url = request.http.url
        path = url.path.rstrip("/").removesuffix(body.api.path) + provider.count_path
        try:
            whole = decode(body.raw)
            counted = provider.counting_request(whole)
            if body.api is RESPONSES:
                counted |= {name: whole[name] for name in _COUNTED_ON_RESPONSES if name in whole}
            answer = await Relay().response_to(self._post(url.copy_with(path=path), encode(counted)), request.upstream)
            return int(answer["input_tokens"])
        except Exception:
            return None  # Not every server counts, and the looser bound still holds.

    def _make_refresh(self) -> None:
        fields = self._fields
        for name in _NOT_IN_A_REFRESH:
            fields.pop(name, None)
        if self._request.body.api is RESPONSES or "store" in fields:
            fields["store"] = False
        if self._request.body.api is RESPONSES and not self._request.max_output_tokens:
            options = decode(encode(fields.get("prompt_cache_options"))) or {}
            fields["prompt_cache_options"] = {**options, "prewarm": True}

    def _with_limit(self, output_tokens: int) -> bytes:
        if output_tokens not in self._encoded:
            request, fields = self._request, self._fields
            if output_tokens < request.max_output_tokens or request.needs_limit:
                fields = fields | self._limit_fields(output_tokens)
            self._encoded[output_tokens] = request.body.raw if _are_same(fields, request.body) else encode(fields)
        return self._encoded[output_tokens]

    def _limit_fields(self, output_tokens: int) -> dict[str, int]:
        request, body = self._request, self._request.body
        limit = output_tokens // body.choices if request.delivery else output_tokens
        names = [name for name in body.api.limit_fields if name in body.options]
        if not names:  # Many compatible servers know only the older of Chat's two names.
            is_openai = "openai_fields" in request.model.rules.quirks
            names = [body.api.limit_fields[0 if is_openai else -1]]
        return dict.fromkeys(names, limit if limit or body.api is MESSAGES else LEAST_OUTPUT_TOKENS)

    def _post(self, url: httpx2.URL, content: bytes) -> httpx2.Request:
        original = self._request.http
        is_original = self._request.delivery and url is original.url
        left_out = (b"content-length", b"transfer-encoding", *(() if is_original else (b"idempotency-key",)))
        headers = [(name, value) for name, value in original.headers.raw if name.lower() not in left_out]
        headers.append((b"Content-Length", b"%d" % len(content)))
        request = httpx2.Request(
            "POST", url, headers=headers, stream=httpx2.ByteStream(content), extensions=original.extensions
        )
        request.read()  # An application's hook may look at its content.
        return request


def _are_same(fields: dict[str, Any], body: Body) -> bool:
    return len(fields) == len(body.fields) and all(value is body.fields.get(name) for name, value in fields.items())
