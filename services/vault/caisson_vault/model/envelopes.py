"""Envelope encryption with AES-256-GCM. Pure but for its random bytes.

Each value has a key of its own, which a root key wraps. Both are bound to the envelope's label,
and the value to a context as well, so that an edit to the database cannot move a value to another
name or give it other hosts.
"""

import hashlib
import os
from dataclasses import dataclass, field
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from caisson_lib.base.errors import CaissonError, Reason

_FORMAT = b"\x01"
_NONCE_BYTES = 12


@dataclass(frozen=True)
class RootKey:
    material: bytes = field(repr=False, default_factory=lambda: os.urandom(32))

    @property
    def id(self) -> str:
        return hashlib.sha256(b"caisson root key id" + self.material).hexdigest()[:16]


class Envelope(NamedTuple):
    label: str
    root_key_id: str
    wrapped_key: bytes
    ciphertext: bytes


def seal(root: RootKey, label: str, value: bytes, context: bytes = b"") -> Envelope:
    key = os.urandom(32)
    wrapped = _encrypt(root.material, key, label)
    return Envelope(label, root.id, wrapped, _encrypt(key, value, label, context))


def unseal(root: RootKey, envelope: Envelope, context: bytes = b"") -> bytes:
    key = _decrypt(root.material, envelope.wrapped_key, envelope.label)
    return _decrypt(key, envelope.ciphertext, envelope.label, context)


def rewrap(old: RootKey, new: RootKey, envelope: Envelope) -> Envelope:
    key = _decrypt(old.material, envelope.wrapped_key, envelope.label)
    wrapped = _encrypt(new.material, key, envelope.label)
    return envelope._replace(root_key_id=new.id, wrapped_key=wrapped)


def _encrypt(key: bytes, value: bytes, label: str, context: bytes = b"") -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return _FORMAT + nonce + AESGCM(key).encrypt(nonce, value, label.encode() + b"\0" + context)


def _decrypt(key: bytes, data: bytes, label: str, context: bytes = b"") -> bytes:
    nonce, ciphertext = data[1 : 1 + _NONCE_BYTES], data[1 + _NONCE_BYTES :]
    try:
        if data.startswith(_FORMAT):
            return AESGCM(key).decrypt(nonce, ciphertext, label.encode() + b"\0" + context)
    except (InvalidTag, ValueError):
        pass
    raise CaissonError(
        Reason.INTERNAL,
        f"The stored {label} was altered in the database. Set it again, or restore a backup.",
    )
