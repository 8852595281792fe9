import pytest

from tests.agent.conftest import served, sim, sqlite
from tests.providers.kit import PROTOCOLS

__all__ = ["served", "sim", "sqlite"]


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param
