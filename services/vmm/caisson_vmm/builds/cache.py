"""Uploads and the results of steps: store objects that no record holds, and that expire.

An id is a hash that includes the scope, so no scope can find, or even test for, another's.
"""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import Message

from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.vmm.v1.storage_pb2 import Manifest, StoredFile
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.eviction import CacheEntry, expired_entries
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.manifests import CONTENT
from caisson_vmm.store.objects import Objects

_PREFIX = "cache-"
# Raise it when the same inputs would give another disk.
_VERSION = 1


def cache_id(scope: str, *inputs: object) -> str:
    key = json.dumps([_VERSION, scope, *inputs], sort_keys=True)
    return _PREFIX + hashlib.sha256(key.encode()).hexdigest()


def upload_id(scope: str, name: str) -> str:
    return cache_id(scope, "upload", name)


def content_digest(stored: Message) -> str:
    return hashlib.sha256(stored.SerializeToString(deterministic=True)).hexdigest()


def put(objects: Objects, scope: str, object_id: str, path: Path) -> StoredFile:
    """Blocks, and stores a file."""
    files = {CONTENT: Delta.of_file(path)}
    return objects.put(object_id, files, objects.keys.for_builds(scope)).files[CONTENT]


def publish(objects: Objects, scope: str, object_id: str, manifest: Manifest) -> Manifest:
    """Blocks. The manifest's files are stored already."""
    return objects.publish(object_id, manifest, objects.keys.for_builds(scope))


def find(objects: Objects, object_id: str) -> StoredFile | None:
    """Blocks. One that is damaged counts as absent, and so is made again."""
    with suppress(CorruptError):
        stored = objects.manifest(object_id).files[CONTENT]
        objects.touch(object_id)
        return stored
    return None


def expire(objects: Objects, settings: VmmSettings) -> bool:
    """Blocks, and says whether it removed anything."""
    entries = []
    for object_id, used in objects.last_used(_PREFIX).items():
        chunks = {}
        with suppress(CorruptError):
            needs = objects.references(object_id)
            chunks = dict(zip(needs.chunks, needs.chunk_bytes, strict=False))
        entries.append(CacheEntry(object_id, time.time() - used, chunks))
    max_age = settings.build_cache_days * 86400
    dropped = expired_entries(entries, max_age, settings.build_cache_mib << 20)
    objects.delete(*dropped)
    return bool(dropped)
