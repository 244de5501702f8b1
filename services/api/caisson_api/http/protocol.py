"""uvicorn's HTTP/1.1, with bounds on callers who have yet to show a key."""

import asyncio
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from caisson_api.http.upgrade import EXTENSION

MAX_HEAD_BYTES = 128 << 10


class HttpProtocol(HttpToolsProtocol):
    """A request's head must be small, and whole before the keep-alive time runs out.

    An offer to upgrade to anything but a WebSocket is ignored. Java's client and `curl --http2`
    make one with every request, and httptools would take the body for the new protocol.
    """

    _buffered = 0
    _declining = False
    # What has followed a request for a WebSocket. None until there is such a request.
    _early: bytes | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def shutdown(self) -> None:
        super().shutdown()
        # Closing TLS waits for the client's answer, and one that is idle gives none.
        idle = self.transport.is_closing() and not self.flow.write_paused
        if idle and self.scheme == "https":
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            data = self._parse(data)

    def on_headers_complete(self) -> None:
        self._buffered = 0
        self._unset_keepalive_if_required()
        self._declining = self.parser.should_upgrade() and not self._asks_for_websocket()
        if self._declining:
            return
        super().on_headers_complete()
        if self.parser.should_upgrade():
            self.cycle.keep_alive = False
            cast(Any, self.scope)["extensions"] = {EXTENSION: self._detach}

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
            if self._early is None:
                self.parser.feed_data(data)
            else:
                self._early += data
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP/1.1.")
        except httptools.HttpParserUpgrade as upgrade:
            if self.parser.get_method() == b"CONNECT":
                self.send_400_response("This is not a proxy.")
            elif self._declining:
                return self._start_again() + data[upgrade.args[0] :]
            else:
                self._early = data[upgrade.args[0] :]
        if self._buffered > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's head is over {MAX_HEAD_BYTES} bytes.")
        return b""

    def _asks_for_websocket(self) -> bool:
        has_body = any(
            name == b"transfer-encoding" or (name == b"content-length" and int(value))
            for name, value in self.headers
        )
        is_get = self.parser.get_method() == b"GET"
        return is_get and not has_body and self._get_upgrade() == b"websocket"

    def _detach(self) -> tuple[asyncio.Transport, bytes]:
        self.cycle.response_started = self.cycle.response_complete = True
        if self.transport.is_closing():
            raise ConnectionResetError
        self.connections.discard(self)
        return self.transport, self._early or b""

    def _start_again(self) -> bytes:
        """Takes a new parser, and gives the head that was just read, without its offer."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        self.parser = httptools.HttpRequestParser(self)
        fields = (b"%b: %b\r\n" % field for field in self.headers if field[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(fields))
