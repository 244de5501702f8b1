"""BuildKit's cache for one template, as a disk in the build cache. Methods block.

It holds the steps' files and the Dockerfile's folder once more, and most templates are never built
again. So a scope keeps it for a template's first build only while that is among the latest few.
"""

from caisson_proto.vmm.v1.storage_pb2 import Manifest, StoredFile
from caisson_vmm.builds.cache import BuildCache, find
from caisson_vmm.model.eviction import FIRST_BUILDS_KEPT, all_but_latest
from caisson_vmm.store.delta import Delta


class BuildKitState:
    def __init__(self, cache: BuildCache, template_id: str) -> None:
        self._cache = cache
        self._objects = cache.objects
        self._id = cache.id("buildkit", template_id)
        # An empty object, which says that the template has been built before.
        self._marker = cache.id("built", template_id)
        self._first_builds = cache.id("first builds")[:-32]
        self._first_id = self._first_builds + self._id[-32:]

    def find(self) -> StoredFile | None:
        return find(self._objects, self._id) or find(self._objects, self._first_id)

    def store(self, disk: Delta) -> None:
        objects = self._objects
        if objects.exists(self._marker) or objects.exists(self._id):
            self._cache.put(self._id, disk)
            objects.delete(self._first_id, self._marker)
            return
        self._cache.put(self._first_id, disk)
        self._cache.publish(self._marker, Manifest())
        objects.delete(*all_but_latest(objects.last_used(self._first_builds), FIRST_BUILDS_KEPT))

    def delete(self) -> None:
        self._objects.delete(self._id, self._first_id)
