import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.postgres"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the recorded data is not in ../shared/data")
    return SHARED_DATA


@pytest.fixture(autouse=True)
def isolated_environment(request, monkeypatch, tmp_path):
    """Keep tests away from real providers, keys and data folders."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    if request.node.get_closest_marker("live"):
        return
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OPENAI_", "OPENROUTER_", "SYMLOOP_")) and "_TEST_" not in name:
            monkeypatch.delenv(name)
    for provider in ("ANTHROPIC", "OPENAI", "OPENROUTER"):
        monkeypatch.setenv(f"{provider}_BASE_URL", "http://127.0.0.1:9")
