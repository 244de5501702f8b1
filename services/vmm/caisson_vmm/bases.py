"""Base snapshots: one for each template and shape, made on first use.

A base is only a cache. One that an upgrade, a rebuilt template or a new authority has outdated is
dropped, and the machines and snapshots that came from it keep their own hold on its files.
"""

import asyncio
import hashlib
import secrets
import shutil
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

from caisson_lib.errors import CaissonError, Reason
from caisson_lib.files import write_atomically
from caisson_lib.settings import Settings
from caisson_lib.tasks import Tasks
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.api.v1.template_pb2 import Template
from caisson_proto.netgw.v1.network_pb2 import GetTrustRequest, GetTrustResponse
from caisson_proto.vmm.v1.storage_pb2 import BaseRecord, Blueprint
from caisson_vmm import layout, templates
from caisson_vmm.base_boot import boot_base
from caisson_vmm.drivers.driver import Driver, DriverError
from caisson_vmm.failures import storage_errors
from caisson_vmm.images import KERNEL_ARGUMENTS, TEMPLATES, Image, Images, ImageSet, Progress
from caisson_vmm.images.templates import startup_of
from caisson_vmm.machines import Machines
from caisson_vmm.origin import Origin
from caisson_vmm.progress import Job
from caisson_vmm.snapshots import CONTENT
from caisson_vmm.sparse import share
from caisson_vmm.store.manifests import IMAGE_PREFIX
from caisson_vmm.store.objects import Objects

if TYPE_CHECKING:
    from caisson_proto.netgw.v1.network_pb2_grpc import NetworkServiceAsyncStub

MAX_BASES = 32
_BOOTS_AT_ONCE = 2

_Key = tuple[str, int, int, int]


def _key(template: str, shape: Shape) -> _Key:
    return template, shape.cpus, shape.memory_mib, shape.disk_mib


def _built_in(template: str) -> str:
    """The built-in template whose kernel and agent a template uses."""
    return "base" if templates.is_built(template) else template


def _by_name(template: str, images: ImageSet) -> dict[str, Image]:
    shared = {
        layout.KERNEL: images.kernel,
        layout.INITRD: images.initrd,
        layout.AGENT: images.agent,
    }
    return shared if templates.is_built(template) else shared | {layout.TEMPLATE: images.template}


def _setup_digest(template: str, images: ImageSet, trust: GetTrustResponse) -> str:
    parts = [KERNEL_ARGUMENTS, *(image.digest for image in _by_name(template, images).values())]
    setup = " ".join(parts).encode() + trust.SerializeToString(deterministic=True)
    setup += startup_of(_built_in(template)).SerializeToString(deterministic=True)
    return hashlib.sha256(setup).hexdigest()


def _local_copy(bases: Iterable[Origin], name: str, image_id: str) -> Path | None:
    """Another base's file, which spares a copy."""
    holders = (origin for origin in bases if origin.blueprint.images[name] == image_id)
    return next((origin.folder / name for origin in holders), None)


