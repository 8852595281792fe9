"""A conversation, as a log that only grows."""

from symloop.session.records import (
    Compaction,
    Epoch,
    Paused,
    Record,
    Revised,
    RunBegan,
    Step,
    Withdrawn,
    decode,
    encode,
)
from symloop.session.state import Session

__all__ = [
    "Compaction",
    "Epoch",
    "Paused",
    "Record",
    "Revised",
    "RunBegan",
    "Session",
    "Step",
    "Withdrawn",
    "decode",
    "encode",
]
