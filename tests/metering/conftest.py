from tests.agent.conftest import served, sim, sqlite

__all__ = ["served", "sim", "sqlite"]
