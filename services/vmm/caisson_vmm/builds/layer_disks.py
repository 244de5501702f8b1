"""An image's layers, each applied to the cached disk of those below it.

Files that are written to a new disk land in other blocks each time. So templates share chunks only
if their disks descend from one disk, and the cache holds a layer as that disk, not as an archive.
"""

import asyncio
from collections.abc import Sequence

from caisson_vmm.builds.disk import BuildDisk
from caisson_vmm.builds.log import BuildLog
from caisson_vmm.builds.oci.archive import OciArchive
from caisson_vmm.builds.oci.image_spec import Descriptor
from caisson_vmm.builds.oci.registry import Registry
from caisson_vmm.builds.scratch import too_large
from caisson_vmm.model.errors import BuildError, CorruptError


class LayerDisks:
    def __init__(
        self,
        disk: BuildDisk,
        source: Registry | OciArchive,
        layers: Sequence[Descriptor],
        log: BuildLog,
    ) -> None:
        self._disk = disk
        self._source = source
        self._layers = layers
        self._log = log
        self._unpacked = 0
        # The cached disks are damaged.
        self._replace = False

    async def apply(self) -> None:
        """Makes them the build's disk. Only before any step, as all of the scope gets the disks."""
        layers, limit = self._layers, self._disk.size_mib << 20
        if sum(layer.size for layer in layers) > limit:
            raise too_large("The image", limit)
        if known := await self._take_longest_prefix():
            self._log.say(f"{known} of {len(layers)} layers were unpacked before")
        for count in range(known + 1, len(layers) + 1):
            await self._add(count)
            await self._disk.offer(self._inputs(count), self._replace)

    def _inputs(self, count: int) -> object:
        # One that an attacker runs can claim to have any layer, so a registry gets only its own.
        origin = self._source.host if isinstance(self._source, Registry) else ""
        return [self._disk.size_mib, "layers", origin, [x.digest for x in self._layers[:count]]]

    async def _take_longest_prefix(self) -> int:
        """Gives its length. Any manifest can name a layer, so the source must have each one."""
        disk = self._disk
        for count in range(len(self._layers), 0, -1):
            if await asyncio.to_thread(
                disk.cache.objects.exists, disk.cache.id(self._inputs(count))
            ):
                break
        else:
            return 0
        for layer in self._layers[:count]:
            if not await self._source.offers(layer):
                return 0
        try:
            if await disk.reuse(self._inputs(count)):
                await disk.mount()
                return count
        except CorruptError:
            self._replace = True
        return 0

    async def _add(self, count: int) -> None:
        source, layer = self._source, self._layers[count - 1]
        if isinstance(source, Registry):
            source.prefetch(self._layers[count - 1 :], keep=False)
            opening = source.open(layer, keep=False)
        else:
            opening = source.open(layer)
        self._log.say(f"Layer {count} of {len(self._layers)}: {layer.size / 1e6:.1f} MB")
        await (self._disk.mount() if count > 1 else self._disk.begin_empty())
        async with opening as file:
            try:
                self._unpacked += await self._disk.send({"action": "layer"}, file, self._unpacked)
            except BuildError as error:
                raise BuildError(f"{layer.title} cannot be unpacked. {error.message}") from None
        await self._disk.capture()
