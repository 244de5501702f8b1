"""Tunnels and plain HTTP through the operator's HTTP proxy."""

from caisson_lib.model.upstream_proxy import ERROR_HEADER, UpstreamProxy, is_denial
from caisson_lib.policy import Host
from caisson_netgw.io.stream import Stream
from caisson_netgw.policy.forwarding import end_to_end, for_proxy, is_from_proxy, may_quote_request
from caisson_netgw.policy.refusal import Refusal, failed
from caisson_netgw.protocols.http import Field, HttpRequest, HttpResponse, field
from caisson_netgw.protocols.http1 import Http1Origin
from caisson_netgw.protocols.syntax import BadMessage

_WITHHELD = b"Caisson gateway: The page was withheld, as it could be the upstream proxy's own.\n"


class NoTunnel(Exception):
    """The fault is not with the host, so its other addresses would fare no better."""

    def __init__(self, refusal: Refusal, *, denied: bool = False) -> None:
        self.refusal = refusal
        # By the proxy's rules, which may allow another form of the request.
        self.denied = denied


async def open_tunnel(proxy: UpstreamProxy, stream: Stream, target: str) -> None:
    request = HttpRequest(b"CONNECT", target.encode(), b"1.1", [field(b"Host", target.encode())])
    if proxy.authorization:
        request.put(b"Proxy-Authorization", proxy.authorization)
    side = Http1Origin(stream)
    side.send(request)
    await side.finish([])
    try:
        response = await side.response()
    except BadMessage as error:
        raise NoTunnel(failed(f"The upstream proxy's response {error}.")) from None
    status = response.status
    if not 200 <= status < 300:
        refusal = failed(proxy.explain(target, status, response.values.get(ERROR_HEADER, b"")))
        raise refusal if status >= 500 else NoTunnel(refusal, denied=is_denial(status))


class ForwardedOrigin(Http1Origin):
    """A connection to the proxy, for one host and port."""

    def __init__(self, stream: Stream, proxy: UpstreamProxy, host: Host, port: int) -> None:
        super().__init__(stream)
        self._proxy = proxy
        self._host = host
        self._port = port
        # What is left to read of a body that replaces the real one.
        self._substitute: bytes | None = None

    def send(self, request: HttpRequest) -> None:
        super().send(for_proxy(request, self._host, self._port, self._proxy.authorization))

    async def finish(self, trailers: list[Field]) -> None:
        await super().finish(end_to_end(trailers))

    async def response(self) -> HttpResponse:
        response = await super().response()
        if is_from_proxy(response):
            target, error = f"{self._host}:{self._port}", response.values.get(ERROR_HEADER, b"")
            raise failed(self._proxy.explain(target, response.status, error))
        response.set_fields(end_to_end(response.fields))
        if self._proxy.authorization and may_quote_request(response):
            self._substitute = _WITHHELD
            response.drop(b"content-encoding")
            response.put(b"Content-Type", b"text/plain; charset=utf-8")
            response.set_length(len(_WITHHELD))
        return response

    async def read(self) -> bytes:
        if self._substitute is None:
            return await super().read()
        # The real body stays unread, so this connection is not used again.
        data, self._substitute = self._substitute, b""
        return data
