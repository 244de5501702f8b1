"""The benchmark's HTTPS origin: `python origin.py CERTIFICATE`, with the secret on stdin.

It answers 200 only to a request that carries the secret, so every request counted was injected.
"""

import asyncio
import os
import ssl
import sys
from typing import cast

import uvloop

HOST = "origin.test"
ADDRESS = "203.0.113.10"
CLIENT_ADDRESS = "203.0.113.1"
SMALL_BYTES = 1024
LARGE_BYTES = 64 * 1024 * 1024

_BLOCK = os.urandom(1024 * 1024)
_REFUSAL = b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\n\r\n"


def _head(length: int) -> bytes:
    return (
        b"HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\n"
        b"Cache-Control: no-store\r\nContent-Length: %d\r\n\r\n" % length
    )


_SMALL = _head(SMALL_BYTES) + _BLOCK[:SMALL_BYTES]


class _Connection(asyncio.Protocol):
    def __init__(self, secret: bytes) -> None:
        self._credentials = b": Bearer %s\r\n" % secret
        self._received = b""
        self._blocks_owed = 0
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if not self._received.endswith(b"\r\n\r\n"):
            return
        request, self._received = self._received, b""
        if self._credentials not in request:
            self._transport.write(_REFUSAL)
        elif request.startswith(b"GET /large "):
            self._transport.write(_head(LARGE_BYTES))
            self._blocks_owed = LARGE_BYTES // len(_BLOCK)
            self._send_blocks()
        else:
            self._transport.write(_SMALL)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        asyncio.get_running_loop().call_soon(self._send_blocks)

    def _send_blocks(self) -> None:
        while self._blocks_owed and not self._paused and not self._transport.is_closing():
            self._blocks_owed -= 1
            self._transport.write(_BLOCK)


async def _serve(certificate: str, secret: bytes) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    context.set_alpn_protocols(["http/1.1"])
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(secret), ADDRESS, 443, ssl=context)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1], sys.stdin.buffer.read()))
