"""What symloop raises. Reaching a limit is not here: that is an outcome."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any, NamedTuple, get_args

from symloop.errors.table import ErrorCause as ErrorCause
from symloop.errors.table import ErrorRow, RejectedKind, row_for, user_rows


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


class Rejected(NamedTuple):
    """The part of a conversation that a provider would not take. Where it names no place, only `kind` is known."""

    kind: RejectedKind
    paths: tuple[str, ...] = ()
    """The places in the request's body, in the provider's words, such as "messages.2.content.0"."""
    call_ids: tuple[str, ...] = ()
    """The ids of the tool calls, or of the results, at those places."""
    media_sha256: tuple[str, ...] = ()
    """The SHA-256, in hex, of each image or PDF at those places."""


class ProviderError(SymloopError):
    """A model call that failed.

    `cause` says what is at fault, and `rejected` which part of the conversation, when that is the cause.
    `kind` is a short label that is safe to log; the message is the provider's and may quote the prompt.
    `maybe_billed` is false only when the provider certainly did no paid work.
    `ended_by_provider` is true when the provider itself ended a reply with this error, and so stopped writing.

    Without a `cause`, the error table is asked what the status, the kind and the message mean.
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
        cause: ErrorCause | None = None,
        rejected: Rejected | None = None,
        ended_by_provider: bool = False,
    ) -> None:
        super().__init__(message)
        if cause is None and status is not None:
            row = row_for(status, (kind,), message)
            cause, rejected = row.cause, rejected or (Rejected(row.rejected) if row.rejected else None)
        self.cause = ErrorCause(cause or (ErrorCause.PASSING if retryable else ErrorCause.ACCOUNT))
        self.rejected = rejected
        self.kind = kind
        self.status = status
        self.retryable = retryable
        self.retry_after_s = retry_after_s
        self.maybe_billed = maybe_billed
        self.ended_by_provider = ended_by_provider

    @property
    def blames_request(self) -> bool:
        """Whether the provider rejected what was asked, so that sending the same again would not help."""
        return self.cause in (ErrorCause.OVERFLOW, ErrorCause.HISTORY, ErrorCause.REQUEST)


class ToolError(Exception):
    """Raise this in a tool to tell the model what went wrong. Its text becomes the tool's result."""


def register_error(
    cause: ErrorCause | str,
    *,
    message: str | None = None,
    code: str | None = None,
    status: int | None = None,
    rejected: RejectedKind | None = None,
) -> None:
    """Say what a provider's error means. This comes before the built-in table and before earlier calls.

    An error must meet each condition that is given: `message` is a regular expression that is found in it in any
    case, `code` is its type or code, and `status` is its HTTP status. The cause "history" also needs `rejected`.
    """
    if cause not in list(ErrorCause):
        raise ConfigError(f"cause={cause!r} is not one of {', '.join(ErrorCause)}.")
    if not (message or code or status):
        raise ConfigError("register_error would match every error. Give it message=, code= or status=.")
    kinds = get_args(RejectedKind)
    if rejected not in (kinds if cause == ErrorCause.HISTORY else (None,)):
        raise ConfigError(f'rejected={rejected!r}: the cause "history", and no other, needs one of {", ".join(kinds)}.')
    if status is not None and type(status) is not int:
        raise ConfigError(f"status={status!r} must be one HTTP status, such as 400.")
    try:
        re.compile(message or "")
    except (re.error, TypeError) as error:
        raise ConfigError(f"message={message!r} is not a regular expression: {error}. Try re.escape().") from None
    codes, statuses = (str(code),) if code else (), (status,) if status else ()
    user_rows.insert(0, ErrorRow(ErrorCause(cause), codes, message or "", statuses=statuses, rejected=rejected))
