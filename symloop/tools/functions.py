"""Tools made from functions and methods."""

from __future__ import annotations

import asyncio
import contextvars
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from types import MethodType
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack, overload

from symloop.errors import ConfigError
from symloop.messages import ToolCall, ToolSpec
from symloop.tools.base import Context, Tool

if TYPE_CHECKING:
    from symloop.tools.schemas import Signature

Function = Callable[..., Any]


class ToolSettings(TypedDict, total=False):
    name: str
    description: str
    sequential: bool
    approval: bool | Callable[[dict[str, Any]], bool]
    idempotent: bool
    timeout_s: float
    cache_control: Mapping[str, str]


class FunctionTool(Tool):
    """A function as a tool. It can still be called directly."""

    def __init__(
        self, function: Function, *, name: str | None = None, description: str | None = None, **settings: Any
    ) -> None:
        inner = function.func if isinstance(function, functools.partial) else function
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{function!r} yields, but a tool must return its result.")
        super().__init__(name or str(getattr(inner, "__name__", type(inner).__name__)), **settings)
        self.function = function
        self.description = description
        self._is_method = False
        self._unbound = self

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = inspect.isfunction(self.function) and "self" in inspect.signature(self.function).parameters

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None or not self._is_method:
            return self
        return self.with_function(MethodType(self._unbound.function, instance))

    def with_function(self, function: Function) -> Self:
        """This tool, described as before, with another function behind it."""
        other = copy.copy(self)
        other.function = function
        return other

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @functools.cached_property
    def _signature(self) -> Signature:
        if self._unbound is not self:  # Read once for a class, not for each instance.
            return self._unbound._signature
        from symloop.tools.schemas import read_signature

        return read_signature(self.function, self.name, is_method=self._is_method)

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description or self._signature.description, self._signature.shape.schema)

    def arguments_of(self, call: ToolCall) -> dict[str, Any]:
        parsed = self._signature.shape.parse(call.arguments_json)
        return {name: getattr(parsed, field) for field, name in self._signature.parameters.items()}

    async def run(self, call: ToolCall, context: Context[Any]) -> object:
        arguments = self.arguments_of(call)
        if self._signature.context_parameter:
            arguments[self._signature.context_parameter] = context
        if inspect.iscoroutinefunction(self.function):
            return await self.function(**arguments)
        value = await _in_thread(functools.partial(self.function, **arguments))
        return await value if inspect.isawaitable(value) else value


@overload
def tool(function: Function, /, **settings: Unpack[ToolSettings]) -> FunctionTool: ...
@overload
def tool(**settings: Unpack[ToolSettings]) -> Callable[[Function], FunctionTool]: ...
def tool(function: Function | None = None, /, **settings: Any) -> Any:
    """Make a function or method a tool. Its signature gives the schema, and its docstring the descriptions."""
    if function is None:
        return functools.partial(tool, **settings)
    return FunctionTool(function, **settings)


async def _in_thread(work: Callable[[], object]) -> object:
    """Not a pool: a tool that hangs must neither starve other calls nor keep the process alive."""
    done: Future[object] = Future()

    def target() -> None:
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(work())
            except StopIteration as error:  # An asyncio future cannot carry it, and would never finish.
                done.set_exception(RuntimeError(f"The tool raised {error!r}."))
            except BaseException as error:
                done.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(target,), name="symloop-tool", daemon=True).start()
    return await asyncio.wrap_future(done)
