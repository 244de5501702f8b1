"""Chunks as they are stored: a zstd frame, encrypted, and named by its key's id and an HMAC.

In version 1 the frame is plain, and the name is the SHA-256 of the content.
"""

import hashlib

import zstandard

from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.pages import SEGMENT
from caisson_vmm.store.cipher import decrypt, encrypt, keyed_digest
from caisson_vmm.store.keys import KEY_ID_BYTES, OWNER_BYTES, SHARED, Key, Keys

CHUNKS = "chunks"
_DIGEST_BYTES = 32


def chunk_key(name: bytes) -> str:
    return f"{CHUNKS}/{name[-_DIGEST_BYTES:][:1].hex()}/{name.hex()}"


def owner_of(name: bytes) -> bytes | None:
    """None for a chunk of version 1."""
    return name[:OWNER_BYTES] if len(name) > _DIGEST_BYTES else None


def may_name(key_id: bytes, name: bytes) -> bool:
    """Whether an object under this key can keep that chunk, whoever else is erased.

    An object of version 1 has an empty `key_id`.
    """
    return owner_of(name) in (key_id[:OWNER_BYTES] or None, SHARED)


def missing(name: bytes) -> CorruptError:
    return CorruptError(f"chunk {name.hex()} is missing")


def name_for(key: Key, content: bytes) -> bytes:
    return key.id + keyed_digest(key, CHUNKS, content)


def seal(key: Key, name: bytes, content: bytes) -> bytes:
    return encrypt(key, f"chunk {name.hex()}", zstandard.ZstdCompressor(level=1).compress(content))


def unseal(keys: Keys, name: bytes, stored: bytes, size: int | None) -> bytes:
    """A chunk's content, checked."""
    if owner_of(name) is not None:
        key = keys.by_id(name[:KEY_ID_BYTES])
        return _decompressed(name, decrypt(key, f"chunk {name.hex()}", stored), size)
    return unseal_plain(name, stored, size)


def unseal_plain(name: bytes, stored: bytes, size: int | None = None) -> bytes:
    if hashlib.sha256(content := _decompressed(name, stored, size)).digest() != name:
        raise CorruptError(f"chunk {name.hex()} fails its checksum")
    return content


def _decompressed(name: bytes, frame: bytes, size: int | None) -> bytes:
    try:
        if 0 <= (found := zstandard.frame_content_size(frame)) <= SEGMENT and size in (None, found):
            return zstandard.ZstdDecompressor().decompress(frame)
    except zstandard.ZstdError:
        raise CorruptError(f"chunk {name.hex()} cannot be decompressed") from None
    raise CorruptError(f"chunk {name.hex()} has the wrong size")
