"""Reading a function's annotations, some of which may name types that are imported only under `TYPE_CHECKING`."""

from __future__ import annotations

import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from symloop.tools.base import Context

_OUR_NAMES = {"Context": Context, "symloop": SimpleNamespace(Context=Context)}


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """A function's parameters. From Python 3.14, reading them would otherwise evaluate every annotation."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    return inspect.signature(function).parameters


class _AnyAttribute(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *arguments: object, **keywords: object) -> type:
        return cls

    def __getitem__(cls, arguments: object) -> type:
        return cls


class _Undefined(metaclass=_AnyAttribute):
    """Stands in an annotation for a type or a module that is imported only under `TYPE_CHECKING`."""


def read_annotation(function: Any, parameter: str) -> tuple[Any, list[str]]:
    """One parameter's type, and the names in it that do not exist at run time.

    Parameters are read one by one, since most annotations, such as the return type, are no part of the schema.
    """
    if (declared := parameters_of(function).get(parameter)) is None:
        return Any, []
    annotation = Any if declared.annotation is declared.empty else declared.annotation
    holder = SimpleNamespace(__annotations__={parameter: annotation})
    module_names = getattr(inspect.unwrap(function), "__globals__", {})
    stand_ins: dict[str, Any] = {}
    while True:
        try:
            hints = typing.get_type_hints(holder, module_names, stand_ins, include_extras=True)
        except NameError as error:
            if not error.name or error.name in stand_ins:
                return Any, [str(error.name)]
            stand_ins[error.name] = _OUR_NAMES.get(error.name, _Undefined)
        else:
            return hints[parameter], list(stand_ins)


def mentions_context(hint: object) -> bool:
    """Look inside `| None` and `Annotated` too: a `Context` left in the schema would let the model choose the user."""
    return (typing.get_origin(hint) or hint) is Context or any(map(mentions_context, typing.get_args(hint)))
