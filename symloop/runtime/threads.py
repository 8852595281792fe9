"""Carrying the current tool call into threads, so that an agent started there is still charged to its parent.

Python copies context variables into tasks, but not into threads or pools. So, as tracing libraries do, we wrap the
standard library's ways of handing work over. Outside a tool call the wrappers only pass their arguments on.

A budget cannot follow work into another process. There the wrappers leave a mark, and starting an agent is an error.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from symloop.runtime.subagents import CALLER, ON_STARTED_THREAD, Caller, RemoteCaller

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")

# These are slow to import. A pool that a tool imports and starts by itself is covered through its workers' `start`.
_ONLY_IF_IMPORTED = ("concurrent.futures.process", "multiprocessing.pool")

_lock = threading.Lock()
_wrapped_modules: set[str] = set()
_variables: list[ContextVar[Any]] = [ON_STARTED_THREAD]

_Values = dict[ContextVar[Any], Any]


class _CarriedInto:
    """A function that runs with these values of the context variables, on whichever thread takes it."""

    def __init__(self, function: Callable[..., Any], values: _Values) -> None:
        self._function, self._values = function, values

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tokens = [variable.set(value) for variable, value in self._values.items()]
        try:
            return self._function(*args, **kwargs)
        finally:
            for token in tokens:
                token.var.reset(token)

    def __reduce__(self) -> tuple[Any, ...]:
        """Being pickled means going to another process."""
        caller = self._values.get(CALLER)
        return _in_other_process, (
            self._function,
            caller.seen_from_elsewhere() if isinstance(caller, Caller) else caller,
        )


def _in_other_process(function: Callable[..., Any], caller: RemoteCaller | None) -> _CarriedInto:
    return _CarriedInto(function, {CALLER: caller})


def _current_values() -> _Values:
    return {variable: value for variable in _variables if (value := variable.get()) is not None}


def carry_into_threads(variable: ContextVar[Any]) -> None:
    """Have threads and pools take over this variable, whose default must be None. Call it whenever you set it."""
    if variable not in _variables:
        _variables.append(variable)
    for name, wrap in _WRAPPERS.items():
        if name not in _wrapped_modules and (name in sys.modules or name not in _ONLY_IF_IMPORTED):
            module = importlib.import_module(name)
            with _lock:
                if name not in _wrapped_modules:
                    wrap(module)
                    _wrapped_modules.add(name)


def _wrap_start(cls: type[Any]) -> None:
    original = cls.start

    @functools.wraps(original)
    def start(self: Any) -> Any:
        if values := _current_values():
            self.run = _CarriedInto(self.run, values | {ON_STARTED_THREAD: True})
        return original(self)

    cls.start = start


def _wrap_submit(cls: type[Any], name: str) -> None:
    original = getattr(cls, name)

    @functools.wraps(original)
    def submit(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (values := _current_values()):
            return original(self, *args, **kwargs)
        if args:
            args = (_CarriedInto(args[0], values), *args[1:])
        elif "func" in kwargs:
            kwargs["func"] = _CarriedInto(kwargs["func"], values)
        # The pool may start a worker now. That worker will serve other callers too, so it must not inherit this one.
        return _CarriedInto(original, dict.fromkeys(values))(self, *args, **kwargs)

    setattr(cls, name, submit)


def _wrap_pools(module: Any) -> None:
    original = module.Pool.__init__

    @functools.wraps(original)
    def start_workers(self: Any, /, *args: Any, **kwargs: Any) -> None:
        _CarriedInto(original, dict.fromkeys(_current_values()))(self, *args, **kwargs)

    module.Pool.__init__ = start_workers
    for name in _POOL_METHODS:
        _wrap_submit(module.Pool, name)  # `ThreadPool` inherits them.


_WRAPPERS: dict[str, Callable[[Any], None]] = {
    "threading": lambda module: _wrap_start(module.Thread),
    "concurrent.futures.thread": lambda module: _wrap_submit(module.ThreadPoolExecutor, "submit"),
    "concurrent.futures.process": lambda module: _wrap_submit(module.ProcessPoolExecutor, "submit"),
    "multiprocessing.process": lambda module: _wrap_start(module.BaseProcess),
    "multiprocessing.pool": _wrap_pools,
}
