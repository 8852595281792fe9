"""Messages that a person sends to a run while it is under way."""

from __future__ import annotations

import threading

from symloop.errors import SessionError
from symloop.messages import Message

MAX_WAITING = 100


class Inbox:
    """It is open only while a run is there to read it, so no message is taken and then lost. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[Message] | None = None

    def open(self) -> None:
        """Start taking messages."""
        self._waiting = []

    def put(self, message: Message) -> bool:
        """Add a message, and say whether a run will get it."""
        with self._lock:
            if self._waiting is None:
                return False
            if len(self._waiting) >= MAX_WAITING:
                raise SessionError(f"{MAX_WAITING} messages already wait for the run's next step. Send more later.")
            self._waiting.append(message)
            return True

    def take(self, *, close: bool = False) -> list[Message]:
        """The messages that wait, oldest first."""
        with self._lock:
            waiting = self._waiting
            self._waiting = None if close or waiting is None else []
            return waiting or []

    def close_if_empty(self) -> bool:
        """Take no more messages, unless some wait. Returns whether it is closed."""
        with self._lock:
            self._waiting = self._waiting or None
            return self._waiting is None
