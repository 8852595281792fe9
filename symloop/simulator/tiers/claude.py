"""Anthropic's Message Batches."""

from __future__ import annotations

import re
from collections import Counter
from datetime import UTC, datetime

from symloop.simulator.apis.base import require
from symloop.simulator.tiers.exchange import Asked, json_lines
from symloop.simulator.tiers.queue import EXPIRES_AFTER_S, Batch, Outcome, Queue
from symloop.simulator.wire import Json, Rejection, Response

PATH = "/v1/messages/batches"
_MAX_REQUESTS, _MAX_BYTES = 100_000, 256_000_000
_COUNTED = ("processing", "succeeded", "errored", "canceled", "expired")
_FAILURE = {"type": "error", "error": {"type": "api_error", "message": "Simulated failure"}}


class MessageBatches:
    """The endpoints under `PATH`."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def create(self, asked: Asked) -> Response:
        """Take a batch. As at the provider, each request is checked only when its turn comes."""
        if len(asked.raw) > _MAX_BYTES:
            raise Rejection("Request exceeds the maximum size", 413)
        requests = asked.json()["requests"]
        require(0 < len(requests) <= _MAX_REQUESTS, f"requests: must have from 1 to {_MAX_REQUESTS} items")
        bodies = {request["custom_id"]: dict(request["params"]) for request in requests}
        require(len(bodies) == len(requests), "requests: each custom_id must be unique within a batch")
        for key, body in bodies.items():
            require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", key), "custom_id: must match ^[a-zA-Z0-9_-]{1,64}$")
            require(not body.get("stream") and body.get("max_tokens") != 0, "params: no stream or max_tokens 0 here")
        if not self._queue.has_room_for(len(bodies)):
            raise Rejection("This would exceed the limit on requests in the processing queue.", 429, retry_after_s=1)
        batch_id = self._queue.new_id("msgbatch_")
        batch = Batch(id=batch_id, path="/v1/messages", headers=asked.headers, waiting=bodies, created_at=asked.now)
        self._queue.add(batch, self._queue.tiers.batch_s)
        return Response.of(_described(batch, asked))

    def list(self, asked: Asked) -> Response:
        """All batches, newest first, on one page."""
        batches = [batch for batch in reversed([*self._queue.batches.values()]) if batch.id.startswith("msgbatch_")]
        return asked.page([_described(batch, asked) for batch in batches])

    def retrieve(self, asked: Asked) -> Response:
        """One batch."""
        return Response.of(_described(asked.batch(self._queue), asked))

    def cancel(self, asked: Asked) -> Response:
        """Begin to cancel a batch."""
        self._queue.cancel(asked.batch(self._queue), asked.now)
        return self.retrieve(asked)

    def results(self, asked: Asked) -> Response:
        """A line for each request, in the order in which they were run."""
        batch = asked.batch(self._queue)
        require(batch.has_ended(asked.now), "The batch has no results yet.")
        lines = [{"custom_id": key, "result": _result(outcome)} for key, outcome in batch.outcomes.items()]
        return Response([json_lines(lines)], content_type="application/x-jsonl")


def _result(outcome: Outcome) -> Json:
    if outcome.kind != "answered":
        return {"type": outcome.kind}
    if outcome.status != 200 or not outcome.body or outcome.body.get("type") == "error":
        return {"type": "errored", "error": outcome.body or _FAILURE}
    usage = outcome.body.get("usage")
    return {"type": "succeeded", "message": outcome.body | {"usage": usage and usage | {"service_tier": "batch"}}}


def _described(batch: Batch, asked: Asked) -> Json:
    has_ended = batch.has_ended(asked.now)
    counts = Counter(_result(outcome)["type"] for outcome in batch.outcomes.values()) if has_ended else Counter()
    counts["processing"] = 0 if has_ended else batch.size
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if has_ended else "in_progress" if batch.cancelled_at is None else "canceling",
        "request_counts": {kind: counts[kind] for kind in _COUNTED},
        "created_at": _time(batch.created_at),
        "expires_at": _time(batch.created_at + EXPIRES_AFTER_S),
        "ended_at": _time(batch.ends_at) if has_ended else None,
        "cancel_initiated_at": None if batch.cancelled_at is None else _time(batch.cancelled_at),
        "archived_at": None,
        "results_url": f"http://{asked.headers.get('host')}{PATH}/{batch.id}/results" if has_ended else None,
    }


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
