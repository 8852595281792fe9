import base64
import json

import pytest
from mcp.types import CallToolResult

from symloop import Media
from symloop.mcp.results import parts_of

PNG = b"\x89PNG\r\n\x1a\n"
LONG = "A line of the file.\n" * 20


def text(value):
    return {"type": "text", "text": value if isinstance(value, str) else json.dumps(value, indent=2)}


def blob(data, media_type):
    resource = {"uri": "file:///a", "mimeType": media_type, "blob": base64.b64encode(data).decode()}
    return {"type": "resource", "resource": resource}


def parts(content, structured=None):
    return parts_of(CallToolResult.model_validate({"content": content, "structuredContent": structured}))


@pytest.mark.parametrize(
    ("content", "structured", "added"),
    [
        ([text("ok\n")], {"output": "ok"}, []),
        ([text([{"a": 1}])], {"data": {"rows": [{"a": 1}]}}, []),
        ([text('[1 page] Found: [{"a": 1}, {"a": 2}]')], {"items": [{"a": 1}, {"a": 2}]}, []),
        ([text('{"a": 1}\n{"a": 2}')], {"items": [{"a": 1}, {"a": 2}]}, []),
        ([text({"data": {"items": [{"a": 1}]}})], {"items": [{"a": 1}]}, []),
        ([text("src/first.txt\nsrc/second.txt")], {"files": ["src/first.txt", "src/second.txt"]}, []),
        ([text([])], {"entities": []}, []),
        ([text('Found one: {"a": 1}')], {"a": 1}, []),
        ([text("one"), blob(PNG, "image/png")], {"content": [text("one"), blob(PNG, "image/png")]}, []),
        ([text(f"a.txt:\n{LONG}")], {"path": "a.txt", "body": LONG}, ['{"path":"a.txt","body":"(above)"}']),
        ([text({"rows": [1, 2]})], {"rows": [1, 2], "next": "b"}, ['{"next":"b"}']),
        ([text("3")], {"found": 3, "lost": 4}, ['{"found":3,"lost":4}']),
        ([text("Done.")], {"rows": []}, ['{"rows":[]}']),
        ([], {"rows": []}, ['{"rows":[]}']),
    ],
)
def test_structured_content_adds_only_what_the_content_does_not_say(content, structured, added):
    assert parts(content, structured) == parts(content) + added


@pytest.mark.parametrize(
    ("data", "media_type", "expected"),
    [
        ("Grüße".encode(), "application/octet-stream", "Grüße"),
        ("Grüße".encode("latin-1"), "text/csv; charset=ISO-8859-1", "Grüße"),
        (b"<svg/>", "image/svg+xml", "<svg/>"),
        (PNG, "application/octet-stream", Media(PNG, "image/png")),
        (b"PK\3\4\0\0", "application/zip", "[Left out: application/zip content that cannot be read.]"),
    ],
)
def test_a_blob_is_read_as_what_it_is(data, media_type, expected):
    assert parts([blob(data, media_type)]) == [expected]
