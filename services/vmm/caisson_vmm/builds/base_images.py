"""The images and templates that a Dockerfile names, as the host gives them to BuildKit.

The host pulls, so the sandbox holds no login and needs no rule for a registry. That would be a way
round the build's policy, if a step could name an image. So BuildKit first names them all, before
any step runs, and after `seal` the host fetches only what those images list.

The one that the result is built on is the build's disk from the start, and BuildKit reads it there.
"""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from caisson_proto.scheduler.v1.fleet_pb2 import ResolveTemplateRequest
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Manifest
from caisson_vmm.builds import cache, in_guest
from caisson_vmm.builds.deps import BuildDeps
from caisson_vmm.builds.disk import BuildDisk
from caisson_vmm.builds.in_guest import BASE_IMAGE, SOURCES
from caisson_vmm.builds.layer_disks import LayerDisks
from caisson_vmm.builds.log import BuildLog
from caisson_vmm.builds.oci.image_spec import Descriptor, OciManifest, OciPlatform
from caisson_vmm.builds.oci.pulls import Pulls
from caisson_vmm.builds.oci.reference import Reference, parse_reference
from caisson_vmm.builds.scratch import too_large
from caisson_vmm.builds.sources import Sources
from caisson_vmm.images.programs import run
from caisson_vmm.images.templates import startup_of
from caisson_vmm.model.dockerfile import SOURCE, TEMPLATE, template_name
from caisson_vmm.model.errors import BuildError
from caisson_vmm.model.image_config import config_of
from caisson_vmm.snapshots.templates import is_built, stored_template
from caisson_vmm.store.manifests import CONTENT

MAX_IMAGES = 256
_MAX_MANIFESTS = 64
_SEALED = "A step asked for an image that the Dockerfile does not name."


@dataclass(frozen=True)
class _Template:
    spec: MachineSpec
    # Of its disk alone.
    digest: str
    fill: Callable[[Path], Awaitable[object]]
    # Makes it the build's disk.
    take: Callable[[], Awaitable[object]]


