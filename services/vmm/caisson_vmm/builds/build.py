"""One build: a source's disk, then each step, taken from the cache for as long as it has them.

A step's key includes the content of the disk before it, so a hit is never from another history.
"""

import asyncio
import posixpath
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.failpoints import failpoint
from caisson_lib.settings import Settings
from caisson_proto.api.v1.build_pb2 import BuildStep
from caisson_proto.netgw.v1.network_pb2 import ResolveHostRequest
from caisson_proto.vmm.v1.builder_pb2 import RunBuildRequest
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Manifest, Startup, StoredFile
from caisson_vmm.builds import cache
from caisson_vmm.builds.build_vm import BuildVm
from caisson_vmm.builds.log import BuildLog
from caisson_vmm.builds.oci.archive import OciArchive
from caisson_vmm.builds.oci.image_spec import Blobs, Defaults, OciImage
from caisson_vmm.builds.oci.pulls import Pulls
from caisson_vmm.builds.oci.reference import parse_reference
from caisson_vmm.builds.oci.registry import Registry
from caisson_vmm.builds.scratch import Scratch, too_large, unpacked
from caisson_vmm.host.sparse import clone
from caisson_vmm.images.catalogue import Images
from caisson_vmm.images.disks import format_disk, grow_disk
from caisson_vmm.images.templates import startup_of
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.machines.networks import Networks
from caisson_vmm.model.build_plan import StepContext, plan_step, spec_of
from caisson_vmm.model.errors import BuildError
from caisson_vmm.snapshots.templates import is_built, stored_template
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.manifests import CONTENT
from caisson_vmm.store.objects import Objects


@dataclass(frozen=True)
class BuildDeps:
    settings: Settings
    images: Images
    objects: Objects
    machines: MachineManager
    networks: Networks
    folder: Path

    @property
    def scratch(self) -> Scratch:
        vmm = self.settings.vmm
        return Scratch(self.folder, vmm.template_disk_mib << 20, vmm.disk_reserve_mib << 20)

    async def resolve(self, host: str, *, for_proxy: bool = False) -> Sequence[str]:
        request = ResolveHostRequest(host=host, for_proxy=for_proxy)
        return (await self.networks.ResolveHost(request)).addresses


def _context_of(defaults: Defaults) -> StepContext:
    pairs = (entry.partition("=") for entry in defaults.env or ())
    env = {name: value for name, equals, value in pairs if name and equals}
    return StepContext(env, defaults.user or "root", posixpath.join("/", defaults.workdir or ""))


