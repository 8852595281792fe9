"""OpenAI's flex processing, background windows and batches."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

from symloop.errors import ProviderError
from symloop.messages import json_bytes
from symloop.providers.base import WireRequest
from symloop.providers.failures import error_from_response
from symloop.providers.sdk import SdkProvider
from symloop.providers.tiers.base import QUEUE_IS_FULL, Outcomes, QueuedTier, Tier, json_lines, not_run, unstreamed

_LABEL = "symloop"
_MOST_PAGES = 20


class Flex(Tier):
    """Half price for an ordinary request that may be slow, or be refused when the provider is busy."""

    name, surcharge = "flex", "service_tier:flex"
    least_wait_s = 300

    def body(self, request: WireRequest, conversation: str) -> bytes:
        return json_bytes(json.loads(request.body) | {"service_tier": "flex"})


class BackgroundWindow(QueuedTier):
    """A response that is made within some hours. Each is a batch of one."""

    max_requests, max_bytes = 1, 200_000_000

    def __init__(self, provider: SdkProvider, hours: int) -> None:
        super().__init__(provider)
        self.name, self.surcharge = f"{hours}h", f"completion_window:{hours}h"
        self.promised_s = self.least_wait_s = hours * 3600

    def body(self, request: WireRequest, conversation: str) -> bytes:
        options = {"completion_window": self.name, "continuation_id": conversation}
        return unstreamed(request, background=True, background_options=options, service_tier="default")

    async def submit(self, label: str, bodies: Mapping[str, bytes], headers: Mapping[str, str]) -> str:
        (body,) = bodies.values()
        return str((await self.fetch("post", "/responses", "id", content=body, options={"headers": headers}))["id"])

    async def poll(self, batch_id: str) -> dict[str, Any] | None:
        response = await self.fetch("get", f"/responses/{batch_id}", "status")
        return None if response["status"] in ("queued", "in_progress") else response

    async def outcomes(self, batch: Mapping[str, Any], ids: Collection[str]) -> Outcomes:
        if batch["status"] not in ("cancelled", "failed"):
            return dict.fromkeys(ids, batch)
        has_begun = bool(batch.get("output") or (batch.get("usage") or {}).get("total_tokens"))
        return {} if has_begun else dict.fromkeys(ids, not_run(batch["status"]))

    async def cancel(self, batch_id: str) -> None:
        await self.send("post", f"/responses/{batch_id}/cancel")


class FileBatches(QueuedTier):
    """Half price, within a day. Requests and results travel as files."""

    name, surcharge = "batch", "processing:batch"
    least_wait_s, promised_s = 600, 86_400
    max_requests, max_bytes = 50_000, 200_000_000
    has_labels = True

    def body(self, request: WireRequest, conversation: str) -> bytes:
        return unstreamed(request)

    async def submit(self, label: str, bodies: Mapping[str, bytes], headers: Mapping[str, str]) -> str:
        endpoint = "/v1" + self.provider.path
        opening = b'{"custom_id":"%b","method":"POST","url":"' + endpoint.encode() + b'","body":'
        content = b"".join(part for key, body in bodies.items() for part in (opening % key.encode(), body, b"}\n"))
        file = await self.fetch(
            "post",
            "/files",
            "id",
            body={"purpose": "batch"},
            files=[("file", (f"{label}.jsonl", content))],
            options={"headers": {"Content-Type": "multipart/form-data"}},
        )
        batch = {
            "input_file_id": file["id"],
            "endpoint": endpoint,
            "completion_window": "24h",
            "metadata": {_LABEL: label},
        }
        return str((await self.fetch("post", "/batches", "id", body=batch))["id"])

    async def poll(self, batch_id: str) -> dict[str, Any] | None:
        batch = await self.fetch("get", f"/batches/{batch_id}", "status")
        return batch if batch["status"] in ("completed", "failed", "expired", "cancelled") else None

    async def outcomes(self, batch: Mapping[str, Any], ids: Collection[str]) -> Outcomes:
        # A batch that was cut short need not list the requests that it never came to.
        outcomes: Outcomes = {} if batch["status"] == "completed" else dict.fromkeys(ids, _cut_short(batch))
        for file_id in filter(None, (batch.get("error_file_id"), batch.get("output_file_id"))):
            lines = json_lines((await self.send("get", f"/files/{file_id}/content")).splitlines())
            outcomes |= {line["custom_id"]: _outcome(line) for line in lines if line.get("custom_id") in ids}
        return outcomes

    async def cancel(self, batch_id: str) -> None:
        await self.send("post", f"/batches/{batch_id}/cancel")

    async def find(self, label: str, *, count: int, after: str | None) -> list[str] | None:
        params: dict[str, Any] = {"limit": 100}
        for _ in range(_MOST_PAGES):
            page = await self.fetch("get", "/batches", "data", options={"params": params})
            found = [batch["id"] for batch in page["data"] if (batch.get("metadata") or {}).get(_LABEL) == label]
            if found or not page.get("has_more"):
                return found
            params["after"] = page["data"][-1]["id"]
        return None

    async def discard(self, batch: Mapping[str, Any]) -> None:
        for name in ("input_file_id", "output_file_id", "error_file_id"):
            if batch.get(name):
                await self.send("delete", f"/files/{batch[name]}")


def _cut_short(batch: Mapping[str, Any]) -> ProviderError:
    if batch["status"] != "failed":
        return not_run(batch["status"])
    errors = (batch.get("errors") or {}).get("data") or [{}]
    if errors[0].get("code") in ("token_limit_exceeded", "request_limit_exceeded"):
        return not_run(QUEUE_IS_FULL)
    return ProviderError(f"The batch failed: {errors[0].get('message')}", kind="batch_failed", maybe_billed=False)


def _outcome(line: Mapping[str, Any]) -> object:
    match line.get("response"):
        case {"status_code": 200, "body": body}:
            return body
        case {"status_code": int(status), "body": body}:
            return error_from_response(status, {}, body)
    return not_run("expired" if (line.get("error") or {}).get("code") == "batch_expired" else "errored")
