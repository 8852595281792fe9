"""Each integration says which extra it needs."""

import importlib
import sys

import pytest

from symloop import ConfigError
from symloop.cli import main
from symloop.mcp import MCP
from symloop.store import open_store


@pytest.mark.parametrize(
    ("extra", "package", "ours", "use"),
    [
        ("mcp", "mcp", "", lambda: MCP.stdio("server")),
        ("otel", "opentelemetry", "symloop.telemetry", lambda: importlib.import_module("symloop.telemetry")),
        (
            "postgres",
            "psycopg",
            "symloop.store.backends.postgres",
            lambda: open_store("postgresql://127.0.0.1:9/unused"),
        ),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, extra, package, ours, use):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, ours, raising=False)
    with pytest.raises(ConfigError, match=rf"pip install 'symloop\[{extra}\]'"):
        use()


def test_the_worker_names_its_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "temporalio", None)
    monkeypatch.delitem(sys.modules, "symloop.temporal", raising=False)
    with pytest.raises(SystemExit) as raised:
        main(["worker", "shop:Support"])
    assert raised.value.code == 2 and "pip install 'symloop[temporal]'" in capsys.readouterr().err
