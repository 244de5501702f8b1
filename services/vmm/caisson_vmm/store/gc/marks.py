"""What one collection finds to be needed, and its report. It takes no key.

A manifest that cannot be read may be repaired, and could need anything that was stored before it
was found so. All of that is held until it is repaired or deleted. Later garbage still goes.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from google.protobuf.message import DecodeError

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1.storage_pb2 import References
from caisson_proto.vmm.v1.store_pb2 import SweepReport
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.buckets.base import Bucket, Entry
from caisson_vmm.store.chunks import owner_of
from caisson_vmm.store.disk_set import DiskSet, batches
from caisson_vmm.store.manifests import IMAGE_PREFIX, OBJECTS, is_plain, object_key, references
from caisson_vmm.store.objects import HINTS
from caisson_vmm.store.parallel import REQUESTS_AT_ONCE, in_parallel

log = logging.getLogger(__name__)

# A worker rewrites its pins every day, so one this old has no worker.
PIN_SECONDS = 30 * 24 * 3600
_REPORT = "sweeps/report"
_BATCH = 256
_LOGGED = 10


def last_report(bucket: Bucket) -> SweepReport | None:
    with suppress(DecodeError):
        if stored := bucket.get(_REPORT):
            return SweepReport.FromString(stored)
    return None


def needs_of(needs: References) -> set[str]:
    """As a collection names them: an object by its id, and a chunk by its name in hex."""
    return {*needs.images, *(name.hex() for name in needs.chunks)}


def name_of(key: str) -> str:
    return key.rpartition("/")[2]


def object_ids(bucket: Bucket) -> Iterable[str]:
    return (entry.key.removeprefix(f"{OBJECTS}/") for entry in bucket.list(OBJECTS))


def remove_orphan_hints(bucket: Bucket) -> None:
    """A start can write one just after its snapshot was deleted."""
    for hints in batches(bucket.list(HINTS), _BATCH):
        found = in_parallel(bucket.exists, [object_key(name_of(hint.key)) for hint in hints])
        bucket.delete_all([hint.key for hint, has in zip(hints, found, strict=True) if not has])


class Marks:
    def __init__(self, bucket: Bucket, needed: DiskSet, now: float) -> None:
        self.needed = needed
        self._bucket = bucket
        self._last = last_report(bucket) or SweepReport()
        self._report = SweepReport(time=now, unreadable_time=now)
        self._holds_images = False

    def mark(
        self,
        ids: Iterable[str],
        get: Callable[[str], bytes | None],
        threads: int = REQUESTS_AT_ONCE,
    ) -> None:
        def read(object_id: str) -> tuple[References, bool] | Exception:
            try:
                if (stored := get(object_key(object_id))) is None:
                    return References(), False
                return references(object_id, stored), is_plain(object_id, stored)
            except (CorruptError, CaissonError, OSError) as error:
                if isinstance(error, CaissonError) and error.reason == Reason.STORE_UNAVAILABLE:
                    raise
                return error

        for batch in batches(ids, 2 * REQUESTS_AT_ONCE):
            for object_id, found in zip(batch, in_parallel(read, batch, threads), strict=True):
                if isinstance(found, Exception):
                    self._note_unreadable(object_id, found)
                else:
                    self.needed.update(needs_of(found[0]))
                    self._report.plain_objects += found[1] and not _is_image(object_id)

    def holds(self, key: str, stored_time: float) -> bool:
        """Whether an unreadable manifest may need it. No image needs an image."""
        if key.startswith(OBJECTS) and not self._holds_images:
            return False
        return bool(self._report.unreadable) and stored_time <= self._unreadable_time()

    def keeps_image(self, key: str, modified: float) -> bool:
        return name_of(key) in self.needed or self.holds(key, modified)

    def keeps_chunk(self, chunk: Entry) -> bool:
        """Whether a chunk is needed or held, and so counts as stored."""
        name = name_of(chunk.key)
        if not (name in self.needed or self.holds(chunk.key, chunk.modified)):
            return False
        if (owner := _owner(name)) is not None:
            self._report.stored_bytes[owner] += chunk.size
        self.count_plain(chunk.key, chunk.size)
        return True

    def count_plain(self, key: str, size: int) -> None:
        if _owner(name_of(key)) == "":
            self._report.plain_bytes += size

    def publish(self) -> None:
        self._report.unreadable_time = self._unreadable_time() if self._report.unreadable else 0
        self._bucket.put(_REPORT, self._report.SerializeToString())

    def _unreadable_time(self) -> float:
        last, new = self._last, self._report
        same = (last.unreadable, last.unreadable_digest) == (new.unreadable, new.unreadable_digest)
        return last.unreadable_time if same else new.unreadable_time

    def _note_unreadable(self, object_id: str, error: Exception) -> None:
        report, entry = self._report, self._bucket.stat(object_key(object_id))
        # With its date, since a store that is restored or moved has new dates all through.
        modified = entry.modified if entry else 0
        digest = hashlib.sha256(os.fsencode(f"{object_id} {modified}")).digest()
        report.unreadable += 1
        report.unreadable_digest ^= int.from_bytes(digest[:8])
        report.unreadable_time = max(report.unreadable_time, modified)
        self._holds_images |= not _is_image(object_id)
        if report.unreadable <= _LOGGED:
            log.error("a manifest holds back older garbage", extra={"error": str(error)})


def _is_image(object_id: str) -> bool:
    return object_id.startswith(IMAGE_PREFIX)


def _owner(name: str) -> str | None:
    """Empty for version 1, and None for what is no chunk."""
    try:
        return (owner_of(bytes.fromhex(name)) or b"").hex()
    except ValueError:
        return None
