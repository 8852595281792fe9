"""OpenTelemetry spans in the GenAI conventions, made from the event stream. Needs `symloop[otel]`.

A run, a model call and a tool call each start and finish in one task. Their span is that task's current one
meanwhile, so sub-agents and the application's own spans nest by themselves. Whatever a task leaves open ends with it.
"""

from __future__ import annotations

import asyncio
import re
from contextvars import ContextVar, Token
from decimal import Decimal
from typing import Any, NamedTuple

from symloop import events
from symloop.errors import ConfigError, SymloopError
from symloop.messages import to_json
from symloop.tools import to_result
from symloop.usage import Usage

try:
    from opentelemetry import context, trace
except ImportError as error:
    raise ConfigError("Tracing needs opentelemetry-api. Run `pip install 'symloop[otel]'`.") from error

MAX_CONTENT_CHARS = 10_000

Attributes = dict[str, Any]

_PROVIDER_NAMES = {"bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai", "openai-chat": "openai"}


class _Open(NamedTuple):
    key: tuple[str, ...]
    span: trace.Span
    token: Token[context.Context]


_stacks: dict[asyncio.Task[Any], list[_Open]] = {}
# A sub-agent can have a tracer of its own and inherit its parent's. The first takes each event.
_taken: ContextVar[events.Event | None] = ContextVar("symloop_traced", default=None)


class Tracing:
    """A subscriber: `subscribers=[Tracing()]`. With `content`, spans also hold tool data and the answer."""

    def __init__(self, provider: trace.TracerProvider | None = None, *, content: bool = False) -> None:
        self._tracer = trace.get_tracer("symloop", tracer_provider=provider)
        self._with_content = content

    def __call__(self, event: events.Event) -> None:
        if type(event) in (events.TextDelta, events.ThinkingDelta) or _taken.get() is event:
            return
        _taken.set(event)
        run = (event.run_id,)
        match event:
            case events.RunStarted():
                attributes = {"gen_ai.agent.name": event.agent, "gen_ai.conversation.id": event.session_id}
                self._start(run, "invoke_agent", event.agent, attributes | {"symloop.run.id": event.run_id})
            case events.RunFinished():
                _finish(run, self._run_result(event))
            case events.RunFailed(error=error):
                costs = _costs(error.cost, error.uncertain_cost) if isinstance(error, SymloopError) else {}
                _finish(run, costs, type(error).__name__)
            case events.CallStarted():
                self._start((*run, "call", event.hold_id), "chat", event.model, _request(event))
            case events.CallFinished():
                _finish((*run, "call", event.hold_id), _response(event))
            case events.CallFailed():
                failure = {"http.response.status_code": event.status, **_costs(Decimal(0), event.uncertain.usd)}
                _finish((*run, "call", event.hold_id), failure, event.kind)
            case events.ToolStarted(call=call):
                name = _identifier(call.name)
                attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": _identifier(call.id)}
                arguments = {"gen_ai.tool.call.arguments": self._content(call.arguments_json)}
                self._start((*run, "tool", call.id), "execute_tool", name, attributes | arguments)
            case events.ToolFinished(result=result):
                kind = type(event.exception).__name__ if event.exception else "ToolError" if result.is_error else None
                _finish((*run, "tool", event.call.id), {"gen_ai.tool.call.result": self._content(result.text)}, kind)
            case _:
                _note(event)

    def _start(self, key: tuple[str, ...], operation: str, subject: str, attributes: Attributes) -> None:
        if (task := asyncio.current_task()) is None:
            return
        span = self._tracer.start_span(
            f"{operation} {subject}",
            kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            attributes=_known({"gen_ai.operation.name": operation, **attributes}),
        )
        if task not in _stacks:
            _stacks[task] = []
            task.add_done_callback(_end_with_task)
        _stacks[task].append(_Open(key, span, context.attach(trace.set_span_in_context(span))))

    def _run_result(self, event: events.RunFinished) -> Attributes:
        result = event.result
        attributes = {"symloop.outcome": result.outcome.value, "symloop.steps": result.steps}
        if self._with_content and result.output is not None:
            parts = [{"type": "text", "content": self._content(result.output)}]
            message = {"role": "assistant", "parts": parts, "finish_reason": result.outcome.value}
            attributes["gen_ai.output.messages"] = to_json([message])
        return attributes | _counts(result.usage) | _costs(result.cost, result.uncertain_cost)

    def _content(self, value: object) -> str | None:
        return to_result("", value, MAX_CONTENT_CHARS).text if self._with_content else None