@dataclass
class Bases:
    settings: Settings
    images: Images
    driver: Driver
    machines: Machines
    networks: "NetworkServiceAsyncStub"
    tasks: Tasks
    objects: Objects

    def __post_init__(self) -> None:
        self._folder = self.settings.home.state("vmm") / "bases"
        # Least lately used first.
        self._ready: dict[_Key, tuple[Origin, BaseRecord]] = {}
        self._jobs: dict[_Key, Job] = {}
        self._boots = asyncio.Semaphore(_BOOTS_AT_ONCE)
        self._checked = False
        self.changed = asyncio.Event()

    def __iter__(self) -> Iterator[Origin]:
        return iter([origin for origin, _ in self._ready.values()])

    def offers(self, built: bool) -> list[Template]:
        """Every built-in template, or else the built ones that are prepared."""
        prepared = {key[0]: "" for key in self._ready if templates.is_built(key[0])}
        return [
            Template(
                name=name,
                description=description,
                prepared_shapes=[
                    record.blueprint.shape
                    for _, record in self._ready.values()
                    if record.template == name
                ],
            )
            for name, description in sorted((prepared if built else TEMPLATES).items())
        ]

    async def get(self, template: str, shape: Shape) -> Origin:
        key = _key(template, shape)
        await self.drop_outdated()
        if key not in self._ready:
            await asyncio.to_thread(templates.require, self.objects, template)
            raise CaissonError(
                Reason.TEMPLATE_NOT_READY, f"Template {template} is not prepared in this shape."
            )
        self._ready[key] = self._ready.pop(key)
        return self._ready[key][0]

    async def prepare(self, template: str, shape: Shape) -> AsyncIterator[str]:
        key = _key(template, shape)
        await self.drop_outdated()
        if key not in self._ready:
            await asyncio.to_thread(templates.require, self.objects, template)
        if key in self._ready:
            return
        if key not in self._jobs:
            self._jobs[key] = Job(self.tasks, partial(self._make, template, shape))
            self._jobs[key].task.add_done_callback(lambda _: self._jobs.pop(key))
        async for line in self._jobs[key].follow():
            yield line

    def load(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for folder in sorted(self._folder.iterdir(), key=lambda path: path.stat().st_mtime):
            try:
                record = BaseRecord.FromString((folder / layout.RECORD).read_bytes())
            except (FileNotFoundError, DecodeError):
                record = BaseRecord()
            # The store may be away, so `drop_deleted` is left to ask about built templates.
            known = templates.is_built(record.template) or record.template in TEMPLATES
            if known and record.format_version == layout.FORMAT_VERSION:
                self._keep(Origin(folder, record.blueprint), record)
            else:
                shutil.rmtree(folder)

    async def drop_deleted(self) -> None:
        for template in {key[0] for key in self._ready if templates.is_built(key[0])}:
            if not await asyncio.to_thread(templates.exists, self.objects, template):
                for key in [key for key in self._ready if key[0] == template]:
                    self._drop(key)

    async def drop_outdated(self) -> None:
        """Checks, once, the bases that an earlier vmm made."""
        if self._checked or not self._ready:
            self._checked = True
            return
        platform = await self.driver.prepare(lambda _: None)
        trust = await self.networks.GetTrust(GetTrustRequest())
        cached = {name: await asyncio.to_thread(self.images.cached, name) for name in TEMPLATES}
        if self._checked:
            return
        self._checked = True
        for key, (_, record) in list(self._ready.items()):
            images = cached[_built_in(record.template)]
            current = images and record.setup_digest == _setup_digest(
                record.template, images, trust
            )
            if not current or record.blueprint.platform != platform:
                self._drop(key)

    async def _make(self, template: str, shape: Shape, progress: Progress) -> None:
        title = "the template" if templates.is_built(template) else template
        with storage_errors(f"prepare {title}"):
            try:
                platform = await self.driver.prepare(progress)
            except DriverError as error:
                raise CaissonError(Reason.TEMPLATE_BUILD_FAILED, f"{error}.") from None
            images = await self.images.build(_built_in(template), progress)
            trust = await self.networks.GetTrust(GetTrustRequest())
            blueprint = Blueprint(shape=shape, platform=platform, env=trust.env)
            origin = Origin(self._folder / secrets.token_hex(8), blueprint)
            origin.folder.mkdir()
            try:
                if templates.is_built(template):
                    await asyncio.to_thread(self._furnish, origin, template, list(self))
                elif (startup := startup_of(template)).ByteSize():
                    blueprint.startup.CopyFrom(startup)
                for name, image in _by_name(template, images).items():
                    blueprint.images[name] = IMAGE_PREFIX + image.digest
                    source = _local_copy(self, name, blueprint.images[name]) or image.path
                    await asyncio.to_thread(share, source, origin.folder / name)
                async with self._boots:
                    progress(f"Booting {title} with {shape.cpus} CPU, {shape.memory_mib} MiB")
                    timeout = self.settings.vmm.boot_timeout_seconds
                    await boot_base(self.machines, origin, trust.files, timeout)
                record = BaseRecord(
                    format_version=layout.FORMAT_VERSION,
                    template=template,
                    blueprint=blueprint,
                    setup_digest=_setup_digest(template, images, trust),
                )
                path = origin.folder / layout.RECORD
                await asyncio.to_thread(write_atomically, path, record.SerializeToString())
            except Exception:
                await asyncio.to_thread(shutil.rmtree, origin.folder)
                raise
        self._keep(origin, record)
        progress("The template is ready")

    def _furnish(self, origin: Origin, template: str, others: list[Origin]) -> None:
        """Blocks, and gives a base a built template's disk and defaults."""
        with self.objects.in_use():
            manifest = templates.stored_template(self.objects, template)
            disk, target = manifest.files[CONTENT], origin.folder / layout.TEMPLATE
            origin.blueprint.MergeFrom(manifest.blueprint)
            # Named after the object, so that no two scopes ever share the file's page cache.
            image_id = origin.blueprint.images[layout.TEMPLATE] = IMAGE_PREFIX + template[1:]
            if source := _local_copy(others, layout.TEMPLATE, image_id):
                with suppress(FileNotFoundError):  # That base has just been dropped.
                    return share(source, target)
            self.objects.unpack(disk, target)
        return target.chmod(0o444)

    def _keep(self, origin: Origin, record: BaseRecord) -> None:
        key = _key(record.template, record.blueprint.shape)
        if key in self._ready:
            self._drop(key)
        self._ready[key] = origin, record
        if len(self._ready) > MAX_BASES:
            self._drop(next(iter(self._ready)))
        self.changed.set()

    def _drop(self, key: _Key) -> None:
        origin, _ = self._ready.pop(key)
        (origin.folder / layout.RECORD).unlink()
        self.tasks.spawn(asyncio.to_thread(shutil.rmtree, origin.folder))
        self.changed.set()