class Build:
    def __init__(self, deps: BuildDeps, request: RunBuildRequest, log: BuildLog) -> None:
        self._deps = deps
        self._objects = deps.objects
        self._disk_mib = deps.settings.vmm.template_disk_mib
        self._request = request
        self._log = log
        self._vm = BuildVm(deps.machines, request.machine, log)
        self._use_cache = not request.recipe.no_cache
        # The disk so far, and an object that keeps its chunks whatever becomes of the cache.
        self._disk = StoredFile()
        self._pin = cache.cache_id(request.scope, "pin", request.object_id)

    async def run(self) -> None:
        recipe = self._request.recipe
        try:
            context, startup = await self._source()
            for number, step in enumerate(recipe.steps, 1):
                self._log.step = step.label or str(number)
                context = await self._step(step, context)
            self._log.step = "finalize"
            if not recipe.HasField("template"):
                await self._run_job({"action": "default-user"})
            self._log.say("Storing the template")
            spec = spec_of(context, recipe, startup)
            manifest = Manifest(files={CONTENT: self._disk}, spec=spec)
            await asyncio.to_thread(self._objects.publish, self._request.object_id, manifest)
        finally:
            with suppress(CaissonError):  # It expires with the cache.
                await asyncio.to_thread(self._objects.delete, self._pin)

    async def _source(self) -> tuple[StepContext, Startup]:
        recipe, settings = self._request.recipe, self._deps.settings
        if recipe.HasField("template"):
            spec = await self._from_template(recipe.template)
            return StepContext(spec.env, spec.user, spec.workdir), spec.startup
        async with AsyncExitStack() as stack:
            enter, scratch = stack.enter_async_context, self._deps.scratch
            source: Registry | OciArchive
            if recipe.HasField("image"):
                reference = parse_reference(recipe.image)
                self._log.say(f"FROM {reference}")
                logins = list(recipe.logins)
                if recipe.login.ByteSize():
                    recipe.login.registry = reference.registry
                    logins.append(recipe.login)
                resolve, scope, say = self._deps.resolve, self._request.scope, self._log.say
                pulls = Pulls.open(settings, resolve, self._objects, scratch, scope, logins, say)
                source = (await enter(pulls)).registry(reference)
                origin = f"{reference.registry}/{reference.repository}"
            else:
                self._log.say("FROM an archive")
                upload = await self._upload(recipe.archive)
                origin, packed = cache.content_digest(upload), await enter(self._opened(upload))
                plain = await enter(scratch.holding(unpacked(packed), "The image's archive"))
                source = await asyncio.to_thread(OciArchive, plain)
            # The origin is always asked, and is in the key, so the cache gives no image that the
            # caller could not have pulled.
            image = await source.image()
            context = _context_of(image.defaults)
            inputs = [[layer.digest for layer in image.layers], context.user, context.workdir]
            await self._reuse_or_make(
                [self._disk_mib, origin, inputs], partial(self._from_image, source, image, context)
            )
        return context, Startup()

    async def _from_template(self, template: str) -> MachineSpec:
        if is_built(template):
            self._log.say("FROM a template")

            def take() -> Manifest:
                with self._objects.in_use():
                    manifest = stored_template(self._objects, template)
                    self._keep(manifest.files[CONTENT])
                    return manifest

            return (await asyncio.to_thread(take)).spec
        self._log.say(f"FROM {template}")
        image = (await self._deps.images.build(template, self._log.say)).template

        async def grow(object_id: str) -> None:
            # The host made this disk, so the host's tools may read it.
            with tempfile.TemporaryDirectory(dir=self._deps.scratch.folder) as folder:
                path = Path(folder, CONTENT)
                await asyncio.to_thread(clone, image.path, path)
                await grow_disk(path, self._disk_mib)
                await asyncio.to_thread(self._store, object_id, path)

        await self._reuse_or_make([self._disk_mib, image.digest], grow)
        return MachineSpec(startup=startup_of(template))

    async def _from_image(
        self, blobs: Blobs, image: OciImage, context: StepContext, object_id: str
    ) -> None:
        remaining = self._deps.scratch.limit
        if sum(layer.size for layer in image.layers) > remaining:
            raise too_large("The image", remaining)
        await self._vm.attach(partial(format_disk, size_mib=self._disk_mib, journal=False))
        for number, layer in enumerate(image.layers, 1):
            self._log.say(f"Layer {number} of {len(image.layers)}: {layer.size / 1e6:.1f} MB")
            async with blobs.open(layer) as file:
                remaining -= await self._send({"action": "layer"}, file, remaining)
        await self._vm.run_job({"action": "adapt", "user": context.user, "path": context.workdir})
        await self._capture(object_id)

    async def _step(self, step: BuildStep, context: StepContext) -> StepContext:
        try:
            planned = plan_step(step, context)
        except BuildError as error:
            self._log.say(error.message)
            raise
        self._log.say(planned.title)
        self._use_cache &= not step.no_cache
        if planned.job:
            upload = await self._upload(step.copy.upload) if step.HasField("copy") else None
            await self._run_job(planned.job, upload)
        return planned.after

    async def _run_job(self, job: Mapping[str, object], upload: StoredFile | None = None) -> None:
        async def run(object_id: str) -> None:
            if not self._vm.has_disk:
                fill = partial(self._objects.fill, self._disk)
                await self._vm.attach(lambda drive: asyncio.to_thread(fill, drive))
            if upload:
                async with self._opened(upload) as file:
                    await self._send(dict(job), file, self._deps.scratch.limit)
            else:
                await self._vm.run_job(job)
            await failpoint("vmm.build.performed")
            await self._capture(object_id)

        inputs = [cache.content_digest(each) for each in (self._disk, upload or StoredFile())]
        await self._reuse_or_make([inputs, job], run)

    async def _reuse_or_make(self, inputs: object, make: Callable[[str], Awaitable[None]]) -> None:
        object_id = cache.cache_id(self._request.scope, inputs)

        def reuse() -> bool:
            with self._objects.in_use():
                if found := cache.find(self._objects, object_id):
                    self._keep(found)
                return found is not None

        if self._use_cache and not self._vm.has_disk and await asyncio.to_thread(reuse):
            self._log.say("Taken from the cache")
        else:
            await make(object_id)

    async def _send(self, job: dict[str, object], file: IO[bytes], limit: int) -> int:
        """Gives the tools an archive, and returns its size once unpacked."""
        sent = 0

        async def bounded() -> AsyncIterator[bytes]:
            nonlocal sent
            async with aclosing(unpacked(file)) as chunks:
                async for chunk in chunks:
                    sent += len(chunk)
                    if sent > limit:
                        raise too_large("What the archives unpack to", self._deps.scratch.limit)
                    yield chunk

        await self._vm.run_job(job, bounded())
        return sent

    async def _capture(self, object_id: str) -> None:
        async with self._vm.disk() as path:
            await asyncio.to_thread(self._store, object_id, path)

    def _store(self, object_id: str, path: Path) -> None:
        with self._objects.in_use():
            self._keep(self._objects.put(object_id, {CONTENT: Delta.of_file(path)}).files[CONTENT])

    def _keep(self, disk: StoredFile) -> None:
        self._objects.publish(self._pin, Manifest(files={CONTENT: disk}))
        self._disk = disk

    async def _upload(self, name: str) -> StoredFile:
        object_id = cache.upload_id(self._request.scope, name)
        if (found := await asyncio.to_thread(cache.find, self._objects, object_id)) is None:
            raise BuildError(f"There is no upload {name!r}. Upload it before the build starts.")
        return found

    @asynccontextmanager
    async def _opened(self, upload: StoredFile) -> AsyncIterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile(dir=self._deps.scratch.folder) as file:
            await asyncio.to_thread(self._objects.fill, upload, Path(file.name))
            yield file
