"""Two control machines and two workers on one switch, with PostgreSQL and SeaweedFS.

The workers also have a link of their own to the small internet, so that one can be cut off from
the cluster and still be seen if its sandboxes act.
"""

import asyncio
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from caisson import Client
from caisson_bench.harness.namespaces import new_namespace
from caisson_lib.settings.store import StoreSettings
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images import Images
from caisson_vmm.store.buckets.s3 import S3Bucket
from tests.support.cluster.database import Database
from tests.support.cluster.machine import Machine
from tests.support.installation import CACHE, PATIENCE, wait_for
from tests.support.seaweedfs import SeaweedFS
from tests.support.testbed import addresses
from tests.support.testbed.internet import small_internet

SWITCH = "10.77.0.1"
CONTROL = {"east": "10.77.0.11", "west": "10.77.0.12"}
WORKERS = {"one": "10.77.0.21", "two": "10.77.0.22"}
# As the test hosts see them.
OUTSIDE = {"one": addresses.WORKER, "two": "203.0.113.201"}
LEASE_SECONDS = 12
_REPLICAS = {"scheduler": list(CONTROL.values()), "vault": list(CONTROL.values())}


class Cluster:
    """Use it from a thread that has entered `switch`."""

    def __init__(self, stack):
        self._enter = enter = stack.enter_context
        self.keys = Path(enter(tempfile.TemporaryDirectory(prefix="caisson-keys-")))
        self.internet = enter(small_internet())
        self.switch = enter(new_namespace())
        self.switch.ip(
            "link add name switch type bridge",
            f"address add {SWITCH}/24 dev switch",
            "link set dev switch up",
        )
        self.database = enter(Database(self.switch, SWITCH))
        self.store = enter(SeaweedFS(self.switch.path, SWITCH))
        self.store_settings = self.store.settings(timeout_seconds=5)
        self.bucket = S3Bucket(StoreSettings(**self.store_settings), 30, self.store.env)
        self.control = [self._control_machine(name) for name in CONTROL]
        self.workers = {name: self._worker(name) for name in WORKERS}
        self.machines = [*self.control, *self.workers.values()]

    def start(self):
        """By the steps of docs/operating/cluster.md."""
        first = self.control[0]
        first.cli("cluster", "init", self.keys)
        for machine in self.control:
            machine.launch()
        for machine in self.control:
            machine.wait_ready()
        self.api_key = first.cli("cluster", "admin-key").stdout.strip()
        self.urls = [f"http://{address}:8470" for address in CONTROL.values()]
        first.env |= {"CAISSON_URL": self.urls[0], "CAISSON_API_KEY": self.api_key}
        first.env["CAISSON_ALLOW_HTTP"] = "1"
        self.cli = first.cli
        self.clients = [
            self._enter(Client(url, self.api_key, allow_http=True)) for url in self.urls
        ]
        self.client = self.clients[0]
        for worker in self.workers.values():
            (worker.home.path / "token").write_text(self.cli("worker", "token").stdout)
            worker.launch()
        for worker in self.workers.values():
            worker.wait_ready()
        wait_for(lambda: sum(bool(w.platform) for w in self.client.workers.list()) == 2, "workers")

    def worker_record(self, name):
        return next((each for each in self.client.workers.list() if each.id == name), None)

    @contextmanager
    def cut_off(self, machine):
        """Its packets vanish, and no connection is closed."""
        self.switch.ip(f"link set dev {machine.name} nomaster")
        try:
            yield
        finally:
            self.switch.ip(f"link set dev {machine.name} master switch")

    def complaints(self):
        return "\n".join(line for machine in self.machines for line in machine.odd_lines())

    def _plugged_in(self, name, address, namespace):
        self.switch.connect(name, namespace, "cluster")
        self.switch.ip(f"link set dev {name} master switch")
        namespace.ip(f"address add {address}/24 dev cluster")
        return name, namespace, address

    def _control_machine(self, name):
        tables = {
            "database_url": self.database.url,
            "cluster": _REPLICAS | {"certificate_seconds": 360},
            "api": {
                "host": CONTROL[name],
                "behind_tls_proxy": True,
                "e2b_default_template": "base",
            },
            "scheduler": {
                "pool_size": 0,
                "reconcile_seconds": 1,
                "worker_timeout_seconds": LEASE_SECONDS,
                "worker_lost_seconds": 3600,
                "default_memory_mib": 256,
            },
        }
        place = self._plugged_in(name, CONTROL[name], self._enter(new_namespace()))
        machine = self._enter(Machine(*place, ("vault", "scheduler", "api"), tables))
        for service, env in machine.env_of.items():
            env["CAISSON_CLUSTER_TLS_DIR"] = str(self.keys / service)
        return machine

    def _worker(self, name):
        namespace, hosts = self.internet.worker, self.internet.hosts
        if OUTSIDE[name] != addresses.WORKER:
            namespace = self._enter(new_namespace())
            namespace.connect("uplink", hosts, name)
            hosts.ip(f"route add {OUTSIDE[name]} dev {name}")
            namespace.ip(
                f"address add {OUTSIDE[name]} dev uplink",
                *(f"route add {each} dev uplink" for each in (addresses.API, addresses.RESOLVER)),
            )
        tables = {
            "cluster": _REPLICAS | {"join_token_file": "token", "allow_emulation": True},
            "vmm": {
                "aslr_in_emulation": False,
                "worker_id": name,
                "memory_mib": 2048,
                "cache_dir": CACHE,
                "boot_timeout_seconds": PATIENCE,
            },
            "store": self.store_settings,
            "netgw": self.internet.netgw_settings,
        }
        place = self._plugged_in(name, WORKERS[name], namespace)
        return self._enter(Machine(*place, ("netgw", "vmm"), tables, self.store.env))


@contextmanager
def running_cluster():
    # The workers will have no way to Debian's archive.
    asyncio.run(Images(CACHE, VmmSettings()).build("base", print))
    with ExitStack() as stack:
        cluster = Cluster(stack)
        with cluster.switch.entered():
            try:
                cluster.start()
            except BaseException:
                print(cluster.complaints())
                raise
            yield cluster
