"""The benchmark's HTTPS origin: `python origin.py CERTIFICATE`, with the secret on stdin.

It answers 200 only to a request that carries the secret, so every request counted was injected.
"""

import asyncio
import os
import sys
from pathlib import Path

import uvloop
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from caisson_bench.gateway.tls_end import TlsEnd
from caisson_netgw.io.tls import Tls, guest_context

HOST = "origin.test"
ADDRESS = "203.0.113.10"
CLIENT_ADDRESS = "203.0.113.1"
SMALL_BYTES = 1024
LARGE_BYTES = 64 * 1024 * 1024

_BLOCK = os.urandom(256 * 1024)
_REFUSAL = b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\n\r\n"


def _head(length: int) -> bytes:
    return (
        b"HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\n"
        b"Cache-Control: no-store\r\nContent-Length: %d\r\n\r\n" % length
    )


_SMALL = _head(SMALL_BYTES) + _BLOCK[:SMALL_BYTES]


class _Connection(TlsEnd):
    def __init__(self, tls: Tls, secret: bytes) -> None:
        super().__init__(tls)
        self._credentials = b": Bearer %s\r\n" % secret
        self._received = b""
        self._blocks_owed = 0
        self._paused = False

    def received(self, data: bytes) -> None:
        self._received += data
        if not self._received.endswith(b"\r\n\r\n"):
            return
        request, self._received = self._received, b""
        if self._credentials not in request:
            self.send(_REFUSAL)
        elif request.startswith(b"GET /large "):
            self.send(_head(LARGE_BYTES))
            self._blocks_owed = LARGE_BYTES // len(_BLOCK)
            self._send_blocks()
        else:
            self.send(_SMALL)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        asyncio.get_running_loop().call_soon(self._send_blocks)

    def _send_blocks(self) -> None:
        while self._blocks_owed and not self._paused and not self.transport.is_closing():
            self._blocks_owed -= 1
            self.send(_BLOCK)


async def _serve(pem: bytes, secret: bytes) -> None:
    key = load_pem_private_key(pem, None)
    assert isinstance(key, EllipticCurvePrivateKey)
    context = guest_context(key, x509.load_pem_x509_certificates(pem))
    server = await asyncio.get_running_loop().create_server(
        lambda: _Connection(Tls.with_guest(context), secret), ADDRESS, 443
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(Path(sys.argv[1]).read_bytes(), sys.stdin.buffer.read()))
