"""The two sides of an HTTP/2 stream."""

from caisson_netgw.protocols import http2_heads
from caisson_netgw.protocols.http2_connection import Channel, Link
from caisson_netgw.protocols.messages import Request, Response


class Http2Guest(Channel):
    answered = False
    reusable = False

    def respond(self, response: Response) -> None:
        self.answered = response.status >= 200
        headers = http2_heads.from_response(response)
        self._send_head(headers, last=self.answered and not response.has_body)


class Http2Origin(Channel):
    def __init__(self, link: Link, scheme: bytes) -> None:
        super().__init__(link, link.machine.get_next_available_stream_id())
        self._scheme = scheme
        self._method = b""

    def send(self, request: Request) -> None:
        self._method = request.method
        self._send_head(http2_heads.from_request(request, self._scheme), last=not request.has_body)

    async def response(self) -> Response:
        headers, ended = await self._next_head()
        return http2_heads.to_response(headers, self._method, ended=ended)
