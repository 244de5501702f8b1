"""AES-256-GCM, and names that tell nothing of what they name."""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.keys import Key

_NONCE_BYTES = 12


def _derived(key: Key, purpose: str) -> bytes:
    return HKDFExpand(SHA256(), 32, purpose.encode()).derive(key.secret)


def keyed_digest(key: Key, purpose: str, data: bytes) -> bytes:
    return hmac.digest(_derived(key, f"name {purpose}"), data, "sha256")


def encrypt(key: Key, name: str, data: bytes, header: bytes = b"") -> bytes:
    """It opens only under the same name and header.

    Each name has a key of its own, so GCM's limit on random nonces is never near.
    """
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(_derived(key, f"encrypt {name}")).encrypt(nonce, data, header)


def decrypt(key: Key, name: str, stored: bytes, header: bytes = b"") -> bytes:
    nonce, rest = stored[:_NONCE_BYTES], memoryview(stored)[_NONCE_BYTES:]
    try:
        if len(nonce) == _NONCE_BYTES:
            return AESGCM(_derived(key, f"encrypt {name}")).decrypt(nonce, rest, header)
    except InvalidTag:
        pass
    raise CorruptError(f"{name} is not what was written under that name")
