import asyncio
import hashlib
import json
import re
import stat

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from symloop.budget import Budget, Settlement
from symloop.errors import ConfigError, StoreError
from symloop.store import Keys, read_public_keys
from tests.store.helpers import ask, cost, spend, sql

durable = pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
TEAM = Budget(tokens=1000, name="team")
ENTRIES, ROWS = "symloop_entries", "symloop_rows"


def swap(first, second):
    moves = ((first, 99), (second, first), (99, second))
    return [f"UPDATE {ENTRIES} SET position = {to} WHERE position = {at}" for at, to in moves]


def edit_entry(position, old, new):
    return [f"UPDATE {ENTRIES} SET body = replace(body, '{old}', '{new}') WHERE position = {position}"]


def edit_row(prefix, old, new):
    return [f"UPDATE {ROWS} SET value = replace(value, '{old}', '{new}') WHERE key LIKE '{prefix}%'"]


async def fill(store):
    """Ten entries: a limit, three settled calls, an uncertain one and an open one."""
    for _ in range(3):
        await spend(store, TEAM)
    await store.settle(await store.reserve(ask(TEAM)), Settlement("uncertain", cost(10)))
    await store.reserve(ask(TEAM))


TAMPERING = [
    (edit_entry(5, "10000000", "1"), "Entry 5 was edited"),
    (edit_entry(10, "step", "stop"), "Entry 10 was edited"),
    (edit_entry(1, "1000", "9000"), "Entry 1 was edited"),
    (edit_entry(4, "{", "["), "Entry 4 was edited"),
    (edit_entry(4, '"chain":"', '"chain":"0'), "Entry 4 was edited"),
    (edit_entry(7, "step", "stop") + edit_entry(3, "step", "stop"), "Entry 3 was edited"),
    ([f"UPDATE {ENTRIES} SET signature = substr(signature, 2) WHERE position = 6"], "Entry 6 was edited"),
    ([f"DELETE FROM {ENTRIES} WHERE position IN (4, 5)"], r"(Entry|Number) 4 .*was removed"),
    ([f"DELETE FROM {ENTRIES} WHERE position = 1"], r"(Entry|Number) 1 .*was removed"),
    ([f"DELETE FROM {ENTRIES} WHERE position = 10"], "cut from the end"),
    (swap(4, 6), "Entry 4 was reordered"),
    (swap(1, 2), "Entry 1 was reordered"),
    ([f"UPDATE {ENTRIES} SET position = 99 WHERE position = 4"], "Entry [45] was reordered"),
    (
        [f"INSERT INTO {ENTRIES} SELECT 0, body, signature FROM {ENTRIES} WHERE position = 3"],
        "Entry [01] was reordered",
    ),
    (
        [f"INSERT INTO {ENTRIES} SELECT 11, body, signature FROM {ENTRIES} WHERE position = 3"],
        "Entry 11 was repeated",
    ),
    (edit_row("pot/", "30000000", "0"), "'pot/name=team' is not what"),
    (edit_row("pot/", "{", "["), "cannot be read"),
    ([f"DELETE FROM {ROWS} WHERE key LIKE 'pot/%'"], "'pot/name=team' is not what"),
    (edit_row("limit/", "1000", "9000"), "'limit/team/' is not what"),
    ([f"UPDATE {ROWS} SET key = 'limit/a/' WHERE key LIKE 'limit/%'"], "'limit/a/' is not what"),
    (edit_row("pot/", "uncertain", "unknown"), "cannot be read"),
    (edit_row("open/", "10000000", "90000000"), "'open/.*' is not what"),
    ([f"DELETE FROM {ROWS} WHERE key LIKE 'uncertain/%'"], "'uncertain/.*' is not what"),
]


@durable
async def test_each_kind_of_tampering_is_named(store, url):
    await fill(store)
    sql(url, *(f"CREATE TABLE saved_{table} AS SELECT * FROM {table}" for table in (ENTRIES, ROWS)))
    for statements, problem in TAMPERING:
        assert (await store.verify()).ok
        sql(url, *statements)
        assert re.search(problem, (await store.verify()).problem)
        for table in (ENTRIES, ROWS):
            sql(url, f"DELETE FROM {table}", f"INSERT INTO {table} SELECT * FROM saved_{table}")


@durable
async def test_a_head_covers_every_chain_and_holds_as_the_ledger_grows(store, other, url):
    await spend(store)
    await spend(other)
    head = (await store.verify()).head
    await spend(store)
    report = await store.verify(head=f" {head}\r\n")
    assert (report.ok, report.entries, report.chains) == (True, 6, 2)
    sql(url, f"DELETE FROM {ENTRIES} WHERE position > 2")
    assert (await store.verify()).ok  # Without a head, a tail that leaves no trace in the balances cannot be missed.
    assert "cut off" in (await store.verify(head=head)).problem
    await other.close()
    await spend(other)
    assert "first 4 entries are not" in (await store.verify(head=head)).problem
    with pytest.raises(ConfigError, match="not a head"):
        await store.verify(head="4")


