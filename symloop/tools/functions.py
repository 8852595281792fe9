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
from dataclasses import replace
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Protocol, Self, TypedDict, Unpack, overload

from typing_extensions import ParamSpec, TypeVar

from symloop.errors import ConfigError
from symloop.messages import ToolCall, ToolSpec
from symloop.tools.annotations import parameters_of
from symloop.tools.base import ApprovalRule, Context, Tool
from symloop.tools.builtin import builtin_spec

if TYPE_CHECKING:
    from symloop.tools.schemas import Signature

Parameters = ParamSpec("Parameters", default=...)
Returned = TypeVar("Returned", covariant=True, default=Any)
AfterSelf = ParamSpec("AfterSelf", default=...)
Instance = TypeVar("Instance", default=Any)


class ToolSettings(TypedDict, total=False):
    """The keywords of `tool`. docs/tools.md explains each."""

    name: str
    description: str
    sequential: bool
    approval: ApprovalRule
    idempotent: bool
    timeout_s: float
    cache_control: Mapping[str, str]
    finish_on_cancel: bool
    defer: bool
    strict: bool
    builtin: Mapping[str, Any]


class FunctionTool(Tool, Generic[Parameters, Returned]):
    """A function as a tool. It can still be called directly, with the same signature."""

    def __init__(
        self,
        function: Callable[Parameters, Returned],
        *,
        name: str | None = None,
        description: str | None = None,
        defer: bool = False,
        strict: bool = False,
        builtin: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        inner = function.func if isinstance(function, functools.partial) else function
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{function!r} yields, but a tool must return its result.")
        if defer and settings.get("cache_control"):
            raise ConfigError(f"{function!r} is deferred, and so outside the cached prefix. Remove its cache_control.")
        self._builtin = None if builtin is None else _client_builtin_spec(builtin, name)
        name = self._builtin.name if self._builtin else name
        super().__init__(name or str(getattr(inner, "__name__", type(inner).__name__)), **settings)
        self.function: Callable[..., Any] = function
        self.description = description
        self.defer, self.strict = defer, strict
        self._is_method = False
        self._unbound = self

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = inspect.isfunction(self.function) and "self" in parameters_of(self.function)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: FunctionTool[Concatenate[Instance, AfterSelf], Returned], instance: Instance, owner: type | None = None
    ) -> FunctionTool[AfterSelf, Returned]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not self._is_method:
            return self
        return self.with_function(MethodType(self._unbound.function, instance))

    def with_function(self, function: Callable[..., Any]) -> Self:
        """This tool, described as before, with another function behind it."""
        other = copy.copy(self)
        other.function = function
        return other

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        returned: Returned = self.function(*args, **kwargs)
        return returned

    @functools.cached_property
    def _signature(self) -> Signature:
        if self._unbound is not self:  # Read once for a class, not for each instance.
            return self._unbound._signature
        from symloop.tools.schemas import read_signature

        return read_signature(self.function, self.name, is_method=self._is_method, is_builtin=bool(self._builtin))

    @property
    def spec(self) -> ToolSpec:
        signature = self._signature  # A built-in's function is checked too, though the model never sees its schema.
        if self._builtin:
            return replace(self._builtin, defer=self.defer)
        description = self.description or signature.description
        return ToolSpec(self.name, description, signature.arguments.schema, defer=self.defer, strict=self.strict)

    def arguments_of(self, call: ToolCall) -> dict[str, Any]:
        parsed = self._signature.arguments.parse(call.arguments_json)
        named = {name: getattr(parsed, field) for field, name in self._signature.parameters.items()}
        return {**(parsed.model_extra or {}), **named}

    async def run(self, call: ToolCall, context: Context[Any]) -> object:
        arguments = self.arguments_of(call)
        if self._signature.context_parameter:
            arguments[self._signature.context_parameter] = context
        if inspect.iscoroutinefunction(self.function):
            return await self.function(**arguments)
        value = await _run_in_own_thread(functools.partial(self.function, **arguments))
        return await value if inspect.isawaitable(value) else value


class _ToolDecorator(Protocol):
    def __call__(self, function: Callable[Parameters, Returned], /) -> FunctionTool[Parameters, Returned]: ...


@overload
def tool(
    function: Callable[Parameters, Returned], /, **settings: Unpack[ToolSettings]
) -> FunctionTool[Parameters, Returned]: ...
@overload
def tool(**settings: Unpack[ToolSettings]) -> _ToolDecorator: ...
def tool(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Make a function or method a tool. Its signature gives the schema, and its docstring the descriptions."""
    if function is None:
        return functools.partial(tool, **settings)
    return FunctionTool(function, **settings)


def _client_builtin_spec(definition: Mapping[str, Any], name: str | None) -> ToolSpec:
    spec = builtin_spec(definition)
    if spec.runs_at_provider:
        raise ConfigError(f"The provider runs {definition['type']!r} itself. Put the dict alone in `tools`.")
    if name not in (None, spec.name):
        raise ConfigError(f"name={name!r} cannot rename the built-in tool {spec.name!r}. Remove it.")
    return spec


async def _run_in_own_thread(work: Callable[[], object]) -> object:
    """Run `work` in a new thread. In a pool, a tool that hangs would starve other calls and keep the process alive."""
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
