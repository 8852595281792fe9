"""OpenAI's files, batches and background responses."""

from __future__ import annotations

import email
import json
from collections.abc import Sequence

from symloop.models import find_model
from symloop.simulator.apis.base import require
from symloop.simulator.tiers.exchange import Asked, json_lines
from symloop.simulator.tiers.queue import EXPIRES_AFTER_S, Batch, Outcome, Queue
from symloop.simulator.wire import Json, Rejection, Response

_MAX_REQUESTS, _MAX_BYTES = 50_000, 200_000_000
_ENDPOINTS = ("/v1/responses", "/v1/chat/completions")
_FAILURE = {"message": "Simulated failure", "type": "server_error", "param": None, "code": "server_error"}


class FileBatches:
    """The endpoints under /v1/files and /v1/batches."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.files: dict[str, bytes] = {}

    def upload(self, asked: Asked) -> Response:
        """Keep a file from a multipart form."""
        form = email.message_from_bytes(f"content-type: {asked.headers['content-type']}\r\n\r\n".encode() + asked.raw)
        parts = {part.get_param("name", header="content-disposition"): part for part in form.walk()}
        content, name = parts["file"].get_payload(decode=True), parts["file"].get_filename("")
        assert isinstance(content, bytes)
        require(parts["purpose"].get_payload() == "batch", "The simulator takes only files for batches.")
        require(name.endswith(".jsonl"), "Invalid file format for Batch API. Must be .jsonl")
        if len(content) > _MAX_BYTES:
            raise Rejection("The file is too large.", 413)
        fields = {"object": "file", "bytes": len(content), "filename": name, "purpose": "batch", "status": "processed"}
        return Response.of({"id": self._keep(content), "created_at": int(asked.now), **fields})

    def download(self, asked: Asked) -> Response:
        """A file's bytes."""
        return Response([self._file(asked.id)], content_type="application/octet-stream")

    def delete(self, asked: Asked) -> Response:
        """Forget a file."""
        self._file(asked.id)
        del self.files[asked.id]
        return Response.of({"id": asked.id, "object": "file", "deleted": True})

    def create(self, asked: Asked) -> Response:
        """Take a batch. As at the provider, one whose file is at fault is accepted, and then fails."""
        body = asked.json()
        require(body["completion_window"] == "24h", "Invalid value for 'completion_window'. Supported values: '24h'.")
        require(body["endpoint"] in _ENDPOINTS, f"The simulator has batches only for {' and '.join(_ENDPOINTS)}.")
        lines = [json.loads(line) for line in self._file(body["input_file_id"]).splitlines()]
        fault = self._fault_in(lines, body["endpoint"])
        batch = Batch(
            id=self._queue.new_id("batch_"),
            path=body["endpoint"],
            headers=asked.headers,
            waiting={} if fault else {line["custom_id"]: line["body"] for line in lines},
            created_at=asked.now,
            details=body | {"errors": fault and {"object": "list", "data": [{"code": fault, "message": fault}]}},
        )
        self._queue.add(batch, self._queue.tiers.batch_s)
        return Response.of(self._described(batch, asked.now) | {"status": "validating"})

    def list(self, asked: Asked) -> Response:
        """All batches, newest first, on one page."""
        batches = [batch for batch in reversed([*self._queue.batches.values()]) if batch.id.startswith("batch_")]
        return asked.page([self._described(batch, asked.now) for batch in batches])

    def retrieve(self, asked: Asked) -> Response:
        """One batch."""
        return Response.of(self._described(asked.batch(self._queue), asked.now))

    def cancel(self, asked: Asked) -> Response:
        """Begin to cancel a batch."""
        if (batch := asked.batch(self._queue)).has_ended(asked.now):
            raise Rejection("Cannot cancel a batch that has ended.", 409)
        self._queue.cancel(batch, asked.now)
        return self.retrieve(asked)

    def _fault_in(self, lines: Sequence[Json], endpoint: str) -> str | None:
        faults = {
            "empty_file": not lines,
            "too_many_tasks": len(lines) > _MAX_REQUESTS,
            "duplicate_custom_id": len({line["custom_id"] for line in lines}) < len(lines),
            "invalid_url": any((line["method"], line["url"]) != ("POST", endpoint) for line in lines),
            "mismatched_model": len({line["body"].get("model") for line in lines}) > 1,
            "streaming_unsupported": any(line["body"].get("stream") for line in lines),
            "token_limit_exceeded": not self._queue.has_room_for(len(lines)),
        }
        return next((code for code, is_found in faults.items() if is_found), None)

    def _described(self, batch: Batch, now: float) -> Json:
        outcomes = dict(batch.outcomes)
        if not batch.has_ended(now):
            status = "in_progress" if batch.cancelled_at is None else "cancelling"
        elif batch.details["errors"]:
            status = "failed"
        else:
            has_expired = any(outcome.kind == "expired" for outcome in outcomes.values())
            status = "cancelled" if batch.cancelled_at is not None else "expired" if has_expired else "completed"
            self._write_results(batch)
        completed = sum(outcome.status == 200 for outcome in outcomes.values())
        return {
            **batch.details,
            "id": batch.id,
            "object": "batch",
            "status": status,
            "created_at": int(batch.created_at),
            "expires_at": int(batch.created_at + EXPIRES_AFTER_S),
            "request_counts": {"total": batch.size, "completed": completed, "failed": len(outcomes) - completed},
        }

    def _write_results(self, batch: Batch) -> None:
        for name, is_success in (("output_file_id", True), ("error_file_id", False)):
            if name not in batch.details:
                lines = [
                    _line(key, outcome)
                    for key, outcome in batch.outcomes.items()
                    if (outcome.status == 200) == is_success and outcome.kind != "canceled"
                ]
                batch.details[name] = self._keep(json_lines(lines)) if lines else None

    def _keep(self, content: bytes) -> str:
        self.files[file_id := self._queue.new_id("file-")] = content
        return file_id

    def _file(self, file_id: str) -> bytes:
        if file_id not in self.files:
            raise Rejection(f"No such File object: {file_id}", 404)
        return self.files[file_id]


