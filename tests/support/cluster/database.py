"""PostgreSQL over TCP, as a cluster has it."""

import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from caisson_host.postgres import ACCOUNT, programs
from caisson_lib.home import Home
from tests.support.installation import wait_for


class Database:
    def __init__(self, namespace, address):
        self._namespace, self._address = namespace, address
        self._folder = Path(tempfile.mkdtemp(prefix="caisson-postgres-"))
        self._programs = programs(Home(self._folder))
        self._as_owner = {"user": ACCOUNT, "group": ACCOUNT, "cwd": self._folder, "env": {}}
        self._process = None
        self.url = f"postgresql://caisson@{address}/postgres"

    def __enter__(self):
        shutil.chown(self._folder, ACCOUNT)
        initdb = [self._programs / "initdb", "--no-sync", "-U", "caisson", "-E", "UTF8", "data"]
        subprocess.run(initdb, capture_output=True, check=True, **self._as_owner)
        (self._folder / "data/pg_hba.conf").write_text("host all all all trust\n")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        server = [self._programs / "postgres", "-D", "data", "-h", self._address, "-k", ""]
        with self._namespace.entered(), (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(server, stdout=log, stderr=log, **self._as_owner)
            ready = [self._programs / "pg_isready", "--quiet", "-d", self.url]
            wait_for(lambda: subprocess.run(ready).returncode == 0, "PostgreSQL")

    def crash(self):
        """An immediate shutdown, which writes no checkpoint."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def value(self, query):
        psql = [str(self._programs / "psql"), "-qXtA", "-c", query, self.url]
        return self._namespace.run(*psql).strip()
