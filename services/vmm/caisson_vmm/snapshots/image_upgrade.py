"""Gives a VM that is booted from stored disks this release's kernel, initrd and agent.

They go together, since the initrd and the agent's disk hold that kernel's modules.
"""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from caisson_lib.base.errors import CaissonError
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec
from caisson_vmm.host import layout
from caisson_vmm.host.sparse import share
from caisson_vmm.images.catalogue import Images, ImageSet
from caisson_vmm.store.manifests import IMAGE_PREFIX

log = logging.getLogger(__name__)

# Every template's set has the same three.
_TEMPLATE = "base"
_BUILD_SECONDS = 120


class ImageUpgrade:
    """For one start. A cold boot is how files are rescued, so it can do without them."""

    def __init__(self, images: Images, require_disk_space: Callable[[], None]) -> None:
        self._images = images
        self._require_disk_space = require_disk_space
        self._paths: dict[str, Path] = {}
        self._given_up = False

    async def choose(self, spec: MachineSpec) -> None:
        """Names them in the spec. `link` must follow."""
        current = None if self._given_up else await self._current()
        if not current:
            return
        wanted = {
            layout.KERNEL: current.kernel,
            layout.INITRD: current.initrd,
            layout.AGENT: current.agent,
        }
        for name, image in wanted.items():
            if spec.images[name] != IMAGE_PREFIX + image.digest:
                spec.images[name], self._paths[name] = IMAGE_PREFIX + image.digest, image.path

    def link(self, folder: Path) -> None:
        for name, path in self._paths.items():
            (folder / name).unlink()
            share(path, folder / name)

    def give_up(self, error: Exception) -> bool:
        """Says whether any was in use, so that the start is worth trying without."""
        used, self._paths, self._given_up = bool(self._paths), {}, True
        if used:
            log.warning("booting with a stored agent", extra={"error": repr(error)})
        return used

    async def _current(self) -> ImageSet | None:
        try:
            if cached := await asyncio.to_thread(self._images.cached, _TEMPLATE):
                return cached
            self._require_disk_space()
            async with asyncio.timeout(_BUILD_SECONDS):
                return await self._images.build(_TEMPLATE, lambda _: None)
        except (CaissonError, OSError) as error:
            log.warning("booting with a stored agent", extra={"error": repr(error)})
            self._given_up = True
            return None