def _line(key: str, outcome: Outcome) -> Json:
    line = {"id": f"batch_req_{key}", "custom_id": key, "response": None, "error": None}
    if outcome.kind == "expired":
        return {**line, "error": {"code": "batch_expired", "message": "The request did not run in time."}}
    response = {"status_code": outcome.status, "request_id": key, "body": outcome.body or {"error": _FAILURE}}
    return {**line, "response": response}


class BackgroundResponses:
    """Responses that are made in the background, at a discount where they name a completion window."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def create(self, asked: Asked) -> Response:
        """Take a request, and answer that it is queued."""
        body = asked.json()
        window = (body.get("background_options") or {}).get("completion_window", "soonest")
        if window != "soonest":
            require_tier(body, f"completion_window:{window}")
            is_standard = body.get("service_tier") in (None, "auto", "default") and not body.get("stream")
            require(is_standard, "A completion window needs Standard processing, and no stream.")
        batch = Batch(
            id=self._queue.new_id("resp_queued"),
            path="/v1/responses",
            headers=asked.headers,
            waiting={"": body},
            created_at=asked.now,
            tier=window,
            details={"model": body["model"], "object": "response", "created_at": int(asked.now), "output": []},
        )
        self._queue.add(batch, 0 if window == "soonest" else self._queue.tiers.background_s)
        return self.retrieve(asked._replace(id=batch.id))

    def retrieve(self, asked: Asked) -> Response:
        """The response as it stands."""
        batch = asked.batch(self._queue)
        outcome = batch.outcomes.get("")
        if outcome is None or outcome.kind == "canceled":
            state = {"status": "cancelled" if outcome else "queued"}
        elif outcome.status == 200 and outcome.body:
            state = outcome.body
        else:
            state = {"status": "failed", "error": (outcome.body or {}).get("error", _FAILURE)}
        return Response.of({**batch.details, **state, "id": batch.id, "background": True})

    def cancel(self, asked: Asked) -> Response:
        """Cancel the response, unless it is done."""
        self._queue.cancel(asked.batch(self._queue), asked.now)
        return self.retrieve(asked)


def require_tier(body: Json, surcharge: str) -> None:
    """Reject a request for a tier that the model's price list does not have."""
    prices = find_model(f"openai:{body['model']}").prices
    require(prices is None or surcharge in prices.surcharges, f"{surcharge} is not available for this model.")
