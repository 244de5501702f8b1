"""Chooses the kind of store that the settings ask for."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from caisson_lib.base.home import Home
from caisson_lib.settings import Settings
from caisson_vmm.host import layout
from caisson_vmm.host.boot import boot_id
from caisson_vmm.store.buckets.base import LAYOUT, Bucket
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.keys import Keys
from caisson_vmm.store.local import LocalObjects
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.shared import SharedObjects


def local_folder(home: Home) -> Path:
    """Where the store is, unless `store.url` is set."""
    return home.path / "store"


def open_bucket(
    settings: Settings,
    timeout_seconds: float | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Bucket:
    """The installation's store. Nothing is sent until it is used.

    `timeout_seconds` is for a caller with a deadline of its own: a slow request is not retried.
    """
    if not settings.store.url:
        return FolderBucket(local_folder(settings.home) / LAYOUT)
    # Imported here, since obstore is slow to load.
    from caisson_vmm.store.buckets.s3 import S3Bucket

    timeout = timeout_seconds or settings.store.timeout_seconds
    return S3Bucket(settings.store, timeout, environment, retries_slow=not timeout_seconds)


def open_objects(settings: Settings, keys: Keys) -> Objects:
    """Sends nothing, so a worker starts while its store is away. Raises SettingsError."""
    cache, keep_free = open_cache(settings), settings.vmm.keep_free_bytes
    if not settings.store.url:
        return LocalObjects(local_folder(settings.home), keys, cache, keep_free)
    grace = settings.store.grace_seconds
    return SharedObjects(open_bucket(settings), keys, cache, grace, keep_free)


def open_cache(settings: Settings) -> ChunkCache:
    """Removes what was cached before the host last booted, which a power cut may have torn."""
    folder = layout.cache_folder(settings.home) / boot_id()
    for other in folder.parent.glob("*"):
        if other != folder:
            shutil.rmtree(other)
    # The cache gives way well before the disk guard would stop a sandbox.
    wants_free = 2 * settings.vmm.disk_reserve_mib << 20
    return ChunkCache(folder, settings.store.cache_mib << 20, wants_free)
