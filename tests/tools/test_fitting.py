import json
import math
import re
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft7Validator, Draft202012Validator

from symloop import tool
from symloop.messages import ToolCall, ToolSpec
from symloop.models import Rules, find_model
from symloop.tools import AnswerTool, as_tool, fit_tools, why_unusable

CLAUDE = find_model("anthropic:claude-sonnet-5-6").rules
GPT = find_model("openai:gpt-6.2-sol").rules
TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def fitted(schema, rules=CLAUDE):
    (spec,) = fit_tools([ToolSpec("t", "", schema)], rules)
    json.dumps(spec.schema, allow_nan=False)
    Draft202012Validator.check_schema(spec.schema)
    assert spec.schema["type"] == "object"
    assert spec.schema.keys().isdisjoint({"anyOf", "oneOf", "allOf", "$ref", "enum", "not"})
    return spec.schema


def holding(**properties):
    return {"type": "object", "properties": properties}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: Cat | None


@pytest.mark.parametrize("rules", [CLAUDE, GPT, Rules()])
def test_a_schema_that_is_fine_keeps_its_bytes(rules):
    def adopt(pet: Dog | Cat, id: str = "a", definitions: list[int] | None = None, nullable: bool = True): ...

    schema = tool(adopt).spec.schema
    assert json.dumps(fitted(schema, rules)) == json.dumps(schema)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, {"type": "number", "exclusiveMinimum": 0}),
        ({"type": "number", "maximum": 9, "exclusiveMaximum": False}, {"type": "number", "maximum": 9}),
        ({"type": "number", "default": math.inf, "maximum": math.inf}, NUMBER),
        ({"enum": [1, math.nan], "examples": [[math.inf]]}, {"enum": [1]}),
        ({"items": [TEXT], "additionalItems": NUMBER}, {"prefixItems": [TEXT], "items": NUMBER}),
        ({"type": "string", "enum": ["a"], "nullable": True}, {"type": ["string", "null"], "enum": ["a", None]}),
        ({"type": "STRING", "description": None}, TEXT),
        ({"type": "any"}, {}),
        ("string", TEXT),
        (True, {}),
        ({"type": "object", "properties": [], "required": None}, holding()),
        (holding(a={"type": "string", "required": True}), holding(a=TEXT) | {"required": ["a"]}),
        ({"dependencies": {"a": ["b"]}}, {"dependentRequired": {"a": ["b"]}}),
        ({"type": "string", "pattern": r"^\p{L}+$"}, TEXT | {"description": r"It must match ^\p{L}+$"}),
        ({"$ref": "#/$defs/Gone"}, {"description": "Its type is #/$defs/Gone, whose definition is not available."}),
        ({"default": {"type": "int", "nullable": True}}, {"default": {"type": "int", "nullable": True}}),
    ],
)
def test_older_drafts_and_slips_become_the_current_draft(given, expected):
    old = {"$schema": "http://json-schema.org/draft-04/schema#", **holding(x=given)}
    assert fitted(old) == holding(x=expected)


def test_references_survive_the_moving_of_what_they_point_at():
    pointers = {"to": {"$ref": "#/properties/from[]"}, "via": {"$ref": "#/definitions/a~1b"}, "next": {"$ref": "#"}}
    schema = fitted(holding(**{"from[]": TEXT}, **pointers) | {"definitions": {"a/b": NUMBER}})
    checker = Draft202012Validator(schema)
    assert checker.is_valid({"to": "a", "via": 1, "next": {"to": "b"}})
    assert not any(map(checker.is_valid, ({"to": 1}, {"via": "a"}, {"next": {"via": "a"}})))


def test_every_array_has_items_where_the_provider_needs_them():
    def move(to: tuple[float, str], tags: dict[str, tuple[int, int]]): ...

    properties = fitted(tool(move).spec.schema, GPT)["properties"]
    assert properties["to"]["items"] == {"anyOf": [NUMBER, TEXT]}
    assert properties["tags"]["additionalProperties"]["items"] == {"type": "integer"}
    assert fitted(holding(x={"type": ["array", "null"]}), GPT)["properties"]["x"]["items"] == {}
    assert fitted({"type": "object"}, GPT) == holding()


def test_a_union_at_the_top_keeps_every_choice_and_says_what_goes_together():
    union = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]).json_schema()
    schema = fitted(union)
    assert schema["properties"]["kind"] == {"type": "string", "enum": ["cat", "dog"]}
    assert (list(schema["properties"]), schema["required"]) == (["kind", "lives", "friend"], ["kind"])
    assert '(1) kind="cat", lives?; (2) kind="dog", friend.' in schema["description"]
    assert list(schema["$defs"]) == ["Cat"]


def test_a_union_that_includes_itself_or_a_condition_is_flattened():
    condition = {"if": holding(a={"const": "x"}), "then": holding(b=NUMBER) | {"required": ["b"]}}
    schema = fitted({"allOf": [holding(a=TEXT), condition, {"$ref": "#"}]})
    assert schema == holding(a=TEXT, b=NUMBER)


