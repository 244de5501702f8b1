"""Two namespaces joined by one link: the product's, and the test hosts'. Neither has another."""

import secrets
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from caisson_bench.harness.namespaces import Namespace, new_namespace
from tests.support.needs import uses
from tests.support.testbed import addresses, streams
from tests.support.testbed.capture import capture
from tests.support.testbed.docker_hub import DockerHub
from tests.support.testbed.git import GitServer
from tests.support.testbed.ledger import Ledger, eventually
from tests.support.testbed.listening import Listening
from tests.support.testbed.packages import Repositories
from tests.support.testbed.pages import Pages
from tests.support.testbed.resolver import Resolver
from tests.support.testbed.web import Web


@dataclass(frozen=True)
class Internet:
    worker: Namespace
    hosts: Namespace
    ledger: Ledger
    resolver: Resolver
    web: Web
    pages: Pages
    git: GitServer
    repositories: Repositories
    hub: DockerHub
    # What answers for each name, where that is not `pages`.
    sites: dict

    @property
    def netgw_settings(self):
        return {
            "allow_private": addresses.PUBLIC,
            "stand_in_range": addresses.STAND_INS,
            "resolvers": [addresses.RESOLVER],
            "upstream_ca": str(self.web.authority.root),
        }

    def settle(self):
        """Returns once every packet that has reached a test host is in the ledger."""
        marker = secrets.token_hex(8)
        with self.worker.entered(), socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.sendto(marker.encode(), (addresses.API, 9))
        assert eventually(lambda: self.ledger.saw(marker))


def _assign(address, device):
    return f"address add {address} dev {device}" + (" nodad" if ":" in address else "")


def _wire(worker, hosts):
    for namespace in (worker, hosts):
        namespace.sysctl("ipv6/conf/default/accept_dad", 0)
    worker.connect("uplink", hosts, "eth0")
    own = (addresses.WORKER, addresses.WORKER_V6)
    for namespace, device, near, far in (
        (worker, "uplink", own, addresses.ALL),
        (hosts, "eth0", addresses.ALL, own),
    ):
        # A route to each host and no default route: no packet can be sent to anyone else.
        namespace.ip(
            *(_assign(address, device) for address in near),
            *(f"route replace {address} dev {device}" for address in far),
        )


@contextmanager
def small_internet():
    uses("root")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="caisson-testbed-")))
        worker, hosts = (stack.enter_context(new_namespace()) for _ in range(2))
        _wire(worker, hosts)
        ledger, pages, git = Ledger(), Pages(), GitServer(folder)
        repositories = Repositories(folder)
        sites = {"git.test": git, "api.github.com": git.api}
        sites |= dict.fromkeys(repositories.sites, repositories)
        hub = DockerHub()
        sites |= dict.fromkeys(hub.sites, hub)
        web = Web(folder, ledger, lambda request: sites.get(request.site, pages)(request))
        listening = stack.enter_context(Listening())
        with hosts.entered():
            capture(listening, ledger)
            resolver = Resolver(listening)
            for address in addresses.WEB:
                listening.tcp(address, 80, web.plain)
                listening.tcp(address, 443, web.secure)
                listening.tcp(address, 8443, web.secure)
            database = streams.database_origin(ledger)
            for address in (addresses.DATABASE, addresses.API, addresses.FORBIDDEN):
                for port in (addresses.DATABASE_PORT, addresses.DATABASE_PORT + 1):
                    listening.tcp(address, port, database)
            stack.enter_context(streams.grpc_origin(web.certificate, ledger))
            stack.enter_context(streams.websocket_origin(web.certificate, ledger))
        with worker.entered():
            for address in ("127.0.0.1", "::1", addresses.WORKER):
                listening.tcp(address, addresses.WORKER_PORT, web.plain)
        yield Internet(worker, hosts, ledger, resolver, web, pages, git, repositories, hub, sites)
