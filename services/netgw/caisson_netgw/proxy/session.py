"""What the requests of one guest connection share: above all, the one host that they are for."""

from typing import NamedTuple

from caisson_lib.base.tasks import Tasks
from caisson_lib.policy import Host
from caisson_netgw.io.stream import Stream
from caisson_netgw.policy import request_checks
from caisson_netgw.policy.effective import Rights
from caisson_netgw.protocols.http1 import Http1Origin
from caisson_netgw.protocols.messages import Request
from caisson_netgw.proxy.origin_pool import Origin
from caisson_netgw.proxy.route import Route
from caisson_netgw.sandbox.state import Sandbox
from caisson_proto.api.v1.audit_pb2 import AuditRecord


class Terms(NamedTuple):
    """What follows from the rights for this host, worked out once."""

    rights: Rights
    narrows: bool
    scrubs: bool


class Session:
    def __init__(
        self, sandbox: Sandbox, record: AuditRecord, server_name: Host | None, *, http2: bool
    ) -> None:
        """With no server name it is plain HTTP, and the first request names the host."""
        self.sandbox = sandbox
        self.record = record
        self.port = record.port
        self.tls = server_name is not None
        self.http2 = http2
        self.requests = 0
        self.tasks = Tasks()
        self.origin = Origin(self._dial, sandbox.share, self.tasks, h2c=http2 and not self.tls)
        self._route = Route(sandbox, server_name, self.port) if server_name else None
        self._terms: Terms | None = None
        record.protocol = "https" if self.tls else "http"

    def host_for(self, request: Request) -> Host:
        if not self._route:
            host, _ = request_checks.named_host(request.values.get(b"host"), self.port)
            self._route = Route(self.sandbox, host, self.port)
            self.record.host = host.text
        return self._route.host

    def terms(self, host: Host) -> Terms:
        rights = self.sandbox.rights
        if not self._terms or self._terms.rights is not rights:
            rights.connection(host, self.port)
            scrubs = request_checks.must_scrub(self.sandbox.ever_held.values(), host)
            self._terms = Terms(rights, rights.narrows(host, self.port), scrubs)
        return self._terms

    def check(self, rights: Rights) -> None:
        """Raises if the connection was allowed and no longer is."""
        if self._route and self._terms:
            self._route.check(rights)

    async def _dial(self) -> Stream | Http1Origin:
        assert self._route
        return await self._route.dial_origin(tls=self.tls, http2=self.http2)
