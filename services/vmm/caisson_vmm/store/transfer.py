"""Copies one host's own store into a bucket."""

from collections.abc import Iterator
from typing import NamedTuple

from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.chunks import checked, read_frame
from caisson_vmm.store.local import LocalObjects
from caisson_vmm.store.manifests import IMAGE_PREFIX, chunks_of
from caisson_vmm.store.parallel import in_parallel
from caisson_vmm.store.shared import SharedObjects


class CopyResult(NamedTuple):
    object_id: str
    copied: bool = False
    damage: str = ""


def copy_all(source: LocalObjects, target: SharedObjects) -> Iterator[CopyResult]:
    """Leaves the source as it is, and any object that the bucket has, so it can be run again."""
    with source.in_use():
        # Images first, since a snapshot cannot be published without its own.
        for name in sorted(source.ids(), key=lambda name: not name.startswith(IMAGE_PREFIX)):
            if target.exists(name):
                yield CopyResult(name)
                continue
            try:
                _copy(source, target, name)
            except CorruptError as error:
                yield CopyResult(name, damage=str(error))
            else:
                yield CopyResult(name, copied=True)


def _copy(source: LocalObjects, target: SharedObjects, object_id: str) -> None:
    manifest, began = source.manifest(object_id), target.clock()
    sizes = chunks_of(manifest)

    def send(digest: bytes) -> None:
        frame = read_frame(source.root, digest)
        checked(frame, digest, sizes[digest])
        target.send(digest, bytes(frame))

    in_parallel(send, sizes)
    target.publish_sent(object_id, manifest, sizes, began)
