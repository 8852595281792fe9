"""A private Temporal server on loopback. A test process has one, however many modules import the fixture."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.integrations.processes import reserve_port

SETTINGS = [
    "frontend.enableServerVersionCheck=false",
    'history.timerProcessorMaxTimeShift="10ms"',  # Otherwise no timer is shorter than a second.
    'history.workflowIdReuseMinimalInterval="0s"',
]


def find_program():
    return shutil.which("temporal") or shutil.which("temporal", path=Path(__file__).parents[2] / ".venv/temporal/bin")


@pytest.fixture(scope="session")
def temporal_address(pytestconfig, tmp_path_factory):
    if not find_program():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("Temporal is not installed (micromamba create -y -p .venv/temporal -c conda-forge temporalio-cli)")
    return _start(pytestconfig, tmp_path_factory.getbasetemp())


@functools.cache
def _start(config, home):
    port = reserve_port()
    options = f"--headless --ip 127.0.0.1 --port {port} --log-level never".split()
    options += [f"--dynamic-config-value={setting}" for setting in SETTINGS]
    environment = {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": str(home)}
    command = [find_program(), "server", "start-dev", *options]
    server = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
    config.add_cleanup(lambda: (server.kill(), server.communicate()))
    assert server.stdout.readline(), "Temporal did not start"  # It prints nothing until it is ready.
    return f"127.0.0.1:{port}"
