"""Manifests as they are stored: a SHA-256, and then a SealedManifest or, in version 1, a Manifest.

The checksum lets the collector, which has no keys, tell a damaged one.
"""

import hashlib
import re
from collections.abc import Iterable

import zstandard
from google.protobuf.message import DecodeError

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1.storage_pb2 import Manifest, References, SealedManifest, StoredFile
from caisson_vmm.host import layout
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.chunks import may_name, owner_of
from caisson_vmm.store.cipher import decrypt, encrypt, keyed_digest
from caisson_vmm.store.keys import KEY_ID_BYTES, OWNER_BYTES, SHARED, Key, Keys
from caisson_vmm.store.pieces import chunks_in

FORMAT_VERSION = 2
PLAIN_VERSION = 1
OBJECTS = "objects"
# No record holds such an object. It lives while a snapshot names it.
IMAGE_PREFIX = "image-"
# Only references, which keep what a worker's VMs need. See `pins.py`.
PIN_PREFIX = "pin-"
# The one file in an image's or a volume revision's manifest.
CONTENT = "content"
_DIGEST_BYTES = 32
_IMAGE_NAMES = {layout.KERNEL, layout.INITRD, layout.AGENT, layout.TEMPLATE, layout.BASE_MEMORY}
_PLAIN_IMAGE = re.compile(rf"{IMAGE_PREFIX}[0-9A-Za-z]+")


def object_key(object_id: str) -> str:
    return f"{OBJECTS}/{object_id}"


def image_object(key: Key, image_id: str) -> str:
    """The object that holds an image under this key."""
    return IMAGE_PREFIX + keyed_digest(key, "images", image_id.encode()).hex()


def chunks_of(manifest: Manifest) -> dict[bytes, int]:
    """The size of each chunk's content, by its name."""
    return chunks_in(*manifest.files.values())


def references_of(manifest: Manifest) -> References:
    images = sorted(set(manifest.image_objects.values()))
    pieces = (piece for file in manifest.files.values() for piece in file.segments)
    sizes = {piece.digest: piece.chunk_stored_bytes for piece in pieces}
    return References(chunks=sizes.keys(), chunk_bytes=sizes.values(), images=images)


def encode(object_id: str, manifest: Manifest, key: Key) -> bytes:
    manifest.format_version, manifest.key_id = FORMAT_VERSION, key.id
    clear = references_of(manifest).SerializeToString()
    packed = zstandard.ZstdCompressor(level=1).compress(manifest.SerializeToString())
    body = encrypt(key, f"the manifest of {object_id}", packed, clear)
    return _with_checksum(SealedManifest(references=clear, key_id=key.id, body=body))


def encode_pin(chunks: Iterable[bytes]) -> bytes:
    return _with_checksum(SealedManifest(references=References(chunks=chunks).SerializeToString()))


def decode(object_id: str, stored: bytes | None, keys: Keys, plain: bool = False) -> Manifest:
    """Anyone can forge version 1, so it is read only if it is known to be `plain`."""
    sealed = _outer(object_id, stored)
    if sealed.format_version < FORMAT_VERSION:
        if not plain and not keys.may_be_plain(object_id):
            raise CorruptError(f"the manifest of {object_id} is not encrypted")
        return _plain(object_id, stored)
    if len(sealed.key_id) != KEY_ID_BYTES:
        raise CorruptError(f"the manifest of {object_id} names no key")
    key = keys.by_id(sealed.key_id)
    packed = decrypt(key, f"the manifest of {object_id}", sealed.body, sealed.references)
    manifest = Manifest.FromString(zstandard.ZstdDecompressor().decompress(packed))
    manifest.format_version, manifest.key_id = FORMAT_VERSION, key.id
    # Whoever has this key must not get a worker to open another tenant's chunks.
    if not all(may_name(key.id, name) for name in chunks_of(manifest)):
        raise CorruptError(f"the manifest of {object_id} names chunks of another key")
    if manifest.spec.images.keys() - _IMAGE_NAMES:
        raise _unreadable(object_id)
    return manifest


def decode_image(snapshot: Manifest, name: str, stored: bytes | None, keys: Keys) -> StoredFile:
    """A plain snapshot's image is plain. Any other is its tenant's, or is shared."""
    object_id, plain = snapshot.image_objects[name], snapshot.format_version == PLAIN_VERSION
    owner = _outer(object_id, stored).key_id[:OWNER_BYTES]
    if is_plain(object_id, stored) != plain or not (
        plain or owner in (snapshot.key_id[:OWNER_BYTES], SHARED)
    ):
        raise CorruptError(f"{object_id} is not under a key that its snapshot may use")
    return decode(object_id, stored, keys, plain).files[CONTENT]


def owners(object_id: str, stored: bytes | None) -> set[bytes]:
    """The tags of the keys that it says it needs."""
    named = {owner_of(name) for name in references(object_id, stored).chunks}
    return {tag for tag in (*named, _outer(object_id, stored).key_id[:OWNER_BYTES]) if tag}


def is_plain(object_id: str, stored: bytes | None) -> bool:
    return _outer(object_id, stored).format_version < FORMAT_VERSION


def references(object_id: str, stored: bytes | None) -> References:
    """Of either version. It needs no key, and so cannot tell a forgery."""
    sealed = _outer(object_id, stored)
    if sealed.format_version < FORMAT_VERSION:
        return references_of(_plain(object_id, stored))
    try:
        return References.FromString(sealed.references)
    except DecodeError:
        raise _unreadable(object_id) from None


def _with_checksum(sealed: SealedManifest) -> bytes:
    sealed.format_version = FORMAT_VERSION
    message = sealed.SerializeToString()
    return hashlib.sha256(message).digest() + message


def _unreadable(object_id: str) -> CorruptError:
    return CorruptError(f"the manifest of {object_id} cannot be read")


def _outer(object_id: str, stored: bytes | None) -> SealedManifest:
    if stored is None:
        raise CorruptError(f"object {object_id} is missing")
    if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() != stored[:_DIGEST_BYTES]:
        raise CorruptError(f"the manifest of {object_id} fails its checksum")
    try:
        sealed = SealedManifest.FromString(stored[_DIGEST_BYTES:])
    except DecodeError:
        raise _unreadable(object_id) from None
    if sealed.format_version > FORMAT_VERSION:
        raise CaissonError(
            Reason.SNAPSHOT_INCOMPATIBLE,
            f"{object_id} has format {sealed.format_version}, and this worker reads up to "
            f"{FORMAT_VERSION}. Upgrade Caisson.",
        )
    return sealed


def _plain(object_id: str, stored: bytes | None) -> Manifest:
    try:
        manifest = Manifest.FromString((stored or b"")[_DIGEST_BYTES:])
    except DecodeError:
        raise _unreadable(object_id) from None
    # Otherwise a forgery could have a worker open another tenant's chunks.
    if manifest.key_id or any(len(name) != _DIGEST_BYTES for name in chunks_of(manifest)):
        raise _unreadable(object_id)
    images = manifest.spec.images
    if images.keys() - _IMAGE_NAMES or not all(map(_PLAIN_IMAGE.fullmatch, images.values())):
        raise _unreadable(object_id)
    # Forged, these would share a base or a key with other tenants.
    manifest.build_key = ""
    if manifest.spec.shared_template:
        manifest.spec.shared_template = False
    manifest.format_version = PLAIN_VERSION
    manifest.image_objects.clear()
    manifest.image_objects.update(manifest.spec.images)
    return manifest
