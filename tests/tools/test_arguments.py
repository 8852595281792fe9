from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic
import pytest

from symloop import ConfigError, Context, ToolError, tool
from symloop.messages import Message, ToolCall
from symloop.tools import AnswerTool, as_tool

if TYPE_CHECKING:
    import sqlite3
    from decimal import Decimal

    import symloop


class Box(pydantic.BaseModel):
    kind: Literal["box"] = "box"
    contents: list[str]
    weight: int = 1


class Letter(pydantic.BaseModel):
    kind: Literal["letter"]
    contents: str


@tool
def send(
    item: Box | Letter | None = None,
    names: list[str] = ["nobody"],  # noqa: B006
    sizes: dict[str, tuple[int, list[int]]] | None = None,
    either: str | list[str] = "",
    anything: Any = 5,
    limit: int | None = 10,
): ...


def call(arguments, name="t"):
    return ToolCall("1", name, arguments if isinstance(arguments, str) else json.dumps(arguments))


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("names", '["a"]', ["a"]),
        ("names", None, ["nobody"]),
        ("names", ['["a"]'], ['["a"]']),
        ("item", json.dumps({"contents": '["a"]', "kind": "box", "weight": None}), Box(contents=["a"])),
        ("item", {"kind": "letter", "contents": '["a"]'}, Letter(kind="letter", contents='["a"]')),
        ("sizes", {"a": '[1, "[2]"]'}, {"a": (1, [2])}),
        ("either", '["a"]', '["a"]'),
        ("anything", "[1]", "[1]"),
        ("anything", None, None),
        ("limit", None, None),
        ("limit", "null", None),
    ],
)
def test_an_argument_is_corrected_only_where_its_type_leaves_one_meaning(name, written, expected):
    assert send.arguments_of(call({name: written}))[name] == expected


@pytest.mark.parametrize("text", ["null", "", " ", "[]", '"{}"', '"null"'])
def test_any_way_of_saying_no_arguments_will_do(text):
    assert send.arguments_of(call(text))["limit"] == 10


@pytest.mark.parametrize("written", [{"names": "a"}, {"names": '{"a": 1}'}, {"item": {"contents": None}}, "[" * 5000])
def test_what_is_not_clear_is_still_an_error(written):
    with pytest.raises(ToolError, match="Invalid arguments"):
        send.arguments_of(call(written))


def test_a_tool_that_has_only_a_schema_gets_the_same_corrections():
    properties = {"ids": {"$ref": "#/definitions/ids"}, "page": {"type": "integer"}, "order": {"enum": ["up"]}}
    schema = {"properties": properties, "definitions": {"ids": {"type": "array"}}}
    declared = as_tool({"name": "t", "input_schema": schema})
    assert declared.restore_call(call({"ids": "[1]", "page": "2", "order": None})).arguments == {"ids": [1], "page": 2}
    for untouched in (call('{ "ids": [1.0] }'), call({"ids": "[1e999]"})):
        assert declared.restore_call(untouched) is untouched


def test_an_approval_rule_sees_the_arguments_that_the_tool_would_get():
    guarded = tool(send.function, approval=lambda arguments: "root" in arguments["names"])
    assert guarded.needs_approval(call(json.dumps(json.dumps({"names": '["r\\u006fot"]'}))))


def test_a_typed_answer_gets_them_too():
    class Page(pydantic.BaseModel):
        filter: list[int] = pydantic.Field([], alias="$filter")

    def read(output_type, arguments):
        return AnswerTool(output_type).read(Message("assistant", (call(arguments, "final_answer"),)))

    assert read(list[Box], {"value": '[{"contents": "[]", "weight": null}]'}) == [Box(contents=[])]
    assert read(Page, {"filter": "[1]"}).filter == [1]


def test_annotations_outside_the_schema_need_not_exist_at_run_time():
    def first(context: Context[sqlite3.Connection], item: Annotated[str, "note"]) -> list[Decimal]: ...
    def second(context: symloop.Context[dict[str, Decimal | None]] | None, item: str) -> Decimal: ...
    def third(amount: Annotated[list[Decimal], sqlite3.Row(1)]): ...

    assert [list(tool(function).spec.schema["properties"]) for function in (first, second)] == [["item"]] * 2
    with pytest.raises(ConfigError, match=r"'amount' of tool 'third' uses 'Decimal'"):
        _ = tool(third).spec
