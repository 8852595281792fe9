"""Anthropic's Message Batches."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from symloop.providers.base import WireRequest
from symloop.providers.failures import error_from_response
from symloop.providers.tiers.base import Outcomes, QueuedTier, json_lines, not_run, unstreamed

_PATH = "/v1/messages/batches"
_STATUS_BY_TYPE = {"invalid_request_error": 400, "billing_error": 402, "permission_error": 403, "not_found_error": 404}


class MessageBatches(QueuedTier):
    """Half price, within a day and usually within an hour."""

    name, surcharge = "batch", "processing:batch"
    least_wait_s, promised_s = 600, 86_400
    max_requests, max_bytes = 100_000, 256_000_000

    def body(self, request: WireRequest, conversation: str) -> bytes:
        return unstreamed(request)

    async def submit(self, label: str, bodies: Mapping[str, bytes], headers: Mapping[str, str]) -> str:
        parts: list[bytes] = []  # Joined only once, since a batch can be hundreds of megabytes.
        for key, body in bodies.items():
            parts += [b"}," if parts else b'{"requests":[', b'{"custom_id":"%b","params":' % key.encode(), body]
        content = b"".join([*parts, b"}]}"])
        return str((await self.fetch("post", _PATH, "id", content=content, options={"headers": headers}))["id"])

    async def poll(self, batch_id: str) -> dict[str, Any] | None:
        batch = await self.fetch("get", f"{_PATH}/{batch_id}", "id", "processing_status")
        return batch if batch["processing_status"] == "ended" else None

    async def outcomes(self, batch: Mapping[str, Any], ids: Collection[str]) -> Outcomes:
        url = batch.get("results_url") or ""
        if not url.startswith(self.provider.url.rstrip("/") + "/"):  # Behind a gateway, our key is for the gateway.
            url = f"{_PATH}/{batch['id']}/results"
        lines = json_lines((await self.send("get", url)).splitlines())
        return {line["custom_id"]: _outcome(line.get("result")) for line in lines if line.get("custom_id") in ids}

    async def cancel(self, batch_id: str) -> None:
        await self.send("post", f"{_PATH}/{batch_id}/cancel")

    async def newest(self) -> str | None:
        page = await self.fetch("get", _PATH, "data", options={"params": {"limit": 1}})
        return next((batch["id"] for batch in page["data"]), None)

    async def find(self, label: str, *, count: int, after: str | None) -> list[str]:
        # These batches carry no label, so until one has ended only its size can show that it is not ours.
        found, params = list[str](), dict[str, Any](limit=1000)
        while True:
            page = await self.fetch("get", _PATH, "data", options={"params": params})
            for batch in page["data"]:  # Newest first.
                if batch["id"] == after:
                    return found
                if sum(batch["request_counts"].values()) == count:
                    found.append(batch["id"])
            if not page.get("has_more"):
                return found
            params["after_id"] = page["last_id"]


def _outcome(result: object) -> object:
    match result:
        case {"type": "succeeded", "message": message}:
            return message
        case {"type": "errored", "error": {"error": {"type": kind}} as body}:
            return error_from_response(_STATUS_BY_TYPE.get(kind, 500), {}, body)
        case {"type": "errored" | "canceled" | "expired" as kind}:
            return not_run(kind)
    return result  # Reading it as a reply will fail, and leave its charge uncertain.
