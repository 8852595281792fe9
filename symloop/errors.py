"""What symloop raises. Reaching a limit is not here: that is an outcome."""

from __future__ import annotations

from decimal import Decimal
from typing import Any


class SymloopError(Exception):
    """The base of our errors. One that ends a run carries the session and what the run had cost."""

    session: Any = None
    """The run's `Session`, if any. The type is not named, because sessions themselves raise these errors."""
    cost: Decimal | None = None
    uncertain_cost: Decimal | None = None


class ConfigError(SymloopError, ValueError):
    """A setting or argument that cannot work."""


class PlacementError(SymloopError, ValueError):
    """Cache markers that the provider would reject."""


class UsageError(SymloopError, ValueError):
    """Token counts that cannot be true."""


class StoreError(SymloopError):
    """The store cannot be opened, read or written."""


class SessionError(SymloopError):
    """A session that is missing, busy, or not in the state that the call needs."""


class ProviderError(SymloopError):
    """A model call that failed.

    `kind` is a short label that is safe to log; the message is the provider's and may quote the prompt.
    `maybe_billed` is false only when the provider certainly did no paid work.
    """

    def __init__(
        self,
        message: str,
        *,
        kind: str = "error",
        status: int | None = None,
        retryable: bool = False,
        retry_after_s: float | None = None,
        maybe_billed: bool = True,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.retryable = retryable
        self.retry_after_s = retry_after_s
        self.maybe_billed = maybe_billed

    @property
    def blames_request(self) -> bool:
        """Whether the provider rejected what was asked, so that asking again, or elsewhere, would not help."""
        return self.status in (400, 413, 422)


class ToolError(Exception):
    """Raise this in a tool to tell the model what went wrong. Its text becomes the tool's result."""
