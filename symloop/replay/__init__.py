"""What recorded traffic would have cost under each strategy."""

from symloop.replay.billing import replay
from symloop.replay.bills import Bill, Replay
from symloop.replay.files import read_traffic
from symloop.replay.report import html_report
from symloop.replay.trace import Conversation, Step, TraceError, read_traces

__all__ = [
    "Bill",
    "Conversation",
    "Replay",
    "Step",
    "TraceError",
    "html_report",
    "read_traces",
    "read_traffic",
    "replay",
]
