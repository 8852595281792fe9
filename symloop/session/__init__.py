"""A conversation, as a log that only grows."""

from symloop.session.encoding import decode, encode
from symloop.session.records import (
    Compaction,
    Edited,
    Epoch,
    Paused,
    Record,
    Replacement,
    Revised,
    RunBegan,
    Step,
    Withdrawn,
)
from symloop.session.state import Approval, Session
from symloop.session.visible import VisibleMessages

__all__ = [
    "Approval",
    "Compaction",
    "Edited",
    "Epoch",
    "Paused",
    "Record",
    "Replacement",
    "Revised",
    "RunBegan",
    "Session",
    "Step",
    "VisibleMessages",
    "Withdrawn",
    "decode",
    "encode",
]
