"""What a tier is. A plain `Tier` only changes the request. A `QueuedTier` takes requests now and answers later."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from symloop.errors import ProviderError
from symloop.messages import json_bytes
from symloop.providers.base import WireRequest
from symloop.providers.calls import parse_json
from symloop.providers.sdk import SdkProvider

Outcomes = dict[str, Any]
"""For each request's id, the response as parsed JSON, or a `ProviderError`."""

QUEUE_IS_FULL = "queue_is_full"
"""The `kind` of the error for requests that were turned away only because too many were submitted at once."""


class Tier(ABC):
    """One way of having one model's requests served for less."""

    name: str
    """As `Prices.per_million(tiers=...)` takes it."""
    surcharge: str
    """The name of its factor in `Prices.surcharges`."""
    least_wait_s: float
    """It is not worth trying with less time than this."""

    def __init__(self, provider: SdkProvider) -> None:
        self.provider = provider

    @abstractmethod
    def body(self, request: WireRequest, conversation: str) -> bytes:
        """An ordinary request as this tier takes it. `conversation` is the same for all the requests of one."""


class QueuedTier(Tier):
    """Requests go in as a *batch*, which is polled until it has ended. No method retries; all raise `ProviderError`."""

    promised_s: float
    """The time within which the provider says that it will answer."""
    max_requests: int
    max_bytes: int
    longest_poll_s: float = 240
    """A background response that is not stored is kept for only ten minutes after it is done."""
    has_labels = False
    """Whether the provider keeps our label, so that what `find` gives is certainly ours."""

    @abstractmethod
    async def submit(self, label: str, bodies: Mapping[str, bytes], headers: Mapping[str, str]) -> str:
        """Hand in requests, each under its id, and return the batch's id. `label` is ours, and unique."""

    @abstractmethod
    async def poll(self, batch_id: str) -> dict[str, Any] | None:
        """The batch as the provider describes it, once it has ended."""

    @abstractmethod
    async def outcomes(self, batch: Mapping[str, Any], ids: Collection[str]) -> Outcomes:
        """What became of these requests in a batch that has ended. Those of which it says nothing are left out."""

    @abstractmethod
    async def cancel(self, batch_id: str) -> None:
        """Ask for a batch to end soon. What it has answered by then is still billed, and can be collected."""

    async def newest(self) -> str | None:
        """The id of the account's newest batch, where `find` needs that."""
        return None

    async def find(self, label: str, *, count: int, after: str | None) -> list[str] | None:
        """The batches that may be one whose id was lost, or None if there is no telling.

        It had `count` requests, and `newest` gave `after` just before it was submitted.
        """
        return None

    async def discard(self, batch: Mapping[str, Any]) -> None:
        """Delete what the provider would otherwise keep for good of a batch that has been collected."""

    async def send(self, method: str, path: str, *, options: Mapping[str, Any] = {}, **arguments: Any) -> bytes:
        """One request through the SDK's client, and the body of its response."""
        import httpx2

        await self.provider.prepare()
        with self.provider.calling():
            call = getattr(self.provider.client, method)
            response = await call(path, cast_to=httpx2.Response, options={"max_retries": 0, **options}, **arguments)
            return bytes(response.content)

    async def fetch(self, method: str, path: str, *needed: str, **arguments: Any) -> dict[str, Any]:
        """Like `send`, for a response that is a JSON object with the `needed` fields."""
        found = json_lines([await self.send(method, path, **arguments)])
        if not found or not all(found[0].get(name) is not None for name in needed):
            raise _unreadable()
        return found[0]


def json_lines(lines: list[bytes]) -> list[dict[str, Any]]:
    """The JSON object on each line."""
    try:
        return [dict(parse_json(line.decode(errors="replace"))) for line in lines if line.strip()]
    except (TypeError, ValueError):
        raise _unreadable() from None


def not_run(kind: str) -> ProviderError:
    """The outcome of a request that the provider never worked on, and so did not bill."""
    return ProviderError(f"The request was not run ({kind}).", kind=kind, retryable=True, maybe_billed=False)


def unstreamed(request: WireRequest, **changes: Any) -> bytes:
    """The request's body, asking for a whole reply, and with these fields set."""
    if not (request.streamed or changes):
        return request.body
    fields = json.loads(request.body)
    return json_bytes({name: fields[name] for name in fields if name not in ("stream", "stream_options")} | changes)


def _unreadable() -> ProviderError:
    return ProviderError("The provider's answer about a batch could not be read.", kind="malformed", retryable=True)
