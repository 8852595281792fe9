import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.agent.conftest import served, sim, sqlite
from tests.integrations.processes import reserve_port

__all__ = ["served", "sim", "sqlite"]


@pytest.fixture(scope="session")
def temporal_address(tmp_path_factory):
    """A private Temporal server on loopback."""
    program = shutil.which("temporal") or shutil.which(
        "temporal", path=Path(__file__).parents[2] / ".venv/temporal/bin"
    )
    if not program:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("Temporal is not installed (micromamba create -y -p .venv/temporal -c conda-forge temporalio-cli)")
    port = reserve_port()
    options = f"--headless --ip 127.0.0.1 --port {port} --log-level never"
    options += " --dynamic-config-value frontend.enableServerVersionCheck=false"
    environment = {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": str(tmp_path_factory.mktemp("temporal"))}
    with subprocess.Popen(
        [program, "server", "start-dev", *options.split()], env=environment, stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout.readline(), "Temporal did not start"  # It prints nothing until it is ready.
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()
