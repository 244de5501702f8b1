"""What the gateway knows of one sandbox, and how a change to its rights takes effect."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import TYPE_CHECKING

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_lib.policy import Host
from caisson_lib.policy.rules import allowed_rules
from caisson_lib.settings.netgw import NetgwSettings
from caisson_netgw.io.fair_share import Bucket, Share
from caisson_netgw.policy.effective import Rights
from caisson_netgw.policy.refusal import Refusal, vault_unavailable
from caisson_netgw.policy.secret import Secret
from caisson_netgw.sandbox.activity import Use
from caisson_netgw.sandbox.fake_ip import StandIns
from caisson_netgw.sandbox.name_cache import NameStore
from caisson_netgw.secrets.redact.matcher import Needles
from caisson_netgw.upstream.dialer import Dialer
from caisson_netgw.vault_client.audit import AuditLog, Trail
from caisson_netgw.vault_client.certificates import Certificates
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_proto.vault.v1.gateway_pb2 import GetRightsRequest, GetRightsResponse
from caisson_proto.vault.v1.grant_pb2 import Grant

if TYPE_CHECKING:
    from caisson_proto.vault.v1.gateway_pb2_grpc import GatewayServiceAsyncStub

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1
_RETIRED_BINDINGS_KEPT = 256


def new_trace_id() -> str:
    return os.urandom(16).hex()


@dataclass(frozen=True)
class Worker:
    """What all sandboxes share."""

    id: str
    settings: NetgwSettings
    tasks: Tasks
    vault: "GatewayServiceAsyncStub"
    audit_log: AuditLog
    certificates: Certificates
    dialer: Dialer
    names: NameStore


class Hold:
    """While its block runs, new rights that fail the check cancel the task."""

    def __init__(
        self, holds: set["Hold"], check: Callable[[Rights], object], record: AuditRecord
    ) -> None:
        self.check = check
        self.record = record
        self.task = asyncio.current_task()
        self._holds = holds

    def __enter__(self) -> None:
        self._holds.add(self)

    def __exit__(self, *_: object) -> None:
        self._holds.discard(self)


class Sandbox:
    def __init__(self, sandbox_id: str, worker: Worker) -> None:
        self.id = sandbox_id
        self.worker = worker
        self.grant = Grant()
        self.rights = Rights(self.grant, None)
        # Called when `waiting` may have changed.
        self.on_change: Callable[[], None] | None = None
        self.share = Share()
        self.use = Use()
        self.trail = Trail(worker.audit_log, sandbox_id)
        self.needles = Needles()
        # By their hosts, which can echo a value after it has been revoked or bound elsewhere.
        self.ever_held: dict[tuple[str, ...], Secret] = {}
        self.new_certificates = Bucket(per_second=20, burst=256)
        self._stand_ins = StandIns(worker.settings.stand_in_range)
        self._holds: set[Hold] = set()
        self._answer: GetRightsResponse | None = None
        self._vault_failed = False
        self._fetcher: asyncio.Task[None] | None = None
        self._next_fetch: asyncio.Future[bool] | None = None

    @property
    def waiting(self) -> bool:
        """Whether the rights are on their way, so that traffic had better wait than be refused."""
        return not self.rights.known and not self._vault_failed

    def bind(self, grant: Grant) -> None:
        same_holder = _holder(grant) == _holder(self.grant)
        answer = self._answer if same_holder and allowed_rules(grant.policy) else None
        rights = Rights(grant, answer)
        self.grant, self._answer, self._vault_failed = grant, answer, False
        self.trail.scope = grant.scope
        self._stand_ins.list_names(rights.listed_names)
        self._apply(rights)
        self.refresh()

    def refresh(self) -> "asyncio.Future[bool]":
        """Fetches the rights again. The future tells whether a fetch begun after now worked."""
        if not self._next_fetch:
            self._next_fetch = asyncio.get_running_loop().create_future()
        if not self._fetcher or self._fetcher.done():
            self._fetcher = self.worker.tasks.spawn(self._fetch_while_asked())
        return self._next_fetch

    async def refreshed(self) -> None:
        if not await asyncio.shield(self.refresh()):
            raise vault_unavailable()

    def holding(self, check: Callable[[Rights], object], record: AuditRecord) -> Hold:
        return Hold(self._holds, check, record)

    def stand_in(self, host: Host) -> IPv4Address:
        address, news = self._stand_ins.give(host)
        if news and self.rights.tunnels_by_wildcard:
            self.worker.names.remember(self.grant.scope, address, host.text)
        return address

    async def dialled_host(self, address: IPv4Address) -> Host | None:
        """What the guest meant by an address. None for a stand-in whose name is not known."""
        if address not in self._stand_ins.network:
            return Host(str(address), address)
        host = self._stand_ins.name_at(address)
        if not host and self.rights.tunnels_by_wildcard:
            name = await self.worker.names.recall(self.grant.scope, address)
            return Host(name) if name else None
        return host

    def close(self) -> None:
        self.on_change = None
        if self._fetcher:
            self._fetcher.cancel()

    async def _fetch_while_asked(self) -> None:
        while self._next_fetch:
            fetch, self._next_fetch = self._next_fetch, None
            worked = await self._fetch()
            fetch.set_result(worked)
            if not worked:
                await asyncio.sleep(_RETRY_SECONDS)
                self.refresh()

    async def _fetch(self) -> bool:
        grant = self.grant
        if not allowed_rules(grant.policy):
            return True
        request = GetRightsRequest(worker_id=self.worker.id, sandbox_id=self.id, scope=grant.scope)
        try:
            answer = await self.worker.vault.GetRights(request)
            if grant is self.grant and answer != self._answer:
                self._apply(Rights(grant, answer))
                self._answer = answer
        except CaissonError as error:
            if not self._vault_failed:
                log.warning("cannot get rights", extra={"sandbox": self.id, "error": error.message})
            self._vault_failed = True
            if self.on_change:
                self.on_change()
            return False
        self._vault_failed = False
        return True

    def _apply(self, rights: Rights) -> None:
        self.rights = rights
        self.needles.add_values(
            [(s.value, s.placeholder, s.depth) for s in rights.secrets if not s.readable]
        )
        for secret in rights.secrets:
            self.ever_held.pop(secret.hosts, None)
            self.ever_held[secret.hosts] = secret
        for hosts in list(self.ever_held)[: -len(rights.secrets) - _RETIRED_BINDINGS_KEPT]:
            del self.ever_held[hosts]
        ended = set()
        for hold in list(self._holds):
            try:
                hold.check(rights)
            except Refusal as refusal:
                self._holds.discard(hold)
                if hold.task and hold.task not in ended:
                    ended.add(hold.task)
                    hold.task.cancel()
                    refusal.message = f"Ended by a change of rights. {refusal.message}"
                    self.trail.refuse(hold.record, refusal)
        if self.on_change:
            self.on_change()


def _holder(grant: Grant) -> object:
    """All of a grant that the vault's answer depends on."""
    return grant.scope, grant.placeholders, grant.policy.header_set
