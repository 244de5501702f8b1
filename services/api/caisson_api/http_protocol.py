"""uvicorn's HTTP/1.1, with bounds on callers who have yet to show a key."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 128 << 10


class HttpProtocol(HttpToolsProtocol):
    """A request's head must be small, and whole before the keep-alive time runs out.

    An offer to upgrade to anything but a WebSocket is ignored. Java's client and `curl --http2`
    make one with every request, and httptools would take the body for the new protocol.
    """

    _buffered = 0
    _declining = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            data = self._parse(data)

    def on_headers_complete(self) -> None:
        self._buffered = 0
        self._unset_keepalive_if_required()
        self._declining = self.parser.should_upgrade() and not self._should_upgrade()
        if not self._declining:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._buffered = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._declining:
            super().on_message_complete()

    def _parse(self, data: bytes) -> bytes:
        """Gives what is still to be parsed."""
        self._buffered += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP/1.1.")
        except httptools.HttpParserUpgrade as upgrade:
            if self.parser.get_method() == b"CONNECT":
                self.send_400_response("This is not a proxy.")
            elif self._declining:
                return self._start_again() + data[upgrade.args[0] :]
            else:
                self.handle_websocket_upgrade()
        if self._buffered > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's head is over {MAX_HEAD_BYTES} bytes.")
        return b""

    def _start_again(self) -> bytes:
        """Takes a new parser, and gives the head that was just read, without its offer."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        self.parser = httptools.HttpRequestParser(self)
        fields = (b"%b: %b\r\n" % field for field in self.headers if field[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(fields))
