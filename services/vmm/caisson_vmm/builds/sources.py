"""A build's first disk, from an image, an archive, a template or a snapshot.

Each gives the spec that comes with the disk.
"""

import asyncio
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Manifest
from caisson_vmm.builds import cache
from caisson_vmm.builds.confined.parser import Parser, list_tar
from caisson_vmm.builds.deps import BuildDeps
from caisson_vmm.builds.disk import CACHED, BuildDisk
from caisson_vmm.builds.drive_changes import DriveChanges
from caisson_vmm.builds.in_guest import SOURCES
from caisson_vmm.builds.layer_disks import LayerDisks
from caisson_vmm.builds.log import BuildLog
from caisson_vmm.builds.oci.archive import OciArchive
from caisson_vmm.builds.oci.pulls import Pulls
from caisson_vmm.builds.oci.reference import parse_reference
from caisson_vmm.builds.oci.registry import Registry
from caisson_vmm.host import layout
from caisson_vmm.host.sparse import clone
from caisson_vmm.images.cache import Image
from caisson_vmm.images.disks import grow_disk
from caisson_vmm.images.templates import startup_of
from caisson_vmm.model.errors import BuildError
from caisson_vmm.snapshots.templates import is_built, stored_template
from caisson_vmm.store.manifests import CONTENT


@dataclass
class Sources:
    deps: BuildDeps
    disk: BuildDisk
    log: BuildLog

    async def image(self, name: str, pulls: Pulls) -> MachineSpec:
        reference = parse_reference(name)
        self.log.say(f"FROM {reference}")
        origin = f"{reference.registry}/{reference.repository}"
        return await self._unpack(pulls.registry(reference), origin)

    async def archive(self, name: str, parser: Parser) -> MachineSpec:
        self.log.say("FROM an archive")
        upload = await self.disk.upload(name)
        scratch, what = self.deps.scratch, "The image's archive"
        async with (
            self.disk.opened(upload) as packed,
            scratch.holding(scratch.unpacked(packed, what), what) as plain,
        ):
            archive = OciArchive(plain, await list_tar(plain, scratch.folder), parser)
            return await self._unpack(archive, cache.content_digest(upload))

    async def template(self, template: str) -> MachineSpec:
        objects = self.deps.objects
        if is_built(template):
            self.log.say("FROM a template")

            def take() -> Manifest:
                with objects.in_use():
                    manifest = stored_template(objects, template)
                    self.disk.keep(manifest.files[CONTENT])
                    return manifest

            return (await asyncio.to_thread(take)).spec
        self.log.say(f"FROM {template}")
        if await self.built_in((await self.deps.images.build(template, self.log.say)).template):
            self.log.say(CACHED)
        return MachineSpec(startup=startup_of(template))

    async def built_in(self, image: Image) -> bool:
        """Says whether the cache had the disk."""

        async def grow() -> None:
            # The host made this disk, so the host's tools may read it.
            with tempfile.TemporaryDirectory(dir=self.deps.scratch.folder) as folder:
                path = Path(folder, CONTENT)
                await asyncio.to_thread(clone, image.path, path)
                await grow_disk(path, self.disk.size_mib)
                await asyncio.to_thread(self.disk.store, DriveChanges(path))

        inputs, use_cache = [self.disk.size_mib, image.digest], self.disk.use_cache
        if use_cache and await self.disk.reuse(inputs):
            return True
        await grow()
        await self.disk.offer(inputs, replace=not use_cache)
        return False

    async def snapshot(self, snapshot_id: str) -> MachineSpec:
        self.log.say("FROM a snapshot")
        objects, disk = self.deps.objects, self.disk
        if not await asyncio.to_thread(objects.exists, snapshot_id):
            raise BuildError("The snapshot has been deleted.")
        saved = await asyncio.to_thread(objects.manifest, snapshot_id)

        async def merge() -> None:
            lower = await asyncio.to_thread(objects.image, saved, layout.TEMPLATE)
            await disk.vm.attach(SOURCES[0], partial(disk.fill, lower), read_only=True)
            # Writable, so that the journal of a VM that was lost can be replayed on this copy.
            await disk.vm.attach(SOURCES[1], partial(disk.fill, saved.files[layout.DISK]))
            await disk.begin_empty()
            await disk.vm.run_tool("snapshot")
            await disk.capture()

        await disk.reuse_or_make([disk.size_mib, "snapshot", snapshot_id], merge)
        spec = saved.spec
        return MachineSpec(env=spec.env, user=spec.user, workdir=spec.workdir, startup=spec.startup)

    async def _unpack(self, source: Registry | OciArchive, origin: str) -> MachineSpec:
        # The origin is always asked, and is in the key, so the cache gives no image that the
        # caller could not have pulled.
        image = await source.image()
        context = image.defaults.context()
        inputs = [[layer.digest for layer in image.layers], context.user, context.workdir]

        async def make() -> None:
            await LayerDisks(self.disk, source, image.layers, self.log).apply()
            job = {"action": "adapt", "user": context.user, "path": context.workdir}
            await self.disk.run_job(job)

        await self.disk.reuse_or_make([self.disk.size_mib, origin, inputs], make)
        return MachineSpec(env=context.env, user=context.user, workdir=context.workdir)
