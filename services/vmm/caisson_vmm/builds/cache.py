"""Uploads and the results of steps: store objects that no record holds, and that expire.

An id is a hash that includes the scope, so no scope can find, or even test for, another's.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.vmm.v1.storage_pb2 import Layer
from caisson_vmm.snapshots.save import CONTENT
from caisson_vmm.store.chunks import CorruptError
from caisson_vmm.store.manifests import chunks_of
from caisson_vmm.store.objects import Objects

_PREFIX = "cache-"
# Raise it when the same inputs would give another disk.
_VERSION = 1
# An upload must outlast the wait for its build, however full the cache is.
_SPARED_SECONDS = 3600


class Entry(NamedTuple):
    id: str
    age: float
    # The size of each of its chunks, which entries share.
    chunks: Mapping[bytes, int]


def cache_id(scope: str, *inputs: object) -> str:
    key = json.dumps([_VERSION, scope, *inputs], sort_keys=True)
    return _PREFIX + hashlib.sha256(key.encode()).hexdigest()


def upload_id(scope: str, name: str) -> str:
    return cache_id(scope, "upload", name)


def content_digest(layer: Layer) -> str:
    return hashlib.sha256(layer.SerializeToString(deterministic=True)).hexdigest()


def expired(entries: Iterable[Entry], max_age: float, max_bytes: int) -> list[str]:
    """Keeps the latest used that fit."""
    kept: set[bytes] = set()
    dropped = []
    for entry in sorted(entries, key=lambda entry: entry.age):
        added = sum(size for chunk, size in entry.chunks.items() if chunk not in kept)
        if entry.age > _SPARED_SECONDS and (entry.age > max_age or added > max_bytes):
            dropped.append(entry.id)
        else:
            kept.update(entry.chunks)
            max_bytes -= added
    return dropped


def find(objects: Objects, object_id: str) -> Layer | None:
    """Blocks. One that is damaged counts as absent, and so is made again."""
    with suppress(CorruptError):
        layer = objects.manifest(object_id).files[CONTENT]
        objects.touch(object_id)
        return layer
    return None


def expire(objects: Objects, settings: VmmSettings) -> bool:
    """Blocks, and says whether it removed anything."""
    entries = []
    for object_id, used in objects.last_used(_PREFIX).items():
        chunks = {}
        with suppress(CorruptError):
            chunks = chunks_of(objects.manifest(object_id))
        entries.append(Entry(object_id, time.time() - used, chunks))
    dropped = expired(entries, settings.build_cache_days * 86400, settings.build_cache_mib << 20)
    objects.delete(*dropped)
    return bool(dropped)
