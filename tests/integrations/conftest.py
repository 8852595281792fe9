from tests.agent.conftest import served, sim, sqlite
from tests.integrations.temporal import temporal_address

__all__ = ["served", "sim", "sqlite", "temporal_address"]
