"""A conversation, as a log that only grows."""

from symloop.session.encoding import decode, encode
from symloop.session.records import (
    Compaction,
    Epoch,
    Paused,
    Record,
    Revised,
    RunBegan,
    Step,
    Withdrawn,
)
from symloop.session.state import Approval, Session

__all__ = [
    "Approval",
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
