"""A real PostgreSQL for integration tests. Import the fixtures into a conftest."""

import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from caisson_host.installation import postgres as private
from caisson_lib.base.home import Home
from caisson_lib.database import database_url as url_of
from caisson_lib.settings import Settings
from tests.support.needs import uses


class Postgres:
    """The product's own private server, in a home of its own."""

    def __init__(self):
        uses("postgres")
        self.home = Home(Path(tempfile.mkdtemp(prefix="caisson-postgres-")))
        self.url = url_of(Settings(home=self.home))
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()
        shutil.rmtree(self.home.path)
        shutil.rmtree(self.home.runtime, ignore_errors=True)

    def start(self):
        log = self.home.path / "postgres.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                private.command(self.home), stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        while not private.accepts_connections(self.home):
            assert self.process.poll() is None, log.read_text()
            time.sleep(0.1)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def new_database(self):
        """Makes an empty database, and gives its URL."""
        name = f"test_{uuid.uuid4().hex}"
        self._run(f"CREATE DATABASE {name}")
        return self.url.replace("@/postgres", f"@/{name}")

    def stop_syncing(self):
        """Only a power cut could tell. What a killed server has written is kept all the same."""
        self._run("ALTER SYSTEM SET fsync = off", "SELECT pg_reload_conf()")

    def _run(self, *statements):
        psql = [private.programs(self.home) / "psql", "-qX", *(f"-c{each}" for each in statements)]
        subprocess.run([*psql, self.url], stdout=subprocess.DEVNULL, check=True)


@pytest.fixture(scope="session")
def postgres(needs_postgres):
    with Postgres() as server:
        server.stop_syncing()
        yield server


@pytest.fixture
def database_url(postgres):
    return postgres.new_database()
