"""A Java key store (JKS) that trusts one root."""

import hashlib
import struct

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

_MAGIC, _VERSION, _TRUSTED_CERTIFICATE = 0xFEEDFEED, 2, 2
# The well-known password of every `cacerts`, and the phrase that the format mixes with it.
_SEAL = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"


def key_store(root: x509.Certificate) -> bytes:
    certificate = root.public_bytes(Encoding.DER)
    body = b"".join(
        [
            struct.pack(">IIII", _MAGIC, _VERSION, 1, _TRUSTED_CERTIFICATE),
            _text(b"caisson"),
            struct.pack(">q", int(root.not_valid_before_utc.timestamp()) * 1000),
            _text(b"X.509"),
            struct.pack(">I", len(certificate)),
            certificate,
        ]
    )
    return body + hashlib.sha1(_SEAL + body, usedforsecurity=False).digest()


def _text(text: bytes) -> bytes:
    return struct.pack(">H", len(text)) + text
