"""What the requests of one guest connection share: above all, the one host that they are for."""

from typing import NamedTuple

from caisson_lib.base.tasks import Tasks
from caisson_lib.policy import Host
from caisson_lib.policy.hosts import Address
from caisson_netgw.io.stream import Stream
from caisson_netgw.policy import recorded_requests, request_checks
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.protocols.http import HttpRequest
from caisson_netgw.protocols.http1 import Http1Origin
from caisson_netgw.proxy.origin_pool import OriginPool
from caisson_netgw.proxy.route import Route
from caisson_netgw.sandbox.state import SandboxState
from caisson_proto.api.v1.audit_pb2 import AuditRecord


class HostPolicy(NamedTuple):
    """What follows from the policy for this host, worked out once."""

    policy: EffectivePolicy
    narrows: bool
    redacts: bool


class HttpSession:
    def __init__(
        self, sandbox: SandboxState, record: AuditRecord, server_name: Host | None, *, http2: bool
    ) -> None:
        """With no server name it is plain HTTP, and the first request names the host."""
        self.sandbox = sandbox
        self.record = record
        self.port = record.port
        self.tls = server_name is not None
        self.http2 = http2
        self.requests = 0
        self.tasks = Tasks()
        self.origins = OriginPool(self._dial, sandbox.share, self.tasks, h2c=http2 and not self.tls)
        self._route = Route(sandbox, server_name, self.port) if server_name else None
        self._host_policy: HostPolicy | None = None
        self._has_dialled = False
        record.protocol = "https" if self.tls else "http"

    def host_for(self, request: HttpRequest) -> Host:
        if not self._route:
            host, _ = request_checks.named_host(request.values.get(b"host"), self.port)
            self._route = Route(self.sandbox, host, self.port)
            self.record.host = host.text
        return self._route.host

    def host_policy(self, host: Host) -> HostPolicy:
        policy = self.sandbox.policy
        if not self._host_policy or self._host_policy.policy is not policy:
            policy.connection(host, self.port)
            redacts = request_checks.must_redact(self.sandbox.known_secrets.values(), host)
            self._host_policy = HostPolicy(policy, policy.narrows(host, self.port), redacts)
        return self._host_policy

    def check(self, policy: EffectivePolicy) -> None:
        """Raises if the connection was allowed and no longer is."""
        if self._route and self._host_policy:
            self._route.check(policy)
        if self._has_dialled:
            recorded_requests.check_online(policy, "A connection to the host")

    @property
    def addresses(self) -> set[Address | None]:
        """Those that the host's name has led to."""
        return self._route.addresses if self._route else set()

    async def _dial(self) -> Stream | Http1Origin:
        assert self._route
        self._has_dialled = True
        recorded_requests.check_online(self.sandbox.policy, "A connection to the host")
        return await self._route.dial_origin(tls=self.tls, http2=self.http2)
