"""JSON schemas and validation messages, through pydantic. Slow to import, so it is loaded on first use."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from symloop.errors import ConfigError, ToolError
from symloop.tools.base import Context

MAX_PROBLEMS_SHOWN = 10


class _SchemaWithoutTitles(GenerateJsonSchema):
    """Titles repeat the names, and are paid for on every request."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class TypeSchema:
    """A Python type, as a schema for the model and a parser of what the model writes."""

    def __init__(self, annotation: Any, owner: str) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self.schema = self._adapter.json_schema(schema_generator=_SchemaWithoutTitles)
        except PydanticUserError as error:
            raise ConfigError(f"{owner} has a type that JSON cannot describe: {error.message}") from error
        if "$ref" in self.schema:  # A recursive type; providers want an object at the top.
            self.schema |= self.schema["$defs"][self.schema.pop("$ref").rpartition("/")[2]]
        self.schema.pop("title", None)

    def parse(self, text: str) -> Any:
        """The value in a JSON text. Raises `ToolError` with what the model should correct."""
        try:
            return self._adapter.validate_json(text.strip() or "{}")
        except ValidationError as error:
            problems = (
                f"{'.'.join(map(str, problem['loc'])) or 'input'}: {problem['msg']}"
                for problem in error.errors()[:MAX_PROBLEMS_SHOWN]
            )
            raise ToolError(f"Invalid arguments. {'; '.join(problems)}") from None


def object_with_value(annotation: Any) -> Any:
    """An object whose one field, `value`, has the type."""
    return create_model("Answer", value=(annotation, ...))


@dataclass(frozen=True)
class Signature:
    """What a function's parameters and docstring say about it as a tool."""

    description: str
    arguments: TypeSchema
    parameters: dict[str, str]
    """The field names of `arguments`, mapped to the names of the function's parameters."""
    context_parameter: str | None


def read_signature(function: Callable[..., Any], name: str, *, is_method: bool) -> Signature:
    """Describe a function as a tool. Raises `ConfigError` for a parameter that a model cannot fill."""
    described = _underlying_function(function)
    try:
        hints = typing.get_type_hints(described, include_extras=True)
    except NameError as error:
        raise ConfigError(f"Tool {name!r} has an annotation that is not defined at module level: {error}.") from error
    docstring = docstring_parser.parse(inspect.getdoc(described) or "")
    notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
    bound = function.keywords if isinstance(function, functools.partial) else {}

    fields: dict[str, Any] = {}
    names: dict[str, str] = {}
    context_parameter = None
    for parameter in list(inspect.signature(function).parameters.values())[is_method:]:
        hint = hints.get(parameter.name, Any)
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"Tool {name!r} takes `{parameter}`, but a model passes each argument by name.")
        if _mentions_context(hint):
            context_parameter = parameter.name
        elif parameter.name not in bound:  # What a partial has fixed is not the model's to choose.
            # Aliases, because pydantic reserves names such as `schema` and `_id`.
            field_name = f"field_{len(fields)}"
            note: dict[str, Any] = {"description": notes[parameter.name]} if notes.get(parameter.name) else {}
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[field_name] = (Annotated[hint, Field(alias=parameter.name, **note)], default)
            names[field_name] = parameter.name
    try:
        model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
    except PydanticUserError as error:
        raise ConfigError(
            f"Tool {name!r} has a parameter that JSON cannot describe. Pass such objects as deps, and take a "
            f"Context parameter. {error.message}"
        ) from error
    return Signature(
        description=(docstring.description or "").strip(),
        arguments=TypeSchema(model, f"Tool {name!r}"),
        parameters=names,
        context_parameter=context_parameter,
    )


def _mentions_context(hint: object) -> bool:
    """Look inside `| None` and `Annotated` too: a `Context` left in the schema would let the model choose the user."""
    return (typing.get_origin(hint) or hint) is Context or any(map(_mentions_context, typing.get_args(hint)))


def _underlying_function(function: Callable[..., Any]) -> Any:
    """The function that carries a callable's annotations and docstring."""
    if isinstance(function, functools.partial):
        return _underlying_function(function.func)
    return function if inspect.isroutine(function) else type(function).__call__
