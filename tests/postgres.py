"""A private PostgreSQL cluster on loopback, for tests and benchmarks."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


def find_programs():
    """The folder with initdb and pg_ctl. Debian keeps it off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Cluster:
    def __init__(self, folder, fsync):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self._folder = folder
        self._options = f"-p {self.port} -h 127.0.0.1 -k {folder} -c fsync={'on' if fsync else 'off'}"
        self._names = (f"store{number}" for number in itertools.count())
        self.running = False
        self._call("initdb", "--username=symloop", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")

    def url(self, database):
        return f"postgresql://symloop@127.0.0.1:{self.port}/{database}"

    def new_store_url(self):
        """A schema of its own, which is far quicker to make and remove than a database."""
        import psycopg

        name = next(self._names)
        with psycopg.connect(self.url("postgres"), autocommit=True) as db:
            db.execute(f"CREATE SCHEMA {name}")
        return self.url(f"postgres?options=-csearch_path%3D{name}")

    def start(self):
        if not self.running:
            self._call("pg_ctl", "start", "--log", f"{self._folder}/log", "-o", self._options)
            self.running = True

    def stop(self, mode="immediate"):
        """`immediate` is a crash, and `fast` a clean shutdown."""
        if self.running:
            self._call("pg_ctl", "stop", "--mode", mode)
            self.running = False

    def _call(self, program, *arguments):
        as_postgres = ["runuser", "-u", "postgres", "--"] if os.geteuid() == 0 else []  # It refuses to run as root.
        command = [*as_postgres, find_programs() / program, "-D", f"{self._folder}/data", *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stdout}{done.stderr}")


@contextmanager
def private_cluster(fsync=False):
    with tempfile.TemporaryDirectory(prefix="symloop-pg-") as folder:
        if os.geteuid() == 0:
            shutil.chown(folder, "postgres")
        cluster = Cluster(folder, fsync)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture(scope="session")
def postgres_cluster():
    if not find_programs():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("PostgreSQL is not installed (on Debian: apt-get install postgresql)")
    with private_cluster() as cluster:
        yield cluster


@pytest.fixture
def postgres_url(postgres_cluster):
    """The URL of an empty store. A test may stop the cluster: it is started again for the next."""
    postgres_cluster.start()
    return postgres_cluster.new_store_url()