@durable
async def test_heads_taken_during_writes_stay_true(store, other):
    await spend(store)

    async def write(writer):
        for _ in range(15):
            await spend(writer, Budget(tokens=10))

    writing, heads = asyncio.gather(*map(write, [store, other] * 3)), []
    while not writing.done():
        heads.append((await store.verify()).head)
    await writing
    assert [(await store.verify(head=head)).problem for head in heads[:5]] == [None] * len(heads[:5])


@on_sqlite
async def test_balances_are_recomputed_when_they_do_not_fit_in_memory(store, url, monkeypatch):
    monkeypatch.setattr("symloop.store.ledger.sums.KEYS_IN_MEMORY", 3)
    for run in "abcdabcd":
        await spend(store, Budget(tokens=99, per="run"), run=run)
    assert (await store.verify()).ok
    sql(url, *edit_row("pot/run=c", "20000000", "1"))
    assert "run=c" in (await store.verify()).problem


@on_sqlite
async def test_verifying_needs_only_public_keys_and_trusts_no_others(store, other, tmp_path, monkeypatch):
    await fill(store)
    monkeypatch.setenv("SYMLOOP_KEY_DIR", str(tmp_path / "auditor"))
    public = store.backend.keys.public()
    assert f"not trusted: {public}" in (await other.verify()).problem
    assert (await other.verify(keys=[public])).ok
    assert not (tmp_path / "auditor").exists()
    assert not (await store.verify(keys=["ab" * 32])).ok


@on_sqlite
async def test_an_export_can_be_checked_without_symloop(store):
    await fill(store)
    prev = store.backend.keys.public()
    key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(prev))
    for line in [entry.to_json() async for entry in store.export()]:
        body, signature = line["body"].encode(), bytes.fromhex(line["signature"])
        key.verify(signature, body)
        assert json.loads(body)["prev"] == prev
        prev = hashlib.sha256(body + signature).hexdigest()


async def test_entries_from_before_and_after_a_rotation_verify(store):
    await spend(store)
    new = await store.rotate_key()
    await spend(store)
    assert (await store.entries())[2].fields["prev"] == new
    assert (await store.verify()).ok
    assert (await store.verify(keys=[new])).position == 1


@on_sqlite
async def test_files_are_private_and_the_key_is_not_in_the_database(store, tmp_path):
    await fill(store)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    secret = store.backend.keys.private().private_bytes_raw()
    leaks = [path for path in files if secret in path.read_bytes() or secret.hex().encode() in path.read_bytes()]
    assert leaks == [store.backend.keys.private_path]


@on_sqlite
async def test_a_key_from_the_environment_writes_no_file(store, monkeypatch):
    monkeypatch.setenv("SYMLOOP_SIGNING_KEY", "5e" * 32 + "\n")
    await spend(store)
    assert (await store.verify()).ok
    assert not store.backend.keys.folder.exists()
    with pytest.raises(ConfigError, match="give the variable a new value"):
        await store.rotate_key()


@on_sqlite
async def test_without_a_usable_key_nothing_is_reserved(store, other, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SYMLOOP_KEY_DIR", str(tmp_path / "file" / "keys"))
    with pytest.raises(StoreError, match="Set SYMLOOP_KEY_DIR"):
        await spend(store)
    monkeypatch.setenv("SYMLOOP_SIGNING_KEY", "hunter2")
    with pytest.raises(ConfigError, match="64 hex digits") as error:
        await spend(other)
    assert "hunter2" not in str(error.value)
    assert await store.holds() == []


async def test_writers_that_start_together_agree_on_one_key(tmp_path):
    keys = await asyncio.gather(*(asyncio.to_thread(Keys(tmp_path).public) for _ in range(6)))
    assert len(set(keys)) == 1
    assert keys[0] in Keys(tmp_path).trusted()


def test_public_keys_are_read_as_editors_save_them(tmp_path):
    path = tmp_path / "keys"
    path.write_bytes(f"\ufeff{'AB' * 32}  # web\r\n\r\n# old\r\n {'cd' * 32}".encode())
    assert read_public_keys(path) == {"ab" * 32, "cd" * 32}
    path.write_text("ab" * 32, encoding="utf-16")
    with pytest.raises(ConfigError, match=r"Line 1 of .*UTF-8"):
        read_public_keys(path)


@on_sqlite
async def test_entries_of_two_chains_cannot_change_places(store, url):
    await spend(store, TEAM)
    await store.rotate_key()
    await spend(store, TEAM)
    sql(url, *swap(3, 4))
    assert (await store.verify()).problem.startswith("Entry 3 was reordered")
