"""Counters for Prometheus. Their labels come from the server's own settings, never from a user."""

from __future__ import annotations

from contextvars import ContextVar

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from symloop import events
from symloop.server.activity import Activity

_LABELS = ("provider", "model")
_LATENCY_BUCKETS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_TOKENS = {
    "input_tokens": "Prompt tokens, cache reads and writes included.",
    "output_tokens": "Output tokens, thinking included.",
    "cache_read_tokens": "Prompt tokens read from the cache.",
    "cache_write_tokens": "Prompt tokens written to the cache.",
}
# A CacheMissed event has no model. It comes right after its call's event, in the same task, so we use that one's.
_last_call: ContextVar[tuple[str, str]] = ContextVar("symloop_last_call")


class Metrics:
    """Counts the events of every run that the server makes."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, (*_LABELS, *labels), "symloop", registry=registry)

        self._tokens = {name: counter(name, meaning) for name, meaning in _TOKENS.items()}
        self._cost = counter("cost_usd", "Settled cost.")
        self._uncertain = counter("uncertain_cost_usd", "Charged for calls whose bill is unknown.")
        self._misses = counter("cache_misses", "Calls that read less than the last one left.", "cause")
        self._failures = counter("call_failures", "Attempts at a model call that failed.")
        self._latency = Histogram(
            "symloop_call_duration_seconds", "Model calls.", _LABELS, buckets=_LATENCY_BUCKETS_S, registry=registry
        )

    def observe(self, event: events.Event) -> None:
        """Count one event, here and in the hourly activity."""
        match event:
            case events.CallFinished():
                self._count(event)
                self._activity.add_call(event)
            case events.CallFailed():
                self._failures.labels(event.provider, event.model).inc()
                self._uncertain.labels(event.provider, event.model).inc(float(event.uncertain.usd or 0))
            case events.CacheMissed():
                self._misses.labels(*_last_call.get(), event.miss.cause.value).inc()
                self._activity.add_miss(event.miss)

    def exposition(self) -> bytes:
        """The counters in Prometheus's text format."""
        return generate_latest(self._registry)

    def _count(self, call: events.CallFinished) -> None:
        labels = call.provider, call.model
        _last_call.set(labels)
        self._latency.labels(*labels).observe(call.duration_s)
        if call.charged.usd is not None:
            (self._cost if call.usage else self._uncertain).labels(*labels).inc(float(call.charged.usd))
        self._uncertain.labels(*labels).inc(float(call.unconfirmed.usd or 0))
        for name, counter in self._tokens.items():
            if (tokens := getattr(call.usage, name, None)) is not None:
                counter.labels(*labels).inc(tokens)
