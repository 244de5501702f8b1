"""The way from one guest connection to one host and port."""

from caisson_lib.policy import Host
from caisson_lib.policy.hosts import Address
from caisson_netgw.refusal import limited
from caisson_netgw.rights import Rights
from caisson_netgw.sandbox import Sandbox
from caisson_netgw.stream import Stream

# One to the guest and one upstream; and HTTP/2 can take another for each stream.
_SOCKETS_PER_CONNECTION = 3


class Route:
    def __init__(self, sandbox: Sandbox, host: Host, port: int) -> None:
        self.host = host
        self.port = port
        self._sandbox = sandbox
        self._addresses: set[Address] = set()

    def check(self, rights: Rights) -> None:
        """Raises unless the host, and each address that it has led to, is allowed."""
        rights.connection(self.host, self.port)
        for address in self._addresses:
            rights.resolved(address, self.port, self.host)

    async def dial(self, *, tls: bool = False, http2: bool = False) -> Stream:
        sandbox, dialer = self._sandbox, self._sandbox.worker.dialer
        most = _SOCKETS_PER_CONNECTION * sandbox.worker.settings.max_connections_per_sandbox
        if sandbox.share.sockets >= most:
            raise limited("socket-cap", f"The gateway holds {most} sockets for the sandbox.")
        stream, address = await dialer.dial(
            self.host,
            self.port,
            sandbox.share,
            lambda at: sandbox.rights.resolved(at, self.port, self.host),
        )
        try:
            self._addresses.add(address)
            self.check(sandbox.rights)
            if tls:
                await dialer.secure(stream, self.host, http2=http2)
        except BaseException:
            stream.close(reset=True)
            raise
        return stream
