"""The way from one guest connection to one host and port."""

from caisson_lib.policy import Host
from caisson_lib.policy.hosts import Address
from caisson_netgw.io.stream import Stream
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.refusal import limited
from caisson_netgw.sandbox.state import SandboxState
from caisson_netgw.upstream.dialer import Dialled
from caisson_netgw.upstream.proxy import ForwardedOrigin

# One to the guest and one upstream; and HTTP/2 can take another for each stream.
_SOCKETS_PER_CONNECTION = 3


class Route:
    def __init__(self, sandbox: SandboxState, host: Host, port: int) -> None:
        self.host = host
        self.port = port
        self._sandbox = sandbox
        self.addresses: set[Address | None] = set()

    def check(self, policy: EffectivePolicy) -> None:
        """Raises unless the host, and each address that it has led to, is allowed."""
        policy.connection(self.host, self.port)
        for address in self.addresses:
            policy.resolved(address, self.port, self.host)

    async def dial_origin(self, *, tls: bool, http2: bool) -> Stream | ForwardedOrigin:
        stream, _, forwarder = await self.dial(plain_http=not tls)
        if forwarder:
            return ForwardedOrigin(stream, forwarder, self.host, self.port)
        if tls:
            try:
                await self._sandbox.deps.dialer.secure(stream, self.host, http2=http2)
            except BaseException:
                stream.close(reset=True)
                raise
        return stream

    async def dial(self, *, plain_http: bool = False) -> Dialled:
        sandbox = self._sandbox
        most = _SOCKETS_PER_CONNECTION * sandbox.deps.settings.max_connections_per_sandbox
        if sandbox.share.sockets >= most:
            raise limited("socket-cap", f"The gateway holds {most} sockets for the sandbox.")
        dialled = await sandbox.deps.dialer.dial(
            self.host,
            self.port,
            sandbox.share,
            lambda at: sandbox.policy.resolved(at, self.port, self.host),
            plain_http=plain_http,
        )
        try:
            self.addresses.update(dialled.addresses)
            self.check(sandbox.policy)
        except BaseException:
            dialled.stream.close(reset=True)
            raise
        return dialled
