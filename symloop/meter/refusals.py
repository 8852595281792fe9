"""The meter's own answers, for requests that it does not send.

They are HTTP responses, since an SDK would retry an exception from its transport and then hide its message.
"""

from __future__ import annotations

import httpx2

from symloop.budget import Exhausted
from symloop.errors import ConfigError, PlacementError, StoreError
from symloop.messages import json_bytes

_TYPES = {400: "invalid_request_error", 402: "billing_error", 404: "not_found_error"}


class Refusal(Exception):
    """A request that is not sent. It has cost nothing."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: Refusal | Exhausted | ConfigError | PlacementError | StoreError, *, has_budget: bool) -> Refusal:
        """The refusal for an error that came before the request was sent."""
        match error:
            case Refusal():
                return error
            case Exhausted():
                return cls(402, "budget_exhausted", str(error))
            case StoreError():
                return cls(503, "store_unavailable", "symloop cannot reach its store, so the request was not sent.")
        return cls(402 if has_budget and isinstance(error, ConfigError) else 400, "cannot_be_metered", str(error))

    def response(self) -> httpx2.Response:
        """A response that the clients of all three APIs can read. Only a 503 asks them to try again."""
        error = {"type": _TYPES.get(self.status, "api_error"), "message": str(self), "code": self.code}
        body = {"type": "error", "error": {**error, "details": {"error_code": self.code}}}
        headers = {"content-type": "application/json", "x-should-retry": str(self.status == 503).lower()}
        return httpx2.Response(self.status, headers=headers, content=json_bytes(body))


def unbounded(what: str, way_out: str) -> Refusal:
    """The refusal of a paid request whose cost nothing limits."""
    message = f"symloop cannot bound the cost of {what}, so under a budget it is not sent. {way_out}"
    return Refusal(402, "cannot_be_metered", message)


def send_whole_history() -> Refusal:
    """The answer with which Claude itself declines a thread. The SDK's tool runner then sends whole histories."""
    message = "symloop cannot meter and cache this thread. Send the whole conversation, without `thread`."
    return Refusal(400, "thread_unsupported_request", message)
