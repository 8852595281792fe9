"""Logs, through structlog. They carry ids, names, counts and amounts; never prompts, tool data or keys."""

from __future__ import annotations

import logging
import sys
from typing import Any, Literal

from symloop import events

Level = Literal["debug", "info", "warning"]

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}
_WARNINGS = (events.HoldExceeded, events.HistoryEdited)
_standard = logging.getLogger("symloop")


def log(level: Level, event: str, **fields: Any) -> None:
    """Log through the application's structlog if it has one, and otherwise to the standard logger `symloop`."""
    if _application_uses_structlog():
        getattr(sys.modules["structlog"].get_logger("symloop"), level)(event, **fields)
    elif _standard.isEnabledFor(_LEVELS[level]):
        # Left to itself structlog prints everything to stdout, which belongs to the application.
        import structlog

        logger = structlog.wrap_logger(_standard, [structlog.processors.KeyValueRenderer(key_order=["event"])])
        getattr(logger, level)(event, **fields)


def is_logged(kind: object) -> bool:
    """Whether an event of this class could reach a log."""
    return _standard.isEnabledFor(logging.INFO) or _application_uses_structlog() or kind in _WARNINGS


def log_event(event: events.Event) -> None:
    """Log the parts of an event that hold no text of a user's or a model's."""
    if is_logged(type(event)) and (described := _describe(event)):
        level, name, fields = described
        log(level, name, run_id=event.run_id, **fields)


def _application_uses_structlog() -> bool:
    is_configured = getattr(sys.modules.get("structlog"), "is_configured", None)
    return bool(is_configured and is_configured())


def _describe(event: events.Event) -> tuple[Level, str, dict[str, Any]] | None:
    match event:
        case events.RunStarted():
            return "debug", "run_started", {"agent": event.agent, "parent_run_id": event.parent_run_id}
        case events.CallFinished():
            counts = event.usage.counts() if event.usage else {}
            call = {"model": event.model, "purpose": event.purpose, "stop": event.stop.value}
            return "info", "call_finished", {**call, "usd": str(event.charged.usd), **counts}
        case events.CallFailed():
            failure = {"model": event.model, "kind": event.kind, "status": event.status}
            return "info", "call_failed", {**failure, "uncertain_usd": str(event.uncertain.usd)}
        case events.ToolFinished():
            # The call's name is the model's text, and so could be anything.
            raised = event.exception and type(event.exception).__name__
            return "debug", "tool_finished", {"is_error": event.result.is_error, "raised": raised}
        case events.CacheNotice():
            return "info", "cache_notice", {"code": event.code}
        case events.CacheMissed():
            return "info", "cache_missed", {"cause": event.miss.cause.value, "tokens": event.miss.tokens}
        case events.HistoryEdited():
            level: Level = "info" if event.reason == "trim" else "warning"
            return level, "history_edited", {"reason": event.reason, "messages": len(event.messages)}
        case events.BudgetWarning():
            return "info", "budget_warning", {"used": round(event.balance.used, 3)}
        case events.HoldExceeded():
            return "warning", "hold_exceeded", {"held": event.held, "charged": event.charged}
        case events.RunFinished():
            return "info", "run_finished", {"outcome": event.result.outcome.value, "usd": str(event.result.cost)}
        case events.RunFailed():
            return "info", "run_failed", {"error": type(event.error).__name__}
    return None
