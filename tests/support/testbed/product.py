"""A whole installation whose only network is the small internet."""

import asyncio
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from caisson import Client, Sandbox
from caisson_bench.harness.namespaces import Namespace
from caisson_bench.harness.processes import serving
from caisson_host.installation import health
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.netgw.v1 import network_pb2
from caisson_proto.netgw.v1.network_pb2_grpc import NetworkServiceStub
from caisson_vmm.images import Images
from tests.support.installation import CACHE, PATIENCE, Installation
from tests.support.testbed.internet import small_internet


class Product:
    """Use it from a thread that has entered `internet.worker`."""

    def __init__(self, internet, installation):
        self.internet = internet
        self.installation = installation
        self.cli = installation.cli
        self.client = Client(installation.url, installation.api_key)
        self.api_port = urlsplit(installation.url).port

    def complaints(self):
        return self.installation.complaints()

    def sandbox(self, template=None, **options):
        return Sandbox.create(template, client=self.client, **options)

    def namespace_of(self, box):
        networks = self._ask_netgw("ListNetworks", network_pb2.ListNetworksRequest()).networks
        (path,) = (each.namespace_path for each in networks if each.sandbox_id == box.id)
        return Namespace(Path(path))

    def guest_trust(self):
        return self._ask_netgw("GetTrust", network_pb2.GetTrustRequest()).trust

    def audit(self, box):
        return list(self.client.audit.records(box.id))

    def without(self, service):
        return self.installation.killed(service)

    @contextmanager
    def netgw_with(self, **settings):
        self._restart_netgw(settings)
        try:
            yield
        finally:
            self._restart_netgw(self.internet.netgw_settings)

    @contextmanager
    def netgw_without(self, guard):
        """Stands a patched netgw in for the real one, which has no switch for its guards."""
        home = self.installation.home
        with (
            self.without("netgw"),
            serving(
                self.internet.worker,
                [sys.executable, "-P", Path(__file__).with_name("unguarded_netgw.py"), guard],
                log=home.path / "logs/unguarded-netgw.log",
                ready=lambda: health.is_serving(home, "netgw"),
                env=self.installation.env,
            ),
        ):
            yield

    def _restart_netgw(self, settings):
        with self.without("netgw"):
            self.installation.configure({"netgw": settings})

    def _ask_netgw(self, method, request):
        with health.connect(self.installation.home, "netgw") as channel:
            call = getattr(NetworkServiceStub(channel), method)
            return call(request, timeout=PATIENCE, wait_for_ready=True)


@contextmanager
def product_on_small_internet(templates=("base",), pool_size=0):
    # The installation will have no way to Debian's archive.
    for template in templates:
        asyncio.run(Images(CACHE, VmmSettings()).build(template, print))
    with small_internet() as internet:
        settings = {"netgw": internet.netgw_settings, "scheduler": {"pool_size": pool_size}}
        with Installation(settings, namespace=internet.worker.path) as installation:
            product = Product(internet, installation)
            with product.client:
                yield product
