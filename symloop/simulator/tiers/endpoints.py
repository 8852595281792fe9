"""Which of the tiers' endpoints answers at which path."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from symloop.simulator.prompt import Prompt
from symloop.simulator.tiers.claude import PATH, MessageBatches
from symloop.simulator.tiers.exchange import Asked
from symloop.simulator.tiers.gpt import BackgroundResponses, FileBatches
from symloop.simulator.tiers.queue import Queue, Queued, Serve, Tiers
from symloop.simulator.wire import Rejection, Response

_ID = r"(?P<id>[\w-]+)"


class TierEndpoints:
    """One simulator's queue, with the endpoints in front of it."""

    def __init__(self, tiers: Tiers, serve: Serve, seed: int) -> None:
        self.queue = Queue(tiers, serve, seed)
        claude, gpt, background = MessageBatches(self.queue), FileBatches(self.queue), BackgroundResponses(self.queue)
        self.batches, self.files = self.queue.batches, gpt.files
        self._background = background
        self._handlers: dict[str, Callable[[Asked], Response]] = {
            f"POST {PATH}": claude.create,
            f"GET {PATH}": claude.list,
            f"GET {PATH}/{_ID}": claude.retrieve,
            f"GET {PATH}/{_ID}/results": claude.results,
            f"POST {PATH}/{_ID}/cancel": claude.cancel,
            "POST /v1/files": gpt.upload,
            f"GET /v1/files/{_ID}/content": gpt.download,
            f"DELETE /v1/files/{_ID}": gpt.delete,
            "POST /v1/batches": gpt.create,
            "GET /v1/batches": gpt.list,
            f"GET /v1/batches/{_ID}": gpt.retrieve,
            f"POST /v1/batches/{_ID}/cancel": gpt.cancel,
            f"GET /v1/responses/{_ID}": background.retrieve,
            f"POST /v1/responses/{_ID}/cancel": background.cancel,
        }
        self._is_any = re.compile("|".join(route.replace("?P<id>", "") for route in self._handlers)).fullmatch

    def answer(self, method: str, path: str, headers: Mapping[str, str], raw: bytes, now: float) -> Response | None:
        """The response, or None if this is not for a queue. Raises `Rejection`."""
        asked = Asked("", headers, raw, now)
        if (method, path) == ("POST", "/v1/responses") and _is_background(raw):
            return _checked(self._background.create, asked)
        for route, handler in self._handlers.items() if self._is_any(f"{method} {path}") else ():
            if found := re.fullmatch(route, f"{method} {path}"):
                return _checked(handler, asked._replace(id=found.groupdict().get("id", "")))
        return None

    def assign(self, prompt: Prompt, queued: Queued | None) -> None:
        """Note the tier that serves a request, for its bill. Some of those for flex are refused."""
        if queued:
            prompt.request.tier = queued.tier
            prompt.surcharges.append(queued.surcharge)
        elif prompt.request.body.get("service_tier") == "flex":
            prompt.request.tier = "flex"
            if self.queue.random.random() < self.queue.tiers.flex_refusal_rate:
                raise Rejection("Resource Unavailable", 429, code="resource_unavailable")


def _checked(handler: Callable[[Asked], Response], asked: Asked) -> Response:
    if not (asked.headers.get("authorization", "").partition(" ")[2] or asked.headers.get("x-api-key")):
        raise Rejection("An API key is required. The simulator accepts any.", 401)
    try:
        return handler(asked)
    except KeyError as missing:
        raise Rejection(f"{missing.args[0]}: Field required") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise Rejection(f"The request body is not valid: {error}") from None


def _is_background(raw: bytes) -> bool:
    with suppress(ValueError, AttributeError):
        return b'"background"' in raw and json.loads(raw).get("background") is True
    return False
