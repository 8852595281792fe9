import pytest

from tests.store.helpers import new_store


@pytest.fixture
async def store(tmp_path):
    store = new_store(f"sqlite:///{tmp_path}/jobs.db")
    yield store
    await store.close()


@pytest.fixture(autouse=True)
def fewer_polls(monkeypatch):
    """A simulated day of polling as often as in real life would take seconds."""
    monkeypatch.setattr("symloop.bulk.batch._POLL_FRACTION", 0.5)
    monkeypatch.setattr("symloop.providers.tiers.QueuedTier.longest_poll_s", 7200)