def _finish(key: tuple[str, ...], attributes: Attributes, error_type: str | None = None) -> None:
    task = asyncio.current_task()
    if task is None or not any(each.key == key for each in _stacks.get(task, ())):
        return
    stack = _stacks[task]
    while (top := stack.pop()).key != key:  # A call whose settlement failed has no event of its own.
        context.detach(top.token)
        _end(top.span, {}, error_type)
    context.detach(top.token)
    _end(top.span, attributes, error_type)
    if not stack:
        del _stacks[task]
        task.remove_done_callback(_end_with_task)


def _end_with_task(task: asyncio.Task[Any]) -> None:
    for each in reversed(_stacks.pop(task, [])):
        _end(each.span, {}, "CancelledError" if task.cancelled() else "_OTHER")


def _end(span: trace.Span, attributes: Attributes, error_type: str | None) -> None:
    span.set_attributes(_known({**attributes, "error.type": error_type}))
    if error_type:  # With no description: an error's text may quote the prompt.
        span.set_status(trace.StatusCode.ERROR)
    span.end()


def _request(event: events.CallStarted) -> Attributes:
    return {
        "gen_ai.provider.name": _PROVIDER_NAMES.get(event.provider, event.provider),
        "gen_ai.request.model": event.model,
        "gen_ai.request.max_tokens": event.max_output_tokens,
        "symloop.purpose": event.purpose,
        "symloop.hold.id": event.hold_id,
        "symloop.cache.markers": len(event.markers),
    }


def _response(event: events.CallFinished) -> Attributes:
    attributes: Attributes = {
        "gen_ai.response.finish_reasons": [event.stop.value],
        "gen_ai.response.id": event.response_id and _identifier(event.response_id),
        "gen_ai.response.model": event.response_model and _identifier(event.response_model),
    }
    if event.usage is None:
        return attributes | _costs(Decimal(0), event.charged.usd)
    return attributes | _counts(event.usage) | _costs(event.charged.usd, event.unconfirmed.usd)


def _counts(usage: Usage) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        # OpenTelemetry's own package has the first of these names, and Anthropic's SDK the second.
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
    }


def _costs(settled: Decimal | None, uncertain: Decimal | None) -> Attributes:
    return {"symloop.cost.usd": settled, "symloop.cost.uncertain_usd": uncertain or None}


def _note(event: events.Event) -> None:
    attributes: Attributes
    match event:
        case events.CacheMissed(miss=miss):
            name, attributes = "cache_missed", {"cause": miss.cause.value, "tokens": miss.tokens, "usd": miss.cost}
        case events.CacheNotice():
            name, attributes = "cache_notice", {"code": event.code}
        case events.EpochStarted():
            name, attributes = "epoch_started", {"reason": event.reason, "usd": event.cost}
        case events.BudgetWarning():
            name, attributes = "budget_warning", {"used": event.balance.used}
        case events.HoldExceeded():
            name, attributes = "hold_exceeded", {"held_usd": event.held.usd, "charged_usd": event.charged.usd}
        case _:
            return
    # After the run's end, a keep-alive finds a span that no longer records.
    if (span := trace.get_current_span()).is_recording():
        span.add_event(f"symloop.{name}", _known(attributes))


def _identifier(text: str) -> str:
    """A call's name and id are the model's text, and so could be anything."""
    return text if re.fullmatch(r"[A-Za-z0-9_.:-]{1,64}", text) else "invalid"


def _known(attributes: Attributes) -> Attributes:
    """What is unknown is left out, never zero."""
    return {
        name: float(value) if isinstance(value, Decimal) else value
        for name, value in attributes.items()
        if value is not None
    }
