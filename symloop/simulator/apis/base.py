"""What every protocol provides, and how its answer is delivered or broken."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from symloop.simulator.billing import Charge
from symloop.simulator.output import Output
from symloop.simulator.prefix_cache import Receipt
from symloop.simulator.prompt import Prompt
from symloop.simulator.script import Fault, Reply, Request
from symloop.simulator.wire import Json, Rejection, Response

_GARBAGE = '{"type": <garbled'


@dataclass(frozen=True, slots=True)
class Exchange:
    """A request that was served."""

    id: str
    prompt: Prompt
    receipt: Receipt
    output: Output
    charge: Charge

    def usage(self, true_usage: Json) -> Json:
        """The `usage` field as the script wants it reported, to be spread into an object."""
        reply = self.output.reply
        usage = _scaled(true_usage, *reply.usage_factors) if reply.usage is ... else reply.usage
        return {} if usage is None else {"usage": usage}


def _scaled(usage: Json, input_factor: float, output_factor: float) -> Json:
    if input_factor == output_factor == 1:
        return usage
    scaled = {}
    for name, value in usage.items():
        factor = output_factor if name.startswith(("output", "completion")) else input_factor
        if isinstance(value, dict):
            value = _scaled(value, factor, factor)
        scaled[name] = int(value * factor) if name.endswith("_tokens") else value
    if "total_tokens" in scaled:
        sides = ("input_tokens", "prompt_tokens", "output_tokens", "completion_tokens")
        scaled["total_tokens"] = sum(scaled.get(side, 0) for side in sides)
    if "cost" in scaled:
        scaled["cost"] *= min(input_factor, output_factor)
    return scaled


class Api(ABC):
    """One protocol: how it reads a request, and how it writes an answer, a stream or an error."""

    platform: str
    call_prefix = "call_"
    stream_type = "text/event-stream"

    @abstractmethod
    def read(self, prompt: Prompt) -> None:
        """Fill the prompt from its request, or raise the provider's `Rejection`."""

    @abstractmethod
    def document(self, exchange: Exchange) -> Json:
        """The whole answer."""

    @abstractmethod
    def events(self, exchange: Exchange) -> tuple[list[Json | str], list[Json | str]]:
        """The answer as a stream: the events with its content, and those that close it."""

    @abstractmethod
    def error(self, rejection: Rejection) -> Json:
        """The body of an error response."""

    @abstractmethod
    def late_error(self, error_type: str) -> Json:
        """An error after HTTP 200."""

    def model_id(self, request: Request, route: Mapping[str, str]) -> str:
        """The model that the path or the body names."""
        model_id = route.get("model") or request.body.get("model")
        require(isinstance(model_id, str) and model_id, "model: Field required")
        return str(model_id)

    def size(self, prompt: Prompt) -> Json:
        """The answer to a request that only counts tokens."""
        return {"input_tokens": prompt.tokens}

    def provider_blocks(self, reply: Reply, prompt: Prompt, found: Sequence[str]) -> Iterable[Json]:
        """The blocks of the provider's own tools that come before this reply, a search that finds `found` included."""
        return ()

    def is_free(self, output: Output) -> bool:
        """Whether the provider waives the charge for this reply."""
        return False

    def host(self, prompt: Prompt) -> int:
        """Which of the model's separate caches serves this request."""
        return 0

    def frame(self, event: Json | str) -> bytes:
        """One event of a stream, as bytes."""
        if isinstance(event, str):
            return f"data: {event}\n\n".encode()
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n".encode()

    def garbled_frame(self, text: str) -> bytes:
        """An event whose data is this broken text."""
        return self.frame(text)

    def refuse(self, rejection: Rejection) -> Response:
        """The whole error response."""
        response = Response.of(self.error(rejection), rejection.status)
        if rejection.retry_after_s is not None:
            response.headers["retry-after"] = f"{rejection.retry_after_s:g}"
        return response

    def respond(self, exchange: Exchange, fault: Fault | None) -> Response:
        """The answer, whole or streamed as it was asked for, and broken as the fault says."""
        if fault and fault.kind == "gateway":
            page = f"<html><body><h1>{fault.http_status} Gateway Error</h1></body></html>"
            return Response([page.encode()], fault.http_status, "text/html")
        if fault and fault.kind == "disconnect":
            return Response([], ending="unanswered")
        return self._stream(exchange, fault) if exchange.prompt.stream else self._whole(exchange, fault)

    def _whole(self, exchange: Exchange, fault: Fault | None) -> Response:
        response = Response.of(self.document(exchange))
        if fault is None:
            return response
        if fault.kind == "stream_error":
            return Response.of(self.late_error(str(fault.error_code)))
        if fault.kind == "garbage":
            return Response([_GARBAGE.encode()])
        (body,) = response.chunks
        return Response([body[: len(body) // 2]], ending="dropped" if fault.kind == "cut" else "stalled")

    def _stream(self, exchange: Exchange, fault: Fault | None) -> Response:
        content, closing = self.events(exchange)
        frames = [self.frame(event) for event in (content if fault else content + closing)]
        if fault and fault.kind == "stream_error":
            frames.append(self.frame(self.late_error(str(fault.error_code))))
        if fault and fault.kind == "garbage":
            frames.append(self.garbled_frame(_GARBAGE))
        # A cut stream ends as cleanly as a whole one, which is the harder case for a client to notice.
        return Response(frames, 200, self.stream_type, "stalled" if fault and fault.kind == "silence" else "complete")


def require(condition: object, message: str) -> None:
    """Reject the request with a 400 unless the condition holds."""
    if not condition:
        raise Rejection(message)


def refuse_extra(fields: Json, known: Set[str], path: str = "") -> None:
    """Reject a field that is not known, in Claude's words."""
    if not fields.keys() <= known:
        raise Rejection(f"{path}{min(fields.keys() - known)}: Extra inputs are not permitted")


def check_limit(prompt: Prompt, name: str, limit: Any, least: int) -> None:
    """Check the request's output limit against the model's, and record it."""
    require(type(limit) is int and limit >= least, f"{name}: must be an integer of at least {least}, not {limit!r}")
    most = prompt.model.rules.max_output_tokens or limit
    require(limit <= most, f"{name}: {limit} > {most}, which is the maximum allowed number of output tokens")
    prompt.output_limit = limit


def as_parts(content: Any, text_type: str = "text") -> list[Json]:
    """A string stands for one text part."""
    return [{"type": text_type, "text": content}] if isinstance(content, str) else content or []


def text_of(parts: list[Json]) -> str:
    """The text of these parts, joined."""
    return "".join([part.get("text", "") for part in parts])


def last_text(parts: list[Json], otherwise: str) -> str:
    """The text of the last part that has any."""
    return next((part["text"] for part in reversed(parts) if "text" in part), otherwise)


def without(fields: Json, key: str) -> Json:
    """The fields, less one."""
    return {name: value for name, value in fields.items() if name != key} if key in fields else fields


def words(text: str) -> frozenset[str]:
    """The set of the words in a text."""
    return frozenset(text.split())
