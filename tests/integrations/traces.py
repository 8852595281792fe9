"""Collects spans with the real OpenTelemetry SDK."""

from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


class Traces(SpanProcessor):
    def __init__(self):
        self.started, self.exporter, self.provider = 0, InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(self)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("application").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.started += 1

    def named(self, start=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(start)]

    def tree(self, parent=None):
        children = [span for span in self.named() if (span.parent and span.parent.span_id) == parent]
        children.sort(key=lambda span: span.start_time)
        return [(span.name, below) if (below := self.tree(span.context.span_id)) else span.name for span in children]

    def errors(self):
        failed = [span for span in self.named() if not span.status.is_ok]
        return [(span.name, span.attributes["error.type"]) for span in failed]

    def text(self):
        return "".join(span.to_json() for span in self.named())
