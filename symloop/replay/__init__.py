"""What recorded traffic would have cost under each strategy."""

from symloop.replay.billing import Bill, Replay, replay
from symloop.replay.report import html_report
from symloop.replay.trace import Conversation, Step, TraceError, read_traces

__all__ = ["Bill", "Conversation", "Replay", "Step", "TraceError", "html_report", "read_traces", "replay"]
