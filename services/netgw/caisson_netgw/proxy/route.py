"""The way from one guest connection to one host and port."""

from caisson_lib.policy import Host
from caisson_lib.policy.hosts import Address
from caisson_netgw.io.stream import Stream
from caisson_netgw.policy.effective import Rights
from caisson_netgw.policy.refusal import limited
from caisson_netgw.sandbox.state import Sandbox
from caisson_netgw.upstream.dialer import Dialled
from caisson_netgw.upstream.forwarding import ForwardedOrigin

# One to the guest and one upstream; and HTTP/2 can take another for each stream.
_SOCKETS_PER_CONNECTION = 3


class Route:
    def __init__(self, sandbox: Sandbox, host: Host, port: int) -> None:
        self.host = host
        self.port = port
        self._sandbox = sandbox
        self._addresses: set[Address | None] = set()

    def check(self, rights: Rights) -> None:
        """Raises unless the host, and each address that it has led to, is allowed."""
        rights.connection(self.host, self.port)
        for address in self._addresses:
            rights.resolved(address, self.port, self.host)

    async def dial(self) -> Stream:
        return (await self._dial()).stream

    async def dial_origin(self, *, tls: bool, http2: bool) -> Stream | ForwardedOrigin:
        stream, _, forwarder = await self._dial(plain_http=not tls)
        if forwarder:
            return ForwardedOrigin(stream, forwarder, self.host, self.port)
        if tls:
            try:
                await self._sandbox.worker.dialer.secure(stream, self.host, http2=http2)
            except BaseException:
                stream.close(reset=True)
                raise
        return stream

    async def _dial(self, *, plain_http: bool = False) -> Dialled:
        sandbox = self._sandbox
        most = _SOCKETS_PER_CONNECTION * sandbox.worker.settings.max_connections_per_sandbox
        if sandbox.share.sockets >= most:
            raise limited("socket-cap", f"The gateway holds {most} sockets for the sandbox.")
        dialled = await sandbox.worker.dialer.dial(
            self.host,
            self.port,
            sandbox.share,
            lambda at: sandbox.rights.resolved(at, self.port, self.host),
            plain_http=plain_http,
        )
        try:
            self._addresses.update(dialled.addresses)
            self.check(sandbox.rights)
        except BaseException:
            dialled.stream.close(reset=True)
            raise
        return dialled
