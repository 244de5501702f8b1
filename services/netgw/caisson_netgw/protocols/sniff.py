"""Tells from a connection's first bytes what it speaks, and for TLS which name it asks for."""

import re
from enum import Enum
from typing import NamedTuple

from caisson_netgw.protocols.syntax import MAX_HEAD, TOKEN

_MAX_HELLO = 32 * 1024
_MAX_RECORDS = 512
_HANDSHAKE = b"\x16\x03"
_HTTP2 = b"PRI * HTTP/2"
_REQUEST_LINE = re.compile(rb"[\r\n]{0,8}%s[ \t][^\r\n]*[ \t]HTTP/\d" % TOKEN)
_REQUEST_LINE_SO_FAR = re.compile(rb"[\r\n]{0,8}(%s([ \t][^\r\n]*)?)?" % TOKEN)


class BadClientHello(Exception):
    pass


class WireProtocol(Enum):
    TLS = "tls"
    HTTP1 = "http/1.1"
    HTTP2 = "h2c"
    OTHER = "other"


class SniffResult(NamedTuple):
    protocol: WireProtocol
    server_name: str | None = None


def sniff(data: bytes) -> SniffResult | None:
    """None means that more bytes are needed."""
    if _HANDSHAKE.startswith(data[:2]):
        if (hello := _client_hello(data)) is None:
            return None
        return SniffResult(WireProtocol.TLS, _server_name(_Cursor(hello)))
    if data.startswith(_HTTP2):
        return SniffResult(WireProtocol.HTTP2)
    if _REQUEST_LINE.match(data):
        return SniffResult(WireProtocol.HTTP1)
    if _REQUEST_LINE_SO_FAR.fullmatch(data):
        return SniffResult(WireProtocol.HTTP1) if len(data) > MAX_HEAD else None
    return SniffResult(WireProtocol.OTHER)


def _client_hello(data: bytes) -> bytes | None:
    """The body of the first handshake message, which may span records."""
    message = bytearray()
    start = 0
    for _ in range(_MAX_RECORDS):
        header = data[start : start + 5]
        if len(header) < 5:
            return None
        size = int.from_bytes(header[3:])
        if not header.startswith(_HANDSHAKE) or not 0 < size <= 16384:
            break
        start += 5 + size
        if len(data) < start:
            return None
        message += data[start - size : start]
        if len(message) >= 4:
            length = 4 + int.from_bytes(message[1:4])
            if message[0] != 1 or length > _MAX_HELLO or len(message) > length:
                break
            if len(message) == length:
                return bytes(message[4:])
    raise BadClientHello


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._data):
            raise BadClientHello
        return self._data[self._at - size : self._at]

    def vector(self, width: int) -> bytes:
        return self.take(int.from_bytes(self.take(width)))

    def last_vector(self, width: int) -> bytes:
        vector = self.vector(width)
        if self:
            raise BadClientHello
        return vector


def _server_name(hello: _Cursor) -> str | None:
    """Two names are refused, since the upstream might believe the other one."""
    hello.take(2 + 32)  # Version and random.
    for width in (1, 2, 1):  # Session id, cipher suites and compression methods.
        hello.vector(width)
    extensions = _Cursor(hello.last_vector(2) if hello else b"")
    name = None
    while extensions:
        kind, body = extensions.take(2), extensions.vector(2)
        if kind == b"\0\0":
            names = _Cursor(_Cursor(body).last_vector(2))
            if name is not None or names.take(1) != b"\0":
                raise BadClientHello
            name = names.last_vector(2)
            if not name.isascii():
                raise BadClientHello
    return None if name is None else name.decode()
