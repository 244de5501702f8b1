"""The name that the gateway finds in a ClientHello is the one that OpenSSL finds."""

import ssl
from contextlib import suppress

from caisson_netgw.protocols.sniff import BadClientHello, WireProtocol, sniff


def _vector(width, data):
    return len(data).to_bytes(width) + data


def _hello(extensions, record=999):
    """By hand, since a library's would differ from run to run."""
    body = b"\3\3" + bytes(33) + _vector(2, b"\x13\1\xc0\x2f") + b"\1\0" + extensions
    message = b"\1" + _vector(3, body)
    pieces = (message[at : at + record] for at in range(0, len(message), record))
    return b"".join(b"\x16\3\1" + _vector(2, piece) for piece in pieces)


_NAME = b"\0\0" + _vector(2, _vector(2, b"\0" + _vector(2, b"a.test")))
_ALPN = b"\0\x10" + _vector(2, _vector(2, _vector(1, b"h2")))
_PADDING = b"\0\x15" + _vector(2, bytes(len(_NAME)))
WORDS = [b"\x16\3\1", b"\x16\3\3\0\1", b"\x14\3\3\0\1\1", _NAME, _ALPN, b" HTTP/1.1", b"PRI * "]
SEEDS = [
    _hello(_vector(2, _NAME + _ALPN + _PADDING)),
    _hello(_vector(2, _PADDING + _NAME), record=20),
    _hello(_vector(2, _ALPN)),
    _hello(b""),
    b"GET / HTTP/1.1\r\n",
]
FOUND = []

_names = []
_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_CONTEXT.sni_callback = lambda _, name, __: (
    _names.append(name) or ssl.ALERT_DESCRIPTION_USER_CANCELLED
)


def names_by_openssl(data):
    """None at all if it refuses before it looks for one."""
    _names.clear()
    incoming = ssl.MemoryBIO()
    incoming.write(data)
    with suppress(ssl.SSLError):
        _CONTEXT.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return _names


def _verdict(data):
    try:
        return sniff(data)
    except BadClientHello:
        return "refused"


def check(data):
    verdict = _verdict(data)
    for end in (len(data) // 2, len(data) - 1, sum(data[-2:])):
        assert _verdict(data[:end]) in (None, verdict)
    if verdict in (None, "refused"):
        return False
    if verdict.protocol is WireProtocol.TLS:
        assert names_by_openssl(data) in ([], [verdict.server_name])
    return True
