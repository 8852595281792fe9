import pytest

from symloop.simulator import Simulator
from tests.server.kit import AGENTS, SECRETS, in_process, serving, simulator_for_today


@pytest.fixture(autouse=True)
def secrets(isolated_environment, monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def sim():
    return simulator_for_today()


@pytest.fixture
async def site(sim, secrets):
    async with in_process(sim) as site:
        yield site


@pytest.fixture(scope="session")
def served_simulator():
    simulator = Simulator()
    with simulator.serve() as url:
        yield simulator, simulator.environ(url)


@pytest.fixture
def provider(served_simulator):
    """The simulator behind the server processes, with no script and no requests yet."""
    simulator, _ = served_simulator
    simulator.script = None
    simulator.requests.clear()
    return simulator


@pytest.fixture(scope="session")
def environment(served_simulator):
    return served_simulator[1] | SECRETS


@pytest.fixture(scope="session")
def server(environment, tmp_path_factory):
    """One process on SQLite, which tests share."""
    with serving(tmp_path_factory.mktemp("server"), *AGENTS, **environment) as server:
        yield server
