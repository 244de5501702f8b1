"""Tunnels through the operator's HTTP proxy."""

import base64
from urllib.parse import unquote_to_bytes, urlsplit

from caisson_lib.policy import Host
from caisson_lib.policy.hosts import Address
from caisson_netgw.http.http1 import Http1Origin
from caisson_netgw.http.messages import Request, field
from caisson_netgw.http.syntax import BadMessage
from caisson_netgw.refusal import failed
from caisson_netgw.stream import Stream


class Proxy:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.host = parts.hostname or ""
        self.port = parts.port or 80
        self._fields = []
        if parts.username is not None:
            login = base64.b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
            self._fields.append(field(b"Proxy-Authorization", b"Basic " + login))

    async def open_tunnel(self, stream: Stream, address: Address, port: int) -> None:
        """Names the vetted address, since the proxy might resolve a name to another."""
        target = f"{Host(str(address))}:{port}".encode()
        proxy = Http1Origin(stream)
        proxy.send(Request(b"CONNECT", target, b"1.1", [field(b"Host", target), *self._fields]))
        await proxy.finish([])
        try:
            response = await proxy.response()
        except BadMessage as error:
            raise failed(f"The upstream proxy's response {error}.") from None
        if not 200 <= response.status < 300:
            raise failed(f"The upstream proxy refused the connection with {response.status}.")
