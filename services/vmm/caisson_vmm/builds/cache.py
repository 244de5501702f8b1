"""Uploads and the results of steps: store objects that no record holds, and that expire.

An id is an HMAC under the tenant's key that includes the scope. So no scope can find another's, and
whoever lists the store cannot test for an image or a file that they know.
"""

import hashlib
import json
import time
from collections.abc import Iterable
from contextlib import suppress

from google.protobuf.message import Message

from caisson_lib.model.key_ids import key_id
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.vmm.v1.storage_pb2 import Manifest, StoredFile
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.eviction import CacheEntry, expired_entries
from caisson_vmm.store.cipher import keyed_digest
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.keys import SHARED
from caisson_vmm.store.manifests import CONTENT
from caisson_vmm.store.objects import Objects

_PREFIX = "cache-"
# Raise it when the same inputs would give another disk.
_VERSION = 1
# After an upload's id: an empty object, which says that a build has succeeded with it.
_SPENT = "-spent"


class BuildCache:
    """One scope's part. Making it blocks, as does each method that gives no id."""

    def __init__(self, objects: Objects, scope: str) -> None:
        self.objects = objects
        self._scope = scope
        owner = objects.keys.for_builds(scope).owner
        self.is_shared = owner == SHARED
        # The first version, so that ids outlast a rotation.
        self._naming = objects.keys.by_id(key_id(owner, 1))

    def id(self, *inputs: object) -> str:
        text = json.dumps([_VERSION, self._scope, *inputs], sort_keys=True)
        return _PREFIX + keyed_digest(self._naming, "the build cache", text.encode()).hex()

    def upload_id(self, name: str) -> str:
        return self.id("upload", name)

    def put(self, object_id: str, file: Delta) -> StoredFile:
        key = self.objects.keys.for_builds(self._scope)
        return self.objects.put(object_id, {CONTENT: file}, key).files[CONTENT]

    def publish(self, object_id: str, manifest: Manifest) -> Manifest:
        """The manifest's files are stored already."""
        return self.objects.publish(object_id, manifest, self.objects.keys.for_builds(self._scope))

    def claim_upload(self, name: str) -> bool:
        """Says whether it is there. If so, it waits for a build as long as a new one does."""
        self.objects.delete(self.upload_id(name) + _SPENT)
        return find(self.objects, self.upload_id(name)) is not None

    def spend_upload(self, name: str) -> None:
        """Has it expire soon, since a template's disk now holds the same files."""
        self.publish(self.upload_id(name) + _SPENT, Manifest())


def is_entry(object_id: str) -> bool:
    return object_id.startswith(_PREFIX)


def content_digest(stored: Message) -> str:
    return hashlib.sha256(stored.SerializeToString(deterministic=True)).hexdigest()


def find(objects: Objects, object_id: str) -> StoredFile | None:
    """Blocks. One that is damaged counts as absent, and so is made again."""
    with suppress(CorruptError):
        stored = objects.manifest(object_id).files[CONTENT]
        objects.touch(object_id)
        return stored
    return None


def spent_uploads(object_ids: Iterable[str]) -> set[str]:
    return {name.removesuffix(_SPENT) for name in object_ids if name.endswith(_SPENT)}


def expire(objects: Objects, settings: VmmSettings) -> bool:
    """Blocks, and says whether it removed anything."""
    entries, listed = [], objects.last_used(_PREFIX)
    spent = spent_uploads(listed)
    for object_id, used in listed.items():
        chunks = {}
        with suppress(CorruptError):
            needs = objects.references(object_id)
            chunks = dict(zip(needs.chunks, needs.chunk_bytes, strict=False))
        entries.append(CacheEntry(object_id, time.time() - used, chunks, object_id in spent))
    max_age = settings.build_cache_days * 86400
    dropped = expired_entries(entries, max_age, settings.build_cache_mib << 20)
    objects.delete(*dropped)
    return bool(dropped)
