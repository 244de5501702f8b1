"""AES-256-GCM for values in the scheduler's tables. Pure but for its random bytes.

A sealed value is a format byte, its key's id, a nonce and the ciphertext. It is bound to a label,
so that it opens only as what it was sealed as.
"""

import os
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from caisson_lib.model.key_ids import KEY_ID_BYTES

# No protobuf message starts with it, which tells a sealed value from one of an earlier release.
FORMAT = b"\x01"
_HEADER_BYTES = len(FORMAT) + KEY_ID_BYTES
_NONCE_BYTES = 12


@dataclass(frozen=True)
class DataKey:
    id: bytes
    secret: bytes = field(repr=False)


def _cipher(key: DataKey, label: str) -> AESGCM:
    return AESGCM(HKDFExpand(SHA256(), 32, f"record {label}".encode()).derive(key.secret))


def seal(key: DataKey, label: str, value: bytes) -> bytes:
    header, nonce = FORMAT + key.id, os.urandom(_NONCE_BYTES)
    return header + nonce + _cipher(key, label).encrypt(nonce, value, header)


def key_id_of(sealed: bytes) -> bytes:
    return sealed[len(FORMAT) : _HEADER_BYTES]


def unseal(key: DataKey, label: str, sealed: bytes) -> bytes:
    """Raises ValueError for one that was altered, or sealed under another key or label."""
    header, rest = sealed[:_HEADER_BYTES], sealed[_HEADER_BYTES:]
    try:
        return _cipher(key, label).decrypt(rest[:_NONCE_BYTES], rest[_NONCE_BYTES:], header)
    except InvalidTag:
        raise ValueError("It does not open.") from None
