"""Errors as a client may see them."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from symloop.budget import Exhausted
from symloop.errors import ConfigError, PlacementError, ProviderError, SessionError, StoreError
from symloop.logs import log
from symloop.money import Amount
from symloop.server.dollars import usd_text

Shape = TypeVar("Shape", bound=BaseModel)


class Problem(Exception):
    """An error response: its HTTP status, its message, and whether the client should try again."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        retry: bool = False,
        retry_after_s: float | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry = retry
        self.retry_after_s = retry_after_s
        self.details = details
        """The facts of the message as JSON values, for a program to read."""

    @property
    def fields(self) -> dict[str, Any]:
        """What both protocols' error objects have."""
        return {"message": str(self)} | ({"details": self.details} if self.details else {})

    @property
    def headers(self) -> dict[str, str]:
        """The response headers that go with the error."""
        headers = {"x-should-retry": "true" if self.retry else "false"}  # Both SDKs obey this.
        if self.retry and self.retry_after_s is not None:
            headers["retry-after"] = str(math.ceil(self.retry_after_s))
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        return headers


def as_problem(error: Exception) -> Problem:
    """The response for any exception. Details that a client must not see go to the log."""
    match error:
        case Problem():
            return error
        case ConfigError() | PlacementError():
            return Problem(400, str(error))
        case SessionError():
            return Problem(409, str(error))
        case ProviderError():
            log("warning", "provider_failed", kind=error.kind, status=error.status)
            return _from_provider(error)
        case StoreError():
            log("warning", "store_failed", error=str(error))
            return Problem(503, "The server cannot reach its store.", retry=True)
    # Without the error's text, which may quote a prompt.
    where = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    log("warning", "request_failed", error=type(error).__name__, where=where)
    return Problem(500, "The server failed. Its log says why.")


def budget_problem(refusal: Exhausted | None) -> Problem:
    """A 402 that says which budget refused a call, what is left, what the call needed and when the budget resets."""
    if refusal is None:  # The last answer that the budget had room for was not usable.
        return Problem(402, "A budget is spent. Wait for its next period, or ask the admin to raise it.")
    balance = refusal.balance

    def in_limited_units(amount: Amount) -> dict[str, Any]:
        return {
            "usd": None if balance.limit_pico is None else usd_text(amount.pico),
            "tokens": None if balance.limit_tokens is None else amount.tokens,
        }

    details = {
        "budget": balance.parts.name or balance.label,
        "per": balance.parts.per,
        "left": in_limited_units(refusal.left),
        "needed": in_limited_units(refusal.needed),
        "resets_at": refusal.resets_at,
    }
    return Problem(402, f"A budget is spent. {refusal} The admin can raise it.", details=details)


def parse_body(shape: type[Shape], body: bytes) -> Shape:
    """Validate a JSON body. Routes call this themselves, since FastAPI would read a body before authenticating."""
    try:
        return shape.model_validate_json(body)
    except ValidationError as error:
        raise invalid_fields(error.errors()) from None


def invalid_fields(errors: Iterable[Mapping[str, Any]]) -> Problem:
    """Pydantic's complaints, without the values, which may be prompts."""
    complaints = [f"{'.'.join(map(str, error['loc'])) or 'body'}: {error['msg']}" for error in errors]
    return Problem(400, "; ".join(complaints[:5]))


def _from_provider(error: ProviderError) -> Problem:
    # The client gets only the kind of error, since the provider's message may mention our key or our account.
    if error.blames_request:
        guess = "It may be too long, or have a schema or a file that the model cannot take."
        return Problem(400, f"The model's provider rejected the request ({error.kind}). {guess}")
    status = 503 if error.retryable and error.status in (429, 503, 529) else 502
    message = f"The model's provider failed ({error.kind})."
    return Problem(status, message, retry=error.retryable, retry_after_s=error.retry_after_s)
