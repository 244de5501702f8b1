"""Tunnels through the operator's HTTP proxy."""

from caisson_lib.model.upstream_proxy import ERROR_HEADER, UpstreamProxy, is_denial
from caisson_netgw.io.stream import Stream
from caisson_netgw.policy.refusal import Refusal, failed
from caisson_netgw.protocols.http1 import Http1Origin
from caisson_netgw.protocols.messages import Request, field
from caisson_netgw.protocols.syntax import BadMessage


class NoTunnel(Exception):
    """The fault is not with the host, so its other addresses would fare no better."""

    def __init__(self, refusal: Refusal, *, denied: bool = False) -> None:
        self.refusal = refusal
        # By the proxy's rules, which may allow another form of the request.
        self.denied = denied


async def open_tunnel(proxy: UpstreamProxy, stream: Stream, target: str) -> None:
    request = Request(b"CONNECT", target.encode(), b"1.1", [field(b"Host", target.encode())])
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
