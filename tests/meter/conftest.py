import pytest

from symloop.clock import VirtualClock
from symloop.simulator import Simulator


@pytest.fixture
def sim():
    return Simulator(clock=VirtualClock())
