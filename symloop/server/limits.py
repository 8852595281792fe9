"""What one request, and one user's requests together, may take of the server's memory and time."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from symloop.server.problems import Problem

MAX_PROMPT_BYTES = 32 * 2**20
MAX_OTHER_BYTES = 2**20
MAX_MESSAGES = 10_000
MAX_BLOCKS = 20_000
"""Pieces of content in a request: texts, images, tool calls and tool results."""
MAX_TOOLS = 2_000
MAX_JSON_VALUES = 300_000

MAX_IN_FLIGHT_BYTES = 256 * 2**20
MAX_IN_FLIGHT_BYTES_PER_USER = 64 * 2**20
REQUEST_OVERHEAD_BYTES = 64 * 2**10
"""What a request counts as beside its body, so that many small requests are bounded too."""

UPLOAD_TIMEOUT_S = 300.0
STALLED_CLIENT_S = 30.0
"""A client that takes none of its response for this long is cut off."""

_MOST_QUOTES_PER_VALUE = 4
_COLLECT_AFTER_FAILED_BYTES = 16 * 2**20


def check_count(count: int, limit: int, what: str) -> None:
    """Raise a 413 if a request has more of something than it may."""
    if count > limit:
        raise Problem(413, f"The request has {count:,} {what}, and the limit is {limit:,}. Send fewer.")


def check_json_values(body: bytes) -> None:
    """Refuse JSON that is made of very many small values, without parsing it.

    Parsed, such a body takes up to fifty times its size in memory, and nothing else runs meanwhile.
    """
    if _punctuation(body) <= MAX_JSON_VALUES:
        return
    # Punctuation inside strings does not count. Without the escapes, every second quote opens a string.
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    has_too_many_strings = plain.count(b'"') > _MOST_QUOTES_PER_VALUE * MAX_JSON_VALUES
    if has_too_many_strings or _punctuation(b"".join(plain.split(b'"')[::2])) > MAX_JSON_VALUES:
        raise Problem(
            413,
            f"The body has over {MAX_JSON_VALUES:,} JSON values. "
            f"Send fewer: the limit is {MAX_MESSAGES:,} messages, with {MAX_BLOCKS:,} blocks of content in all.",
        )


def _punctuation(json: bytes) -> int:
    """The number of commas and opening brackets, of which every value in a list or an object follows one."""
    return sum(map(json.count, b",[{"))


class InFlight:
    """The bytes of the requests that are being served, counted for each user and in all."""

    def __init__(self) -> None:
        self._by_user = Counter[str]()
        self._total = self._failed_bytes = 0

    @contextmanager
    def request(self, user: str) -> Iterator[Callable[[int], None]]:
        """Count a request until the block ends. Gives a function that adds bytes to it, or refuses them."""
        counted = 0

        def add(size: int) -> None:
            nonlocal counted
            if self._by_user[user] + size > MAX_IN_FLIGHT_BYTES_PER_USER:
                message = f"Your requests in progress are over {MAX_IN_FLIGHT_BYTES_PER_USER >> 20} MiB together."
                raise Problem(429, f"{message} Wait for one to end.", retry=True, retry_after_s=1)
            if self._total + size > MAX_IN_FLIGHT_BYTES:
                raise Problem(503, "The server is busy with other requests. Try again.", retry=True, retry_after_s=1)
            counted += size
            self._by_user[user] += size
            self._total += size

        add(REQUEST_OVERHEAD_BYTES)
        try:
            yield add
        except BaseException:
            self._note_failure(counted)
            raise
        finally:
            self._total -= counted
            self._by_user[user] -= counted
            if not self._by_user[user]:
                del self._by_user[user]

    def _note_failure(self, size: int) -> None:
        """An error's traceback can keep its request in a reference cycle, which only the garbage collector frees.

        That runs after a number of objects and not of bytes, so gigabytes of large requests could pile up before it.
        """
        self._failed_bytes += size
        if self._failed_bytes > _COLLECT_AFTER_FAILED_BYTES:
            self._failed_bytes = 0
            gc.collect()
