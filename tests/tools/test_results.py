import json
from collections import deque
from dataclasses import dataclass
from datetime import date

import pydantic
import pytest

from symloop import ConfigError, Media
from symloop.tools import to_result

PNG, JPEG = Media(b"\x89PNG\r\n\x1a\n\xff"), Media(b"\xff\xd8\xff\xe0")
LABEL = "[attachment 1: image/png]"


def result_of(value):
    return to_result("1", value, 1_000_000)


@dataclass
class Page:
    shot: Media


class Report(pydantic.BaseModel):
    shot: Media | None = pydantic.Field(serialization_alias="picture")
    token: str = pydantic.Field("secret", exclude=True)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"day": date(2027, 1, 2), "shots": deque([PNG])}, {"day": "2027-01-02", "shots": [LABEL]}),
        ([Page(PNG)], [{"shot": LABEL}]),
        ((shot for shot in [[PNG]]), [[LABEL]]),
        ({"raw": PNG.data, "text": "Grüße".encode()}, {"raw": LABEL, "text": "Grüße"}),
        (Report(shot=PNG), {"picture": {"data": LABEL, "media_type": "image/png"}}),
    ],
)
def test_media_is_found_in_any_container(value, expected):
    result = result_of(value)
    assert (json.loads(result.text), result.content[1:]) == (expected, (PNG,))


def test_a_model_without_media_writes_its_own_json():
    assert result_of([Report(shot=None)]).text == '[{"picture":null}]'


def test_several_images_keep_their_places_among_the_text():
    assert result_of(["Before:", PNG, "After:", JPEG]).text == f"Before:\n{LABEL}\nAfter:\n[attachment 2: image/jpeg]"
    assert (result_of([PNG, JPEG]).content, result_of(PNG.data).content) == ((PNG, JPEG), (PNG,))


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (JPEG.data, "image/jpeg"),
        (b"GIF89a", "image/gif"),
        (b"RIFF\n\0\0\0WEBPVP8 ", "image/webp"),
        (b"%PDF-1.7", "application/pdf"),
    ],
)
def test_the_type_of_a_file_is_read_from_its_bytes(tmp_path, data, media_type):
    for name in ("scan.png", "scan"):
        (tmp_path / name).write_bytes(data)
        assert Media.from_path(tmp_path / name).media_type == media_type
    assert Media(data, "image/jpg").media_type == media_type


def test_bytes_of_no_known_type_are_refused():
    with pytest.raises(ConfigError, match="cannot read this data"):
        Media(b"BM")


def test_a_pandas_table_arrives_whole_with_its_index_and_gaps():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"n": range(500), "note": ["x" * 200] * 500})
    assert json.loads(result_of(table).text) == {"columns": ["n", "note"], "rows": [[n, "x" * 200] for n in range(500)]}
    days = pandas.Series(pandas.to_datetime(["2027-01-02", None]), pandas.Index(["a", "a"], name="shop"), name="day")
    expected = {"columns": ["shop", "day"], "rows": [["a", "2027-01-02T00:00:00"], ["a", None]]}
    assert json.loads(result_of({"days": days}).text) == {"days": expected}


def test_missing_numbers_are_null():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"share": [float("nan")], "count": pandas.array([None], dtype="Int64")})
    assert json.loads(result_of(table).text)["rows"] == [[None, None]]


def test_an_attrs_object_gives_its_media_and_keeps_its_hidden_fields():
    attrs = pytest.importorskip("attrs")
    page = attrs.make_class("Page", {"shot": attrs.field(), "password": attrs.field(repr=False)})(PNG, "secret")
    assert (json.loads(result_of(page).text), result_of(page).content[1:]) == ({"shot": LABEL}, (PNG,))


def test_a_numpy_array_arrives_whole():
    numpy = pytest.importorskip("numpy")
    value = [numpy.arange(3000).reshape(2, -1), numpy.int64(3), numpy.array(["2027-01-02"], "datetime64[ns]")]
    rows, number, (moment,) = json.loads(result_of(value).text)
    assert (rows[0] + rows[1], number, moment[:10]) == (list(range(3000)), 3, "2027-01-02")


@pytest.mark.parametrize("method", ["tolist", "to_pylist", "to_dict"])
def test_other_tables_are_known_by_their_methods(method):
    table = type("Table", (), {method: lambda self: [{"day": date(2027, 1, 2)}]})()
    assert result_of({"table": table}).text == '{"table":[{"day":"2027-01-02"}]}'
