"""Reads objects whole, from the store itself and never from this worker's cache."""

import errno
from collections.abc import Mapping

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.buckets.base import Bucket
from caisson_vmm.store.disk_set import DiskSet
from caisson_vmm.store.manifests import (
    PIN_PREFIX,
    chunks_of,
    decode,
    object_key,
    owners,
    references,
)
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.parallel import in_parallel
from caisson_vmm.store.pieces import chunks_in

_READERS = 8


def problem_of(error: Exception) -> str:
    """Raises an error that says nothing about the object, such as a store that is away."""
    if isinstance(error, CorruptError):
        return str(error)
    if isinstance(error, CaissonError) and error.reason == Reason.SNAPSHOT_INCOMPATIBLE:
        return error.message
    if isinstance(error, OSError) and error.errno == errno.EIO:
        return "the store's disk cannot read it"
    raise error


def owners_of(bucket: Bucket, object_id: str) -> set[bytes]:
    try:
        return owners(object_id, bucket.get(object_key(object_id)))
    except (CorruptError, CaissonError, OSError) as error:
        problem_of(error)
        return set()


class Verifier:
    """Its methods block. It reads a chunk that is whole only once."""

    def __init__(self, objects: Objects, whole: DiskSet) -> None:
        # Of chunks' content, so far.
        self.read_bytes = 0
        self._objects = objects
        self._bucket = objects.bucket
        self._whole = whole

    def problem(self, object_id: str) -> str:
        """The first. Empty if the object is whole, or is not there."""
        with self._objects.in_use():
            while True:
                stored = None
                try:
                    if (stored := self._bucket.get(object_key(object_id))) is not None:
                        self._check(object_id, stored)
                    return ""
                except (CorruptError, CaissonError, OSError) as error:
                    problem = problem_of(error)
                # What was deleted or replaced meanwhile rightly lacks its chunks.
                if stored is None or self._bucket.get(object_key(object_id)) == stored:
                    return problem

    def check_image(self, snapshot: Manifest, name: str) -> None:
        try:
            self._check_chunks(chunks_in(self._objects.image(snapshot, name)))
        except CorruptError as error:
            raise CorruptError(f"in its image {name}, {error}") from None

    def _check(self, object_id: str, stored: bytes) -> None:
        if object_id.startswith(PIN_PREFIX):
            self._check_chunks(dict.fromkeys(references(object_id, stored).chunks))
            return
        # The scheduler knows only of its own ids whether they may be plain.
        manifest = decode(object_id, stored, self._objects.keys, plain=not object_id.isalnum())
        self._check_chunks(chunks_of(manifest))
        for name in sorted(manifest.image_objects):
            self.check_image(manifest, name)

    def _check_chunks(self, sizes: Mapping[bytes, int | None]) -> None:
        def check(name: bytes) -> int:
            size = len(self._objects.fetch_chunk(name, sizes[name]))
            self._whole.update([name.hex()])
            return size

        unread = [name for name in sizes if name.hex() not in self._whole]
        self.read_bytes += sum(in_parallel(check, unread, _READERS))
