"""Copies one host's own store into a bucket."""

from collections.abc import Iterator
from typing import NamedTuple

from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.buckets.base import Bucket
from caisson_vmm.store.chunks import chunk_key, missing, owner_of, unseal_plain
from caisson_vmm.store.manifests import IMAGE_PREFIX, OBJECTS, is_plain, object_key, references
from caisson_vmm.store.parallel import in_parallel


class CopyResult(NamedTuple):
    object_id: str
    copied: bool = False
    damage: str = ""


def copy_all(source: Bucket, target: Bucket) -> Iterator[CopyResult]:
    """Leaves the source as it is, and any object that the bucket has, so it can be run again."""
    ids = [entry.key.removeprefix(f"{OBJECTS}/") for entry in source.list(OBJECTS)]
    # Images first, since a snapshot cannot be used without its own.
    for name in sorted(ids, key=lambda name: not name.startswith(IMAGE_PREFIX)):
        try:
            copied = _copy(source, target, name)
        except CorruptError as error:
            yield CopyResult(name, damage=str(error))
        else:
            yield CopyResult(name, copied)


def _copy(source: Bucket, target: Bucket, object_id: str) -> bool:
    """There are no keys here, so an encrypted chunk is checked only by its size."""
    stored, there = source.get(object_key(object_id)), target.get(object_key(object_id))
    # Version 1 is refused once the folder has been upgraded.
    if there and (not is_plain(object_id, there) or is_plain(object_id, stored)):
        return False
    needs = references(object_id, stored)
    sizes = dict(zip(needs.chunks, needs.chunk_bytes, strict=False))

    def send(name: bytes) -> None:
        if (chunk := source.get(chunk_key(name))) is None:
            raise missing(name)
        if owner_of(name) is None:
            unseal_plain(name, chunk)
        elif sizes.get(name, 0) not in (0, len(chunk)):
            raise CorruptError(f"chunk {name.hex()} has the wrong size")
        if target.get(chunk_key(name)) != chunk:
            target.put(chunk_key(name), chunk)

    in_parallel(send, needs.chunks)
    target.put(object_key(object_id), stored or b"")
    return True
