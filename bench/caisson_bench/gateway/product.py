"""A real netgw, vault and PostgreSQL, driven as the scheduler and the vmm would drive them."""

import os
import secrets
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import dns.resolver
import grpc

from caisson_bench.gateway import origin
from caisson_bench.gateway.load import Route
from caisson_bench.harness.namespaces import Namespace
from caisson_bench.harness.process_tree import proportional_bytes
from caisson_bench.harness.processes import serving
from caisson_host.installation import postgres
from caisson_lib.base.guest_network import GATEWAY_ADDRESS
from caisson_lib.base.home import Home
from caisson_lib.rpc.caller import METADATA_KEY
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.api.v1 import audit_pb2, audit_pb2_grpc, secret_pb2, secret_pb2_grpc
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.policy_pb2 import Policy, Rule
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN
from caisson_proto.netgw.v1 import network_pb2, network_pb2_grpc
from caisson_proto.vault.v1 import gateway_pb2, gateway_pb2_grpc, grant_pb2, grant_pb2_grpc

_SECRET = "TOKEN"
_ADMIN = ((METADATA_KEY, Caller(key_id="bench", role=ROLE_ADMIN).SerializeToString()),)
_TIMEOUT_SECONDS = 60


class Gateway:
    def __init__(self, vault: grpc.Channel, netgw: grpc.Channel, netgw_pid: int) -> None:
        self._vault = vault
        self._networks = network_pb2_grpc.NetworkServiceStub(netgw)
        self._netgw_pid = netgw_pid

    def set_secret(self, value: str) -> None:
        binding = secret_pb2.Binding(hosts=[origin.HOST])
        request = secret_pb2.SetSecretRequest(name=_SECRET, value=value, binding=binding)
        secret_pb2_grpc.SecretServiceStub(self._vault).SetSecret(request, metadata=_ADMIN)

    @contextmanager
    def sandbox(self) -> Iterator[Route]:
        """A network that is allowed the origin and granted the secret.

        It has no VM: netgw serves a host process in the namespace as it would the guest.
        """
        sandbox_id = secrets.token_hex(10)
        request = grant_pb2.IssueGrantRequest(
            sandbox_id=sandbox_id,
            worker_id=VmmSettings().worker_id,
            policy=Policy(allow=[Rule(host=origin.HOST)]),
            secrets=[_SECRET],
        )
        grant = grant_pb2_grpc.GrantServiceStub(self._vault).IssueGrant(request).grant
        authority = gateway_pb2_grpc.GatewayServiceStub(self._vault).GetAuthority(
            gateway_pb2.GetAuthorityRequest()
        )
        network = self._networks.CreateNetwork(
            network_pb2.CreateNetworkRequest(sandbox_id=sandbox_id, grant=grant)
        )
        try:
            inside = Namespace(Path(network.namespace_path))
            trust = authority.root_pem.decode()
            yield Route(inside, _stand_in(inside), 443, trust, grant.placeholders[_SECRET])
        finally:
            self._networks.DeleteNetwork(network_pb2.DeleteNetworkRequest(sandbox_id=sandbox_id))

    def audited_uses(self) -> int:
        audit = audit_pb2_grpc.AuditServiceStub(self._vault)
        return sum(
            record.count or 1
            for batch in audit.ReadAudit(audit_pb2.ReadAuditRequest(), metadata=_ADMIN)
            for record in batch.records
            if record.outcome == audit_pb2.AUDIT_OUTCOME_ALLOWED and _SECRET in record.secrets
        )

    def resident_bytes(self) -> int:
        return proportional_bytes(self._netgw_pid)


def _stand_in(sandbox: Namespace) -> str:
    resolver = dns.resolver.Resolver(configure=False)
    resolver.nameservers = [GATEWAY_ADDRESS]
    with sandbox.entered():
        return str(resolver.resolve(origin.HOST, lifetime=_TIMEOUT_SECONDS)[0])


def _accepts(target: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(target.removeprefix("unix:")) == 0


@contextmanager
def running_gateway(worker: Namespace, folder: Path, origin_root: Path) -> Iterator[Gateway]:
    home = Home(folder.resolve() / "home")
    env = {name: text for name, text in os.environ.items() if not name.startswith("CAISSON_")} | {
        "CAISSON_HOME": str(home.path),
        "CAISSON_NETGW_ALLOW_PRIVATE": f'["{origin.ADDRESS}/32"]',
        "CAISSON_NETGW_HOSTS": f'{{"{origin.HOST}" = "{origin.ADDRESS}"}}',
        "CAISSON_NETGW_STAND_IN_RANGE": "198.18.0.0/15",
        "CAISSON_NETGW_UPSTREAM_CA": str(origin_root),
    }
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, home.runtime, ignore_errors=True)
        ready = partial(postgres.accepts_connections, home)
        stack.enter_context(
            serving(worker, postgres.command(home), log=folder / "postgres.log", ready=ready)
        )
        pids, channels = {}, {}
        for name in ("vault", "netgw"):
            command = [sys.executable, "-P", "-m", f"caisson_{name}"]
            ready = partial(_accepts, home.socket(name))
            pids[name] = stack.enter_context(
                serving(worker, command, log=folder / f"{name}.log", ready=ready, env=env)
            )
            channels[name] = stack.enter_context(grpc.insecure_channel(home.socket(name)))
        yield Gateway(channels["vault"], channels["netgw"], pids["netgw"])
