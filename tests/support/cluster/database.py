"""PostgreSQL over TCP, as a cluster has it."""

import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from caisson_host.installation.postgres import ACCOUNT, programs
from caisson_lib.base.home import Home
from tests.support.installation import wait_for
from tests.support.needs import uses


class Database:
    """It is a standby of `primary`, if given. Its user `caisson` needs no password and no TLS."""

    def __init__(self, namespace, address, primary=None):
        uses("postgres")
        self._namespace, self.address, self._primary = namespace, address, primary
        self._folder = Path(tempfile.mkdtemp(prefix="caisson-postgres-"))
        self._programs = programs(Home(self._folder))
        self._as_owner = {"user": ACCOUNT, "group": ACCOUNT, "cwd": self._folder, "env": {}}
        self.process = None
        self.url = f"postgresql://caisson@{address}/postgres?sslmode=disable"

    def __enter__(self):
        shutil.chown(self._folder, ACCOUNT)
        if self._primary:
            copy = ("--write-recovery-conf", "--checkpoint=fast", "-d", self._primary.url)
            self._make("pg_basebackup", *copy)
        else:
            self._make("initdb", "-U", "caisson", "-E", "UTF8")
            self.allow()
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        server = [self._programs / "postgres", "-D", "data", "-h", self.address, "-k", ""]
        with self._namespace.entered(), (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(server, stdout=log, stderr=log, **self._as_owner)
            ready = [self._programs / "pg_isready", "--quiet", "-d", self.url]
            wait_for(lambda: subprocess.run(ready).returncode == 0, "PostgreSQL")

    def crash(self):
        """An immediate shutdown, which writes no checkpoint."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def value(self, query):
        psql = [str(self._programs / "psql"), "-qXtA", "-c", query, self.url]
        return self._namespace.run(*psql).strip()

    def allow(self, *rules):
        """Lines of pg_hba.conf, which hold from the next `configure`."""
        own = ("host all caisson all trust", "host replication caisson all trust", "")
        (self._folder / "data/pg_hba.conf").write_text("\n".join([*rules, *own]))

    def configure(self, **settings):
        """Reloads it, and ends no session. A path is copied to where the server may read it."""
        with (self._folder / "data/postgresql.auto.conf").open("a") as file:
            for name, value in settings.items():
                if isinstance(value, Path):
                    value = shutil.copyfile(value, self._folder / name)
                    value.chmod(0o600)
                    shutil.chown(value, ACCOUNT)
                file.write(f"{name} = '{value}'\n")
        before = self.value("SELECT pg_conf_load_time()")
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self.value("SELECT pg_conf_load_time()") != before, "the reload")

    def serve_tls(self, certificate, **more):
        self.configure(ssl="on", ssl_cert_file=certificate, ssl_key_file=certificate, **more)

    def promote(self):
        """Once it has all that its primary has written."""
        written = self._primary.value("SELECT pg_current_wal_flush_lsn()")
        has_all = f"SELECT pg_last_wal_replay_lsn() >= '{written}'"
        wait_for(lambda: self.value(has_all) == "t", "the standby")
        assert self.value("SELECT pg_promote()") == "t"

    def _make(self, program, *options):
        argv = [self._programs / program, "--no-sync", "-D", "data", *options]
        with self._namespace.entered():
            subprocess.run(argv, capture_output=True, check=True, **self._as_owner)
