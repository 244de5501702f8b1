"""What the gateway knows of one sandbox, and how a change to its policy takes effect."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import TYPE_CHECKING

import grpc

from caisson_lib.base.tasks import Tasks
from caisson_lib.policy import Host
from caisson_lib.settings.netgw import NetgwSettings
from caisson_netgw.io.fair_share import FairShare
from caisson_netgw.io.token_bucket import TokenBucket
from caisson_netgw.link.calls import unawaited
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.policy.registry_logins import RegistryLogins
from caisson_netgw.policy.secret import Secret
from caisson_netgw.sandbox.activity import NetworkActivity
from caisson_netgw.sandbox.fake_ip import FakeIps
from caisson_netgw.secrets.held_body import BodyBudget
from caisson_netgw.secrets.redact.matcher import SecretMatcher
from caisson_netgw.upstream.dialer import Dialer
from caisson_netgw.vault_client import VaultClient
from caisson_netgw.vault_client.audit import SandboxAudit
from caisson_netgw.vault_client.certificates import Certificates
from caisson_netgw.vault_client.policy_watch import PolicyWatcher
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_proto.netgw.v1.broker_pb2 import RecallNameRequest, RememberNameRequest

if TYPE_CHECKING:
    from caisson_proto.netgw.v1.broker_pb2_grpc import BrokerServiceAsyncStub

_RETIRED_BINDINGS_KEPT = 256
# Raises `Refusal` if the policy does not allow what is under way.
Check = Callable[[EffectivePolicy], object]


@dataclass(frozen=True)
class SandboxDeps:
    """What the sandboxes of one proxy share."""

    settings: NetgwSettings
    tasks: Tasks
    broker: "BrokerServiceAsyncStub"
    vault: VaultClient
    vmm: grpc.aio.Channel
    certificates: Certificates
    dialer: Dialer


class SandboxState:
    def __init__(self, sandbox_id: str, deps: SandboxDeps, idle_seconds: float) -> None:
        self.id = sandbox_id
        self.deps = deps
        self.watcher = PolicyWatcher(deps.vault, sandbox_id, self._apply)
        self.policy = self.watcher.policy
        self.share = FairShare()
        self.activity = NetworkActivity(idle_seconds)
        self.audit = SandboxAudit(deps.broker, sandbox_id)
        self.matcher = SecretMatcher()
        self.held_bodies = BodyBudget()
        self.registry_logins = RegistryLogins()
        # By their hosts, which can echo a value after it has been revoked or bound elsewhere.
        self.known_secrets: dict[tuple[str, ...], Secret] = {}
        self.new_certificates = TokenBucket(per_second=20, burst=256)
        self._fake_ips = FakeIps(deps.settings.stand_in_range)
        self._checks: dict[Check, tuple[AuditRecord, asyncio.Task[object] | None]] = {}

    @contextmanager
    def enforcing(self, check: Check, record: AuditRecord) -> Iterator[None]:
        """While the block runs, a new policy that fails the check cancels the task."""
        self._checks[check] = record, asyncio.current_task()
        try:
            yield
        finally:
            self._checks.pop(check, None)

    def fake_ip(self, host: Host) -> IPv4Address:
        address, is_new = self._fake_ips.assign(host)
        if is_new and self.policy.tunnels_by_wildcard:
            request = RememberNameRequest(sandbox_id=self.id, address=int(address), name=host.text)
            unawaited(self.deps.broker.RememberName(request))
        return address

    async def dialled_host(self, address: IPv4Address) -> Host | None:
        """What the guest meant by an address. None for a fake IP whose name is not known."""
        if address not in self._fake_ips.network:
            return Host(str(address), address)
        host = self._fake_ips.name_at(address)
        if not host and self.policy.tunnels_by_wildcard:
            request = RecallNameRequest(sandbox_id=self.id, address=int(address))
            name = (await self.deps.broker.RecallName(request)).name
            return Host(name) if name else None
        return host

    def _apply(self, policy: EffectivePolicy) -> None:
        self.policy = policy
        self._fake_ips.list_names(policy.listed_names)
        self.matcher.add_values([each for secret in policy.secrets for each in secret.hidden])
        for secret in policy.secrets:
            self.known_secrets.pop(secret.hosts, None)
            self.known_secrets[secret.hosts] = secret
        for hosts in list(self.known_secrets)[: -len(policy.secrets) - _RETIRED_BINDINGS_KEPT]:
            del self.known_secrets[hosts]
        ended = set()
        for check, (record, task) in list(self._checks.items()):
            try:
                check(policy)
            except Refusal as refusal:
                del self._checks[check]
                if task and task not in ended:
                    ended.add(task)
                    task.cancel()
                    refusal.message = f"Ended by a change of policy. {refusal.message}"
                    self.audit.refuse(record, refusal)
