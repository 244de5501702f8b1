"""TLS for the origin and the load generator, on every route alike.

They share the cores with the proxy that is measured. With Python's `ssl` the two would take more
of them than netgw does, so they use its cheaper TLS.
"""

import asyncio
from typing import cast

from caisson_netgw.io.tls import Tls

# With fresh memory for each read, page faults would cost more than the decryption.
_BUFFER = memoryview(bytearray(256 * 1024))


class TlsEnd(asyncio.BufferedProtocol):
    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self._is_open = False

    def opened(self) -> None:
        """The handshake has ended."""

    def received(self, data: bytes) -> None:
        raise NotImplementedError

    def send(self, data: bytes) -> None:
        self.transport.write(bytes(self._tls.encrypt(data)))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._shake_hands()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self._tls.receive(_BUFFER[:nbytes])
        if not self._is_open:
            self._shake_hands()
        if self._is_open:
            pieces: list[bytes] = []
            self._tls.decrypt(pieces)
            for piece in pieces:
                self.received(piece)

    def _shake_hands(self) -> None:
        self._is_open = self._tls.handshake()
        self.send(b"")
        if self._is_open:
            self.opened()
