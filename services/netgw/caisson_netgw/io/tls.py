"""Either end of TLS, without I/O.

It uses the OpenSSL in `cryptography`, which takes keys from memory, and on recent processors is
about twice as fast as Debian 12's. Where pyOpenSSL has no call, or copies too much, its binding is
called directly.
"""

import ssl
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.bindings.openssl.binding import Binding
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from OpenSSL import SSL

from caisson_lib.base.system_roots import hashed_roots
from caisson_lib.policy import Host
from caisson_netgw.io.fair_share import MAX_DOWNLOAD_CHUNK

_RECORD = 16 * 1024
_PROTOCOLS = (b"h2", b"http/1.1")
# The cheapest first, as browsers have it.
_SUITES = b"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
# SSL_MODE_ENABLE_PARTIAL_WRITE, with which each record would take a call of its own.
_PARTIAL_WRITE = 0x1
_binding: Any = Binding()
_lib, _ffi = _binding.lib, _binding.ffi
# Bytes pass through here and are copied out before anything else runs. One buffer for every step of
# every connection stays in the processor's cache. It has room for a chunk with its framing.
SCRATCH = memoryview(bytearray(MAX_DOWNLOAD_CHUNK + 4 * _RECORD))
_scratch_pointer = _ffi.from_buffer(SCRATCH)


class TlsError(ConnectionError):
    pass


class Untrusted(TlsError):
    """The host's certificate did not verify."""


def _context(method: int) -> SSL.Context:
    context = SSL.Context(method)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.set_tls13_ciphersuites(_SUITES)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    context.clear_mode(_PARTIAL_WRITE)
    return context


def guest_context(key: EllipticCurvePrivateKey, chain: Sequence[x509.Certificate]) -> SSL.Context:
    context = _context(SSL.TLS_SERVER_METHOD)
    context.set_options(
        SSL.OP_NO_RENEGOTIATION | SSL.OP_NO_TICKET | SSL.OP_CIPHER_SERVER_PREFERENCE
    )
    context.set_alpn_select_callback(_choose_protocol)
    context.use_privatekey(key)
    context.use_certificate(chain[0])
    for issuer in chain[1:]:
        context.add_extra_chain_cert(issuer)
    return context


def _choose_protocol(_: SSL.Connection, offered: list[bytes]) -> Any:
    return next((name for name in _PROTOCOLS if name in offered), SSL.NO_OVERLAPPING_PROTOCOLS)


def host_context(more_roots: Path | None) -> SSL.Context:
    """Trusts the system's roots, and those of one more PEM file."""
    context = _context(SSL.TLS_CLIENT_METHOD)
    # No RSA key below 2048 bits, and no certificate that is signed with SHA-1.
    context.set_cipher_list(b"DEFAULT:@SECLEVEL=2")
    context.set_verify(SSL.VERIFY_PEER)
    if bundle := ssl.get_default_verify_paths().cafile:
        context.load_verify_locations(bundle)
    # All now: OpenSSL would look in the folder at each handshake, when a proxy can open no file.
    for file in hashed_roots():
        with suppress(SSL.Error):
            context.load_verify_locations(file)
    if more_roots:
        try:
            context.load_verify_locations(more_roots)
        except SSL.Error as error:
            raise TlsError(_reason(error)) from None
    return context


def _reason(error: SSL.Error) -> str:
    stack = error.args[0] if error.args else None
    return str(stack[0][2]) if stack and isinstance(stack, list) else "closed"


class Tls:
    """Fails with TlsError."""

    def __init__(self, context: SSL.Context) -> None:
        self._tls: Any = SSL.Connection(context)

    @classmethod
    def with_guest(cls, context: SSL.Context) -> "Tls":
        self = cls(context)
        self._tls.set_accept_state()
        return self

    @classmethod
    def with_host(cls, context: SSL.Context, host: Host, *, http2: bool) -> "Tls":
        self = cls(context)
        self._tls.set_connect_state()
        self._tls.set_alpn_protos(list(_PROTOCOLS if http2 else _PROTOCOLS[1:]))
        checks = _lib.SSL_get0_param(self._tls._ssl)
        _lib.X509_VERIFY_PARAM_set_hostflags(
            checks,
            _lib.X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS | _lib.X509_CHECK_FLAG_NEVER_CHECK_SUBJECT,
        )
        if host.address:
            name, expect = host.address.packed, _lib.X509_VERIFY_PARAM_set1_ip
        else:
            name, expect = host.text.encode(), _lib.X509_VERIFY_PARAM_set1_host
            self._tls.set_tlsext_host_name(name)
        # With no name to expect, OpenSSL would accept any.
        if not name or expect(checks, name, len(name)) != 1:
            raise TlsError("its name cannot be checked")
        return self

    @property
    def chose_http2(self) -> bool:
        return bool(self._tls.get_alpn_proto_negotiated() == b"h2")

    def receive(self, data: bytes | memoryview) -> None:
        if data:
            self._tls.bio_write(data)

    def handshake(self) -> bool:
        """Goes as far as it can, and tells whether that was the end."""
        try:
            self._tls.do_handshake()
        except SSL.WantReadError:
            return False
        except SSL.Error as error:
            if problem := _lib.SSL_get_verify_result(self._tls._ssl):
                text = _ffi.string(_lib.X509_verify_cert_error_string(problem))
                raise Untrusted(text.decode()) from None
            raise TlsError(_reason(error)) from None
        return True

    def decrypt(self, pieces: list[bytes]) -> bool:
        """Adds to the list, also before it fails, and tells whether the peer has closed."""
        connection, read, size = self._tls._ssl, _lib.SSL_read, 0
        last_start = len(SCRATCH) - _RECORD
        while (result := read(connection, _scratch_pointer + size, _RECORD)) > 0:
            size += result
            if size > last_start:
                pieces.append(bytes(SCRATCH[:size]))
                size = 0
        if size:
            pieces.append(bytes(SCRATCH[:size]))
        try:
            if _lib.SSL_get_error(connection, result) != _lib.SSL_ERROR_WANT_READ:
                self._tls._raise_ssl_error(connection, result)
        except SSL.ZeroReturnError:
            return True
        except SSL.Error as error:
            raise TlsError(_reason(error)) from None
        return False

    def encrypt(self, data: bytes) -> bytes | memoryview:
        """All that is to be sent. The next call, on any connection, may overwrite it."""
        try:
            if data:
                self._tls.sendall(data)
        except SSL.Error as error:
            raise TlsError(_reason(error)) from None
        ciphertext = self._take_ciphertext()
        if len(ciphertext) < len(SCRATCH):
            return ciphertext
        gathered = bytearray(ciphertext)
        while ciphertext := self._take_ciphertext():
            gathered += ciphertext
        return memoryview(gathered)

    def _take_ciphertext(self) -> memoryview:
        size = _lib.BIO_read(self._tls._from_ssl, _scratch_pointer, len(SCRATCH))
        return SCRATCH[: max(size, 0)]

    def send_close_notify(self) -> None:
        with suppress(SSL.Error):
            self._tls.shutdown()
