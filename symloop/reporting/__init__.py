"""Delivering events: to the logs, to subscribers, and to whoever reads a stream."""

from symloop.reporting.reporter import Reporter, Subscriber, notify
from symloop.reporting.stream import StreamReader, stream_of

__all__ = ["Reporter", "StreamReader", "Subscriber", "notify", "stream_of"]
