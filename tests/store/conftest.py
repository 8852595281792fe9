import pytest

from tests.store.helpers import new_store


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return "memory" if request.param == "memory" else f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture
async def store(url):
    store = new_store(url)
    yield store
    await store.close()


@pytest.fixture
async def other(url):
    """The same database, as another process sees it."""
    store = new_store(url)
    yield store
    await store.close()


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr("symloop.store.backends.postgres.GRACE_S", 0.0)
