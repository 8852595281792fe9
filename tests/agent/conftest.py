import pytest

from symloop.clock import VirtualClock
from symloop.simulator import Simulator
from symloop.store import open_store


@pytest.fixture
def sim():
    return Simulator(clock=VirtualClock())


@pytest.fixture
def served(sim, monkeypatch):
    """The simulator on loopback, where model names and child processes find it."""
    with sim.serve() as url:
        for name, value in sim.environ(url).items():
            monkeypatch.setenv(name, value)
        yield sim


@pytest.fixture
async def sqlite(tmp_path):
    url = f"sqlite:///{tmp_path}/agent.db"
    yield url
    await open_store(url).close()
