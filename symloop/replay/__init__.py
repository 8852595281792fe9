"""What recorded traffic would have cost under each strategy."""

from symloop.replay.engine import Bill, Replay, replay
from symloop.replay.trace import Conversation, Step, TraceError, read_traces

__all__ = ["Bill", "Conversation", "Replay", "Step", "TraceError", "read_traces", "replay"]
