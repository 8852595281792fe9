"""A conversation, as a log that only grows."""

from symloop.session.encoding import decode, encode
from symloop.session.records import (
    TRIM,
    Compaction,
    Edited,
    Epoch,
    Finished,
    HeadChanged,
    PackedHead,
    Paused,
    Queued,
    Record,
    Replacement,
    Revised,
    RunBegan,
    Step,
    Unsent,
    Withdrawn,
)
from symloop.session.state import GENERATED, Approval, Session, generated_id
from symloop.session.visible import VisibleMessages

__all__ = [
    "GENERATED",
    "TRIM",
    "Approval",
    "Compaction",
    "Edited",
    "Epoch",
    "Finished",
    "HeadChanged",
    "PackedHead",
    "Paused",
    "Queued",
    "Record",
    "Replacement",
    "Revised",
    "RunBegan",
    "Session",
    "Step",
    "Unsent",
    "VisibleMessages",
    "Withdrawn",
    "decode",
    "encode",
    "generated_id",
]
