import json
from dataclasses import dataclass
from datetime import date
from typing import Literal

import pydantic
import pytest

from symloop.tools import AnswerTool


@dataclass
class Refund:
    kind: Literal["refund"]
    cents: int


@dataclass
class Reply:
    kind: Literal["reply"]
    text: str


class Plan(pydantic.BaseModel):
    day: date
    score: int = pydantic.Field(le=10)
    steps: list[Refund | Reply] = pydantic.Field(min_length=2)


def partial_values(output_type, text, step=1):
    reader = AnswerTool(output_type).partial_reader()
    values = [reader.feed(text[start : start + step]) for start in range(0, len(text), step)]
    return [value for value in values if value is not None]


def test_a_string_grows_and_other_values_appear_once_they_are_whole():
    steps = [{"kind": "refund", "cents": 1250}, {"kind": "reply", "text": "It is on its way, ☃."}]
    whole = {"day": "2027-01-02", "score": 10, "steps": steps}
    values = partial_values(Plan, json.dumps(whole) + " " * 5)
    assert (values[0], values[-1]) == ({"day": "2027-01-02"}, whole)
    assert {value.get("score") for value in values} == {None, 10}
    seen = [step for value in values for step in value.get("steps", ())]
    assert {step.get("cents") for step in seen} == {None, 1250}
    assert {step.get("kind") for step in seen} <= {None, "refund", "reply"}
    texts = [step["text"] for step in seen if "text" in step]
    assert len(texts) > 5 and texts == sorted(texts, key=len)


def test_a_field_that_fails_its_check_is_never_shown():
    values = partial_values(Plan, '{"score": 11, "day": "2027-01-02", "steps": [7, {"kind": "reply"}]}  ')
    assert values[-1] == {"day": "2027-01-02", "steps": [{"kind": "reply"}]}
    assert not any("score" in value for value in values)


def test_an_answer_that_is_no_object_comes_without_its_wrapper():
    assert partial_values(list[int], '{"value": [1, 22, 333]}') == [[1], [1, 22], [1, 22, 333]]


@pytest.mark.parametrize("text", ["[1, 2]", '{"day" 1}', "nonsense", '{"score": NaN}'])
def test_broken_json_gives_nothing(text):
    assert partial_values(Plan, text) == []


def test_ten_times_the_text_is_not_read_ten_times_as_often():
    short, long = (partial_values(Reply, json.dumps({"text": "a" * size}), step=4) for size in (10_000, 100_000))
    assert len(long) < 2 * len(short) and len(long[-1]["text"]) > 97_000
