"""Uploads and the results of steps: store objects that no record holds, and that expire.

An id is a hash that includes the scope, so no scope can find, or even test for, another's.
"""

import hashlib
import json
import time
from contextlib import suppress

from google.protobuf.message import Message

from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.vmm.v1.storage_pb2 import StoredFile
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.eviction import CacheEntry, expired_entries
from caisson_vmm.store.manifests import CONTENT, chunks_of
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
            chunks = chunks_of(objects.manifest(object_id))
        entries.append(CacheEntry(object_id, time.time() - used, chunks))
    max_age = settings.build_cache_days * 86400
    dropped = expired_entries(entries, max_age, settings.build_cache_mib << 20)
    objects.delete(*dropped)
    return bool(dropped)
