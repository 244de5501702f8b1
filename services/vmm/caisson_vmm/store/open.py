"""Chooses the kind of store that the settings ask for."""

from caisson_lib.settings import Settings
from caisson_vmm.store.buckets.base import LAYOUT, local_folder, open_bucket
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.local import LocalObjects
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.shared import SharedObjects


def open_objects(settings: Settings) -> Objects:
    """Sends nothing, so a worker starts while its store is away. Raises SettingsError."""
    if not settings.store.url:
        return LocalObjects(local_folder(settings.home), settings.vmm.keep_free_bytes)
    return open_shared(settings)


def open_shared(settings: Settings) -> SharedObjects:
    bucket = open_bucket(settings)
    # The cache gives way well before the disk guard would stop a sandbox.
    cache = ChunkCache(
        settings.home.state("vmm") / "cache" / LAYOUT,
        settings.store.cache_mib << 20,
        wants_free=2 * settings.vmm.disk_reserve_mib << 20,
    )
    return SharedObjects(bucket, cache, settings.store.grace_seconds, settings.vmm.keep_free_bytes)