NAMES = st.sampled_from(["a", "b", "type", "items"])
LEAVES = st.sampled_from([TEXT, NUMBER, {}, {"const": "x"}, {"enum": ["y", 1]}, {"type": "array"}, {"type": "null"}])
PROPERTIES = LEAVES | st.builds(lambda items: {"type": "array", "items": items}, st.lists(LEAVES, min_size=1))
OBJECTS = st.fixed_dictionaries(
    {"properties": st.dictionaries(NAMES, PROPERTIES)},
    optional={"required": st.lists(NAMES, unique=True, max_size=1), "type": st.just("object")},
)
UNIONS = st.recursive(
    OBJECTS,
    lambda inner: st.builds(
        lambda own, keyword, branches: own | {keyword: branches},
        OBJECTS,
        st.sampled_from(["anyOf", "oneOf", "allOf"]),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=5,
)
ARGUMENTS = st.dictionaries(NAMES, st.sampled_from(["x", "y", 1, None, [], ["x", 1]]), max_size=2)


def offered_sets(schema, call):
    """For each way in which the call matches the schema, the properties that are declared along that way."""
    if not Draft7Validator(schema).is_valid(call):
        return []
    ways = [set(schema["properties"])]
    groups = [[part] for part in schema.get("allOf", ())] + [schema[key] for key in ("anyOf", "oneOf") if key in schema]
    for group in groups:
        ways = [way | more for way in ways for branch in group for more in offered_sets(branch, call)]
    return ways


@settings(max_examples=100, derandomize=True, deadline=None)
@given(UNIONS, st.lists(ARGUMENTS, min_size=5, max_size=5))
def test_fitting_loses_no_choice(schema, calls):
    checker = Draft202012Validator(fit_tools([ToolSpec("t", "", schema)], GPT)[0].schema)
    offered = [call for call in calls if any(call.keys() <= way for way in offered_sets(schema, call))]
    assert all(map(checker.is_valid, offered))


def test_names_that_claude_refuses_are_replaced_and_mapped_back():
    names = ["page[size]", "page_size", "Shipped<", "Shipped>", "$filter", "größe", "", "x" * 80]
    schema = holding(**dict.fromkeys(names, TEXT)) | {"required": ["$filter"]}
    declared = as_tool({"name": "t", "input_schema": schema, "input_examples": [{"$filter": "a"}]})
    (spec,) = fit_tools([declared.spec], CLAUDE)
    shown = list(spec.schema["properties"])
    assert len(shown) == len(names) and all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in shown)
    assert (spec.schema["required"], spec.provider_fields) == (["filter"], {"input_examples": [{"filter": "a"}]})
    assert spec.schema["properties"][shown[2]]["description"] == 'Stands for "Shipped<".'
    call = ToolCall("1", "t", json.dumps(dict(zip(shown, names, strict=True))))
    assert declared.restore_call(call).arguments == {name: name for name in names}
    assert fitted(schema, GPT) == schema


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = holding(a=schema)
    return schema


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "array"}, "does not accept an object"),
        ({"anyOf": [TEXT, NUMBER]}, "does not accept an object"),
        ({"$ref": "https://schemas.invalid/a.json"}, "does not include"),
        (nested(2000), "nested too deeply"),
    ],
)
def test_a_tool_that_cannot_be_fitted_has_a_reason_and_never_fails_a_request(schema, reason):
    assert reason in why_unusable(ToolSpec("t", "", schema))
    assert fitted(schema) == holding()


@dataclass
class Tree:
    children: list["Tree"]


class Bounded(pydantic.BaseModel):
    score: int = pydantic.Field(ge=0)


Wide = pydantic.create_model("Wide", **{f"field{number}": (int, 0) for number in range(25)})


@pytest.mark.parametrize(
    ("output_type", "on_claude", "on_gpt"),
    [
        (Dog, True, True),
        (list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]], True, True),
        (Tree, False, True),
        (Bounded, False, True),
        (Wide, False, True),
        (dict[str, int], False, False),
        (tuple[int, str], False, False),
        (list[object], False, False),
    ],
)
def test_the_answer_is_strict_where_the_provider_and_the_type_allow(output_type, on_claude, on_gpt):
    spec = AnswerTool(output_type).spec
    everywhere = (CLAUDE, GPT, replace(CLAUDE, strict_tools="unsupported"))
    assert [fit_tools([spec], rules)[0].strict for rules in everywhere] == [on_claude, on_gpt, False]


async def test_where_every_property_is_required_null_stands_for_the_default():
    answer = AnswerTool(Cat)
    schema = fit_tools([answer.spec], GPT)[0].schema
    assert (schema["required"], schema["additionalProperties"]) == (["kind", "lives"], False)
    assert Draft202012Validator(schema).is_valid({"kind": "cat", "lives": None})
    assert answer.arguments_of(ToolCall("1", "final_answer", '{"kind":"cat","lives":null}')) == {"kind": "cat"}
