"""HTTP as the simulator sees it, whichever transport carries it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]

MAX_BODY_BYTES = 32 * 2**20

compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def fingerprint(*values: object) -> str:
    """The same in every process, so that a saved conversation is still valid on a new simulator."""
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=12).hexdigest()


class Rejection(Exception):
    """The provider answers with an error, and does no work."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        code: str | None = None,
        retry_after_s: float | None = None,
        details: Json | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.details = details or {}
        self.retry_after_s = retry_after_s


@dataclass(slots=True)
class Response:
    """An HTTP response, and how its delivery ends."""

    chunks: Sequence[bytes]
    status: int = 200
    content_type: str = "application/json"
    ending: Literal["complete", "dropped", "stalled", "unanswered"] = "complete"
    """What follows the chunks. An unanswered request does not even get the headers."""
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, document: object, status: int = 200) -> Response:
        """A whole JSON response."""
        return cls([json.dumps(document).encode()], status)


Handler = Callable[[str, str, Mapping[str, str], bytes], Awaitable[Response]]
"""Answers a method, a decoded path, headers with names in lower case, and a body."""