class BaseImages:
    def __init__(
        self,
        deps: BuildDeps,
        object_id: str,
        disk: BuildDisk,
        pulls: Pulls,
        log: BuildLog,
    ) -> None:
        self._deps = deps
        self._object_id = object_id
        self._disk = disk
        self._pulls = pulls
        self._log = log
        self._sealed = False
        self._mounts = 0
        # What the guest is told of the template or image that is on the build's disk, by name.
        self._on_disk: dict[str, dict[str, object]] = {}
        # What each name stands for. It stays so for the whole build.
        self._digests: dict[str, str] = {}
        self._templates: dict[str, _Template] = {}
        self._manifests: dict[str, OciManifest] = {}
        self._prefetched: set[str] = set()

    @property
    def digests(self) -> Mapping[str, str]:
        return self._digests

    @property
    def templates(self) -> dict[str, MachineSpec]:
        return {name: each.spec for name, each in self._templates.items()}

    def set_source(self, manifest: Manifest) -> None:
        self._templates[SOURCE] = self._stored(manifest)

    async def begin_with(self, name: str) -> Reference | None:
        """Mounts an image or `template:NAME` as the build's disk. Gives an image's full name."""
        disk, reference = self._disk, None
        if name.startswith(TEMPLATE):
            await self.digest(name)
            found = self._templates[name := name.removeprefix(TEMPLATE)]
            await found.take()
            if disk.stored.size < disk.size_mib << 20:
                raise BuildError("The template's disk is smaller than a new one.")
            digest, config = found.digest, json.dumps(config_of(name, found.spec))
        else:
            reference, name = parse_reference(name), BASE_IMAGE
            await self.digest(str(reference))
            self._log.say(f"FROM {reference}")
            image = await (registry := self._pulls.registry(reference)).image()
            await LayerDisks(disk, registry, image.layers, self._log).apply()
            # Not the disk's own, so that BuildKit's cache outlasts the disk.
            layers = " ".join(layer.digest for layer in image.layers)
            digest, config = hashlib.sha256(layers.encode()).hexdigest(), image.config
        await disk.mount()
        self._on_disk[name] = {"path": in_guest.TEMPLATE, "disk": digest, "config": config}
        return reference

    def seal(self) -> None:
        self._sealed = True

    async def digest(self, name: str) -> str:
        """Takes an image's full name, or `template:NAME`."""
        if name not in self._digests:
            if self._sealed:
                raise BuildError(_SEALED)
            if len(self._digests) >= MAX_IMAGES:
                raise BuildError(f"A Dockerfile can name {MAX_IMAGES} images. Use fewer.")
            if name.startswith(TEMPLATE):
                found = await self._find_template(name.removeprefix(TEMPLATE))
                self._digests[name] = f"{found.digest}-{cache.content_digest(found.spec)}"
            else:
                self._digests[name] = await self._pulls.registry(parse_reference(name)).digest()
        return self._digests[name]

    async def manifest(self, name: str, digest: str) -> tuple[str, bytes]:
        """By its digest if there is one, in the repository of that name."""
        if digest:
            async for reference, found in self._walk(name, fetch=False):
                if found == digest:
                    return digest, await self._read(reference, digest)
        reference = parse_reference(f"{name}@{digest}" if digest else name)
        digest = await self.digest(str(reference))
        return digest, await self._read(reference, digest)

    @asynccontextmanager
    async def blob(self, repository: str, digest: str) -> AsyncIterator[tuple[int, IO[bytes]]]:
        reference, descriptor = await self._find_blob(repository, digest)
        async with self._pulls.registry(reference).open(descriptor) as file:
            yield descriptor.size, file

    async def mount_template(self, name: str) -> dict[str, object]:
        if name in self._on_disk:
            return self._on_disk[name]
        await self.digest(TEMPLATE + name)
        if self._mounts == len(SOURCES):
            raise BuildError(
                f"A Dockerfile can name {len(SOURCES)} templates. Copy from the others in a "
                "template of its own, and name that."
            )
        found, path = self._templates[name], SOURCES[self._mounts]
        self._mounts += 1
        await self._disk.vm.attach(path, found.fill, read_only=True)
        return {
            "path": path,
            "disk": found.digest,
            "config": json.dumps(config_of(name, found.spec)),
        }

    async def _find_blob(self, repository: str, digest: str) -> tuple[Reference, Descriptor]:
        # BuildKit may have a manifest from an earlier build, and so not have asked for it.
        for fetch in (False, True):
            async for reference, found in self._walk(repository, fetch):
                if not (manifest := self._manifests.get(found)):
                    continue
                if manifest.config and manifest.config.digest == digest:
                    return reference, manifest.config
                layers = manifest.layers or []
                if layer := next((each for each in layers if each.digest == digest), None):
                    if sum(each.size for each in layers) > (limit := self._deps.scratch.limit):
                        raise too_large(f"The image {reference}", limit)
                    if found not in self._prefetched:
                        self._prefetched.add(found)
                        self._pulls.registry(reference).prefetch(layers[layers.index(layer) :])
                    return reference, layer
        raise BuildError(_SEALED)

    async def _walk(self, repository: str, fetch: bool) -> AsyncIterator[tuple[Reference, str]]:
        """The manifests of the repository's named images. Without `fetch` it reads only indexes."""
        wanted = parse_reference(repository)[:2]
        for name, top in list(self._digests.items()):
            if name.startswith(TEMPLATE) or (reference := parse_reference(name))[:2] != wanted:
                continue
            digests = [top]
            for digest in digests:
                if digest not in self._manifests and (fetch or digest == top):
                    await self._read(reference, digest)
                yield reference, digest
                if manifest := self._manifests.get(digest):
                    listed = sorted(manifest.manifests or (), key=_is_foreign)
                    digests += [each.digest for each in listed][: _MAX_MANIFESTS - len(digests)]

    async def _read(self, reference: Reference, digest: str) -> bytes:
        if digest not in self._manifests and len(self._manifests) >= 2 * MAX_IMAGES:
            raise BuildError("The Dockerfile's images have too many manifests. Use fewer images.")
        document = await self._pulls.registry(reference).document(digest)
        if digest not in self._manifests:
            parser, what = self._pulls.parser, "The image's manifest"
            self._manifests[digest] = await parser.parse(OciManifest, document, what)
        return document

    async def _find_template(self, name: str) -> _Template:
        if name not in self._templates:
            asked = ResolveTemplateRequest(object_id=self._object_id, template=template_name(name))
            key = (await self._deps.resolve_template(asked)).template
            if is_built(key):
                manifest = await asyncio.to_thread(stored_template, self._deps.objects, key)
                self._templates[name] = self._stored(manifest)
            else:
                image = (await self._deps.images.build(key, self._log.say)).template
                copy = partial(run, "cp", "--sparse=always", image.path)
                take = partial(Sources(self._deps, self._disk, self._log).built_in, image)
                spec = MachineSpec(startup=startup_of(key))
                self._templates[name] = _Template(spec, image.digest, copy, take)
        return self._templates[name]

    def _stored(self, manifest: Manifest) -> _Template:
        disk = manifest.files[CONTENT]
        fill, take = (
            partial(self._disk.fill, disk),
            partial(asyncio.to_thread, self._disk.keep, disk),
        )
        return _Template(manifest.spec, cache.content_digest(disk), fill, take)


def _is_foreign(descriptor: Descriptor) -> bool:
    return descriptor.platform != OciPlatform()
