"""Manifests as they are stored: a SHA-256, then the message."""

import hashlib

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.pages import PAGE, bits_of

FORMAT_VERSION = 1
OBJECTS = "objects"
# No record holds such an object. It lives while a snapshot's spec names it.
IMAGE_PREFIX = "image-"
# The one file in an image's or a volume revision's manifest.
CONTENT = "content"
_DIGEST_BYTES = 32


def object_key(object_id: str) -> str:
    return f"{OBJECTS}/{object_id}"


def encode(manifest: Manifest) -> bytes:
    manifest.format_version = FORMAT_VERSION
    body = manifest.SerializeToString()
    return hashlib.sha256(body).digest() + body


def decode(object_id: str, stored: bytes | None) -> Manifest:
    if stored is None:
        raise CorruptError(f"object {object_id} is missing")
    if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() != stored[:_DIGEST_BYTES]:
        raise CorruptError(f"the manifest of {object_id} fails its checksum")
    manifest = Manifest.FromString(stored[_DIGEST_BYTES:])
    if manifest.format_version > FORMAT_VERSION:
        raise CaissonError(
            Reason.SNAPSHOT_INCOMPATIBLE,
            f"{object_id} has format {manifest.format_version}, and this worker reads up to "
            f"{FORMAT_VERSION}. Upgrade Caisson.",
        )
    return manifest


def chunks_of(manifest: Manifest) -> dict[bytes, int]:
    """The size of each chunk's content, by its digest."""
    return {
        segment.digest: bits_of(segment).bit_count() * PAGE
        for stored in manifest.files.values()
        for segment in stored.segments
    }
