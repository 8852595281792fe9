"""Runs that outlive their worker, on Temporal. Needs `symloop[temporal]`."""

from symloop.errors import ConfigError

try:
    import temporalio  # noqa: F401
except ImportError as error:
    raise ConfigError("Durable runs need temporalio. Run `pip install 'symloop[temporal]'`.") from error

from symloop.temporal.client import DurableAgent, DurableResult, DurableRun

__all__ = ["DurableAgent", "DurableResult", "DurableRun"]
