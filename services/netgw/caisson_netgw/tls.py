"""The two ends of TLS, without I/O.

Hosts are met with the system's OpenSSL, which has its roots, its checks of names and its updates.
Guests are met with the newer one in `cryptography`, which takes keys from memory, and on recent
processors encrypts about twice as fast.
"""

import ssl
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from OpenSSL import SSL

_RECORD = 16 * 1024
_PROTOCOLS = (b"h2", b"http/1.1")
# SSL_MODE_ENABLE_PARTIAL_WRITE, with which each record would take a call of its own.
_PARTIAL_WRITE = 0x1


class Tls(Protocol):
    """Fails with OSError."""

    @property
    def chose_http2(self) -> bool: ...

    def receive(self, data: bytes | memoryview) -> None: ...

    def shake_hands(self) -> bool:
        """Goes as far as it can, and tells whether that was the end."""

    def decrypt(self, records: list[bytes]) -> bool:
        """Adds to the list, and tells whether the peer has closed."""

    def encrypt(self, data: bytes) -> bytes:
        """All that is to be sent."""

    def say_goodbye(self) -> None: ...


class HostTls:
    def __init__(self, context: ssl.SSLContext, server_name: str) -> None:
        self._from_peer, self._to_peer = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._from_peer, self._to_peer, False, server_name)

    @property
    def chose_http2(self) -> bool:
        return self._tls.selected_alpn_protocol() == "h2"

    def receive(self, data: bytes | memoryview) -> None:
        self._from_peer.write(data)

    def shake_hands(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def decrypt(self, records: list[bytes]) -> bool:
        read, from_peer = self._tls.read, self._from_peer
        try:
            while from_peer.pending:
                if not (record := read(_RECORD)):
                    return True
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            return True
        return False

    def encrypt(self, data: bytes) -> bytes:
        written = self._tls.write(data) if data else 0
        while written < len(data):
            written += self._tls.write(memoryview(data)[written:])
        return self._to_peer.read()

    def say_goodbye(self) -> None:
        with suppress(ssl.SSLError):
            self._tls.unwrap()


class GuestTlsError(ConnectionError):
    def __init__(self, error: SSL.Error) -> None:
        stack = error.args[0] if error.args else None
        super().__init__(stack[0][2] if stack and isinstance(stack, list) else "closed")


def guest_context(key: EllipticCurvePrivateKey, chain: Sequence[x509.Certificate]) -> SSL.Context:
    context = SSL.Context(SSL.TLS_SERVER_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.set_options(SSL.OP_NO_RENEGOTIATION | SSL.OP_NO_TICKET)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    context.clear_mode(_PARTIAL_WRITE)
    context.set_alpn_select_callback(_choose_protocol)
    context.use_privatekey(key)
    context.use_certificate(chain[0])
    for issuer in chain[1:]:
        context.add_extra_chain_cert(issuer)
    return context


def _choose_protocol(_: SSL.Connection, offered: list[bytes]) -> Any:
    return next((name for name in _PROTOCOLS if name in offered), SSL.NO_OVERLAPPING_PROTOCOLS)


class GuestTls:
    def __init__(self, context: SSL.Context) -> None:
        self._tls = SSL.Connection(context)
        self._tls.set_accept_state()

    @property
    def chose_http2(self) -> bool:
        return self._tls.get_alpn_proto_negotiated() == b"h2"

    def receive(self, data: bytes | memoryview) -> None:
        if data:
            self._tls.bio_write(data)

    def shake_hands(self) -> bool:
        try:
            self._tls.do_handshake()
        except SSL.WantReadError:
            return False
        except SSL.Error as error:
            raise GuestTlsError(error) from None
        return True

    def decrypt(self, records: list[bytes]) -> bool:
        try:
            while True:
                records.append(self._tls.recv(_RECORD))
        except SSL.WantReadError:
            return False
        except SSL.ZeroReturnError:
            return True
        except SSL.Error as error:
            raise GuestTlsError(error) from None

    def encrypt(self, data: bytes) -> bytes:
        # Room for the records' overhead, so that one read usually takes it all.
        size = len(data) + len(data) // 256 + 1024
        pieces: list[bytes] = []
        try:
            if data:
                self._tls.sendall(data)
            while not pieces or len(pieces[-1]) == size:
                pieces.append(self._tls.bio_read(size))
        except SSL.WantReadError:
            pass
        except SSL.Error as error:
            raise GuestTlsError(error) from None
        return b"".join(pieces)

    def say_goodbye(self) -> None:
        with suppress(SSL.Error):
            self._tls.shutdown()
