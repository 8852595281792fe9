"""JSON schemas and validation messages, through pydantic. Slow to import, so it is loaded on first use."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from symloop.errors import ConfigError, ToolError
from symloop.tools.annotations import mentions_context, parameters_of, read_annotation
from symloop.tools.arguments import ArgumentCorrector

MAX_PROBLEMS_SHOWN = 10

Problem = tuple[tuple[int | str, ...], str]
"""The path to a value that fails its check, and pydantic's name for the kind of failure."""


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
        self.corrector = ArgumentCorrector(self.schema)

    def parse(self, text: str) -> Any:
        """The value in a JSON text. Raises `ToolError` with what the model should correct."""
        if not self.corrector.renames_properties:  # Under another name, an optional field would pass as left out.
            with suppress(ValidationError):
                return self._adapter.validate_json(text)
        try:
            return self._adapter.validate_json(self.corrector.correct_json(text))
        except ValidationError as error:
            problems = (
                f"{'.'.join(map(str, problem['loc'])) or 'input'}: {problem['msg']}"
                for problem in error.errors()[:MAX_PROBLEMS_SHOWN]
            )
            raise ToolError(f"Invalid arguments. {'; '.join(problems)}") from None

    def problems(self, data: object) -> list[Problem]:
        """All that is wrong with plain JSON data, as a value of this type."""
        try:
            self._adapter.validate_json(to_json(data))
        except ValidationError as error:
            found = error.errors(include_url=False, include_context=False, include_input=False)
            return [(problem["loc"], problem["type"]) for problem in found]
        return []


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


def read_signature(function: Callable[..., Any], name: str, *, is_method: bool, is_builtin: bool) -> Signature:
    """Describe a function as a tool. Raises `ConfigError` for a parameter that a model cannot fill."""
    described = _underlying_function(function)
    docstring = docstring_parser.parse(inspect.getdoc(described) or "")
    notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
    bound = function.keywords if isinstance(function, functools.partial) else {}

    fields: dict[str, Any] = {}
    names: dict[str, str] = {}
    context_parameter = None
    config = ConfigDict(extra="forbid")
    for parameter in list(parameters_of(function).values())[is_method:]:
        if is_builtin and parameter.kind is parameter.VAR_KEYWORD:  # The provider decides what the arguments are.
            config = ConfigDict(extra="allow")
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"Tool {name!r} takes `{parameter}`, but a model passes each argument by name.")
        hint, undefined = read_annotation(described, parameter.name)
        if mentions_context(hint):
            context_parameter = parameter.name
        elif parameter.name not in bound:  # What a partial has fixed is not the model's to choose.
            if undefined:
                raise ConfigError(
                    f"The type of parameter {parameter.name!r} of tool {name!r} uses {undefined[0]!r}, which is not "
                    "defined at module level. The schema needs it, so import it there, outside `if TYPE_CHECKING:`."
                )
            # Aliases, because pydantic reserves names such as `schema` and `_id`.
            field_name = f"field_{len(fields)}"
            note: dict[str, Any] = {"description": notes[parameter.name]} if notes.get(parameter.name) else {}
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[field_name] = (Annotated[hint, Field(alias=parameter.name, **note)], default)
            names[field_name] = parameter.name
    try:
        model = create_model(name, __config__=config, **fields)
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


def _underlying_function(function: Callable[..., Any]) -> Any:
    """The function that carries a callable's annotations and docstring."""
    if isinstance(function, functools.partial):
        return _underlying_function(function.func)
    return function if inspect.isroutine(function) else type(function).__call__
