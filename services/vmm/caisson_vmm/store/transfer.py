"""Copies one host's own store into a bucket."""

from collections.abc import Iterator
from typing import NamedTuple

from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.buckets.base import Bucket
from caisson_vmm.store.chunks import chunk_key, missing
from caisson_vmm.store.manifests import IMAGE_PREFIX, OBJECTS, object_key, references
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
        if target.exists(object_key(name)):
            yield CopyResult(name)
            continue
        try:
            _copy(source, target, name)
        except CorruptError as error:
            yield CopyResult(name, damage=str(error))
        else:
            yield CopyResult(name, copied=True)


def _copy(source: Bucket, target: Bucket, object_id: str) -> None:
    def send(name: bytes) -> None:
        if (chunk := source.get(chunk_key(name))) is None:
            raise missing(name)
        if target.get(chunk_key(name)) != chunk:
            target.put(chunk_key(name), chunk)

    stored = source.get(object_key(object_id)) or b""
    in_parallel(send, references(object_id, stored).chunks)
    target.put(object_key(object_id), stored)
