"""A private cluster, set up as the manual says, that can be stopped, copied and started."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from caisson_bench.harness.namespaces import Namespace, new_namespace
from caisson_bench.harness.processes import listens, serving
from caisson_bench.scale.calls import Api
from caisson_host.installation import postgres
from caisson_lib.base.home import Home
from caisson_lib.database import database_url
from caisson_lib.model.roles import SUPERUSER
from caisson_lib.settings import Settings

_PORTS = {"vault": 8473, "scheduler": 8472, "api": 8470}
_RELAY_PORT = 5433
_TIMEOUT_SECONDS = 180
RELAY = "the relay"


@dataclass(frozen=True)
class Site:
    """What clusters share: a namespace with only loopback, and a PostgreSQL."""

    folder: Path
    namespace: Namespace
    postgres_pid: int

    @property
    def postgres_log(self) -> Path:
        return self.folder / "postgres.log"

    def url(self, database: str) -> str:
        url = database_url(Settings(home=Home(self.folder / "postgres")))
        return url.replace("@/postgres", f"@/{database}")

    @property
    def socket(self) -> Path:
        return Home(self.folder / "postgres").runtime / "postgres" / ".s.PGSQL.5432"

    def relayed_url(self, database: str) -> str:
        return f"postgresql://{SUPERUSER}@127.0.0.1:{_RELAY_PORT}/{database}?sslmode=disable"

    def sql(self, database: str, script: str, relayed: bool = False) -> str:
        url = self.relayed_url(database) if relayed else self.url(database)
        psql = postgres.programs(Home(self.folder / "postgres")) / "psql"
        options = ["-qXAt", "--set=ON_ERROR_STOP=1", url]
        return self.namespace.run(str(psql), *options, script=script).strip()


@contextmanager
def new_site(folder: Path) -> Iterator[Site]:
    """The calling thread, and those that it starts, are in the namespace for the block."""
    home = Home(folder / "postgres")
    with ExitStack() as stack:
        namespace = stack.enter_context(new_namespace())
        stack.enter_context(namespace.entered())
        stack.callback(shutil.rmtree, home.runtime, ignore_errors=True)
        ready, log = partial(postgres.accepts_connections, home), folder / "postgres.log"
        pid = stack.enter_context(serving(namespace, postgres.command(home), log=log, ready=ready))
        yield Site(folder, namespace, pid)


@dataclass(frozen=True)
class Running:
    api: Api
    # By what each is, PostgreSQL and the simulated workers among them.
    pids: Mapping[str, int]


@dataclass(frozen=True)
class Cluster:
    site: Site
    # Of its database and its folder.
    name: str
    workers: int
    # If it is set, the services reach PostgreSQL through a relay that adds this to a round trip.
    delay_ms: float | None = None

    @classmethod
    def new(cls, site: Site, name: str, workers: int) -> "Cluster":
        cluster = cls(site, name, workers)
        site.sql("postgres", f"CREATE DATABASE {name}")
        cluster._command("cluster", "init", str(cluster.folder / "keys"))
        return cluster

    @property
    def folder(self) -> Path:
        return self.site.folder / self.name

    def sql(self, script: str) -> str:
        return self.site.sql(self.name, f"SET search_path = scheduler;\n{script}")

    def round_trip_ms(self, count: int = 200) -> float:
        """Through the relay, of a cluster that runs."""
        script = "SELECT extract(epoch FROM clock_timestamp());" * count
        times = [float(line) for line in self.site.sql(self.name, script, relayed=True).split()]
        return 1000 * median(later - earlier for earlier, later in pairwise(times))

    def copy(self, name: str) -> "Cluster":
        """Of a cluster that is stopped."""
        self.site.sql("postgres", f"CREATE DATABASE {name} TEMPLATE {self.name}")
        shutil.copytree(self.folder, self.site.folder / name)
        return replace(self, name=name)

    @contextmanager
    def running(self) -> Iterator[Running]:
        pids, started = {"PostgreSQL": self.site.postgres_pid}, time.time()
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self._runtime, ignore_errors=True)
            if self.delay_ms is not None:
                route = map(str, (_RELAY_PORT, self.site.socket, self.delay_ms))
                ready = partial(listens, self.site.namespace, "127.0.0.1", _RELAY_PORT)
                relay = self._serving("relay", ["caisson_bench.harness.delay", *route], ready)
                pids[RELAY] = stack.enter_context(relay)
            for service, port in _PORTS.items():
                ready = partial(listens, self.site.namespace, "127.0.0.1", port)
                pids[service] = stack.enter_context(
                    self._serving(service, [f"caisson_{service}"], ready)
                )
            api = Api(_PORTS["api"], self._admin_key())
            token = self.folder / "token"
            if not token.exists():
                variables = {"CAISSON_URL": f"http://127.0.0.1:{_PORTS['api']}"}
                variables["CAISSON_API_KEY"] = self._admin_key()
                token.write_text(
                    self._command("worker", "token", f"--uses={self.workers}", **variables)
                )
            module = ["caisson_bench.scale.worker", str(self.workers)]
            ready = partial(self._all_heard_since, started)
            pids["simulated workers"] = stack.enter_context(self._serving("workers", module, ready))
            yield Running(api, pids)

    def _all_heard_since(self, moment: float) -> bool:
        time.sleep(0.4)
        query = f"SELECT count(*) FROM workers WHERE heartbeat_time > to_timestamp({moment})"
        return int(self.sql(query)) == self.workers

    def _admin_key(self) -> str:
        kept = self.folder / "admin-key"
        if not kept.exists():
            kept.write_text(self._command("cluster", "admin-key"))
        return kept.read_text()

    @property
    def _runtime(self) -> Path:
        return Home(self.folder).runtime

    def scheduler_socket(self) -> str:
        return f"unix:{self._runtime / Home(self.folder / 'scheduler').id}/scheduler.sock"

    def _environment(self, member: str) -> dict[str, str]:
        # A proxy has no route from here, and the settings of this host's own are not wanted.
        inherited = {
            name: text
            for name, text in os.environ.items()
            if not name.startswith("CAISSON_") and not name.lower().endswith("_proxy")
        }
        own = {
            "HOME": self.folder / member,
            "RUNTIME_DIR": self._runtime,
            "CLUSTER_HOST": "127.0.0.1",
            "CLUSTER_SCHEDULER": "127.0.0.1",
            "CLUSTER_VAULT": "127.0.0.1",
        }
        if member == "workers":
            own["CLUSTER_JOIN_TOKEN_FILE"] = self.folder / "token"
        else:
            own["CLUSTER_TLS_DIR"] = self.folder / "keys" / member
        if member in ("scheduler", "vault"):
            url = self.site.url if self.delay_ms is None else self.site.relayed_url
            own["DATABASE_URL"] = url(self.name)
        return inherited | {f"CAISSON_{name}": str(value) for name, value in own.items()}

    @contextmanager
    def _serving(self, member: str, module: list[str], ready: Callable[[], bool]) -> Iterator[int]:
        command, log = [sys.executable, "-P", "-m", *module], self.folder / f"{member}.log"
        environment = self._environment(member)
        with serving(self.site.namespace, command, log=log, ready=ready, env=environment) as pid:
            yield pid

    def _command(self, *arguments: str, **variables: str) -> str:
        """Runs `caisson` beside the vault."""
        done = subprocess.run(
            [sys.executable, "-P", "-m", "caisson", *arguments],
            env=self._environment("vault") | variables,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
        if done.returncode:
            raise RuntimeError(f"`caisson {' '.join(arguments)}` failed: {done.stderr.strip()}")
        return done.stdout.strip()
