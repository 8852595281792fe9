import asyncio
import sqlite3
from contextlib import closing

import pytest

from symloop.errors import ConfigError, StoreError
from symloop.store import open_store
from tests.store.helpers import spend


async def test_every_spelling_of_a_path_is_one_store_that_waits_to_be_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "new folder/é 100%.db"
    store = open_store(f"sqlite:///{tmp_path}/{name}")
    for url in (f"sqlite:///{name}", f"sqlite:///./{name}", f"sqlite:///~/{name}", f" sqlite:////{tmp_path}/{name}\n"):
        assert open_store(url) is store
    assert open_store(store) is store
    assert list(tmp_path.iterdir()) == []
    await spend(store)
    await store.close()
    assert sorted(path.name for path in (tmp_path / "new folder").rglob("*")) == ["é 100%.db", "é 100%.db-writers"]


@pytest.mark.parametrize(
    "url",
    [
        "",
        "ledger.db",
        "sqlite://ledger.db",
        "sqlite:///",
        "sqlite:///:memory:",
        "sqlite:///x.db?key=hunter2",
        "mysql://root:hunter2@127.0.0.1/db",
        "password=hunter2",
        "postgresql://root:hunter2%@127.0.0.1:9/db",
        "postgresql://root:a@hunter2@127.0.0.1:9/db",
        "postgresql://root:hunter2/a@127.0.0.1:9/db",
        7,
    ],
)
def test_a_bad_url_is_explained_without_its_password(url):
    with pytest.raises(ConfigError, match=r"Use|Write") as error:
        open_store(url)
    assert "hunter2" not in str(error.value)


async def test_an_unreachable_server_is_named_without_its_password(postgres_cluster, postgres_url, monkeypatch):
    monkeypatch.setattr("symloop.store.backends.postgres.DOWN_PATIENCE_S", 0.0)
    store = open_store(postgres_cluster.url("absent").replace("@", ":hunter2@"))
    with pytest.raises(StoreError, match='"absent" does not exist') as error:
        await store.ping()
    assert "hunter2" not in str(error.value)
    await store.close()


@pytest.mark.parametrize(
    ("path", "message"),
    [("notes.txt", "not a database"), (".", "must be an SQLite file"), ("var/lib/x.db", "four slashes")],
)
async def test_a_path_that_cannot_be_a_store_is_left_alone(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    (notes := tmp_path / "notes.txt").write_text("mine " * 100)
    store = open_store(f"sqlite:///{path}")
    with pytest.raises(StoreError, match=message):
        await spend(store)
    await store.close()
    assert (list(tmp_path.iterdir()), notes.read_text()) == ([notes], "mine " * 100)


async def test_verifying_a_mistyped_path_is_an_error_and_not_an_empty_ledger(tmp_path):
    with pytest.raises(StoreError, match="no ledger at"):
        await open_store(f"sqlite:///{tmp_path}/typo.db").verify()


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_the_loop_runs_on_while_the_file_is_locked(store):
    await store.ping()
    with closing(sqlite3.connect(store.where, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        spending = asyncio.create_task(spend(store))
        await asyncio.sleep(0.05)
        assert not spending.done()
    assert await spending == ()
