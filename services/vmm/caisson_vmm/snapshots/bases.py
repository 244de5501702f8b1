"""Base snapshots: one for each template and shape, made on first use.

A base is only a cache. One that no longer restores is dropped, as is one that an upgrade, the
host's kernel, a rebuilt template or a new CA has outdated. The machines and snapshots that
came from it keep their own links to its files.
"""

import asyncio
import hashlib
import logging
import secrets
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from google.protobuf.message import DecodeError

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.files import write_atomically
from caisson_lib.base.tasks import Tasks
from caisson_lib.settings import Settings
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.api.v1.template_pb2 import Template
from caisson_proto.netgw.v1.network_pb2 import GetTrustRequest, GetTrustResponse
from caisson_proto.vmm.v1.storage_pb2 import BaseRecord, MachineSpec, ServedFile
from caisson_vmm.drivers.base import Driver, DriverError
from caisson_vmm.host import layout
from caisson_vmm.host.sparse import share
from caisson_vmm.images.cache import Image
from caisson_vmm.images.catalogue import Images, ImageSet
from caisson_vmm.images.kernel import KERNEL_ARGUMENTS
from caisson_vmm.images.programs import Progress
from caisson_vmm.images.templates import TEMPLATES, startup_of
from caisson_vmm.machines.boot_source import BootSource, share_image
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.machines.networks import Networks
from caisson_vmm.model.errors import BuildError, LaunchError, storage_errors
from caisson_vmm.model.eviction import RARE_USES, RareBases, bases_to_keep
from caisson_vmm.serving.files import ServedFiles
from caisson_vmm.snapshots import templates
from caisson_vmm.snapshots.base_boot import boot_base
from caisson_vmm.snapshots.job import Job
from caisson_vmm.store.chunks import owner_of
from caisson_vmm.store.manifests import CONTENT, IMAGE_PREFIX
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.upgrade import is_still_plain

log = logging.getLogger(__name__)

MAX_BASES = 32
_BOOTS_AT_ONCE = 2

_Key = tuple[str, int, int, int]


def _key(template: str, shape: Shape) -> _Key:
    return template, shape.cpus, shape.memory_mib, shape.disk_mib


def _not_ready(template: str) -> CaissonError:
    return CaissonError(
        Reason.TEMPLATE_NOT_READY, f"Template {template} is not prepared in this shape."
    )


def _built_in(template: str) -> str:
    """The built-in template whose kernel and agent a template uses."""
    return "base" if templates.is_built(template) else template


def _by_name(template: str, images: ImageSet) -> dict[str, Image]:
    own = {layout.KERNEL: images.kernel, layout.INITRD: images.initrd, layout.AGENT: images.agent}
    return own if templates.is_built(template) else own | {layout.TEMPLATE: images.template}


def _setup_digest(
    template: str, images: ImageSet, trust: GetTrustResponse, settings: Settings
) -> str:
    parts = [KERNEL_ARGUMENTS, *(image.digest for image in _by_name(template, images).values())]
    setup = " ".join(parts).encode() + trust.SerializeToString(deterministic=True)
    setup += startup_of(_built_in(template)).SerializeToString(deterministic=True)
    setup += b"" if settings.vmm.aslr_in_emulation else b"norandmaps"
    return hashlib.sha256(setup).hexdigest()


def _link_base(base: BootSource, copy: BootSource, record: BaseRecord) -> None:
    """Blocks. No file of a base ever changes."""
    copy.folder.mkdir()
    try:
        for name in {*base.spec.images, layout.MEMORY, layout.STATE, layout.DISK}:
            share(base.folder / name, copy.folder / name)
        write_atomically(copy.folder / layout.RECORD, record.SerializeToString())
    except OSError:
        shutil.rmtree(copy.folder)
        raise


@dataclass
class Bases:
    settings: Settings
    images: Images
    driver: Driver
    machines: MachineManager
    networks: Networks
    tasks: Tasks
    objects: Objects
    files: ServedFiles

    def __post_init__(self) -> None:
        self._folder = self.settings.home.state("vmm") / "bases"
        self._ready: dict[_Key, tuple[BootSource, BaseRecord]] = {}
        # Which tenant has used which base, least recent first.
        self._uses: dict[tuple[str, _Key], None] = {}
        self._rare = RareBases[_Key]()
        # Those whose last restore gave a guest that did not answer.
        self._silent: set[_Key] = set()
        self._pins: Counter[Path] = Counter()
        self._jobs: dict[_Key, Job] = {}
        self._boots = asyncio.Semaphore(_BOOTS_AT_ONCE)
        self._checked = False
        self.changed = asyncio.Event()

    def __iter__(self) -> Iterator[BootSource]:
        return iter([source for source, _ in self._ready.values()])

    def list_templates(self, built: bool) -> list[Template]:
        """Every built-in template, or else the built ones that are prepared."""
        prepared = {key[0]: "" for key in self._ready if templates.is_built(key[0])}
        return [
            Template(
                name=name,
                description=description,
                prepared_shapes=[
                    record.spec.shape
                    for _, record in self._ready.values()
                    if record.template == name
                ],
            )
            for name, description in sorted((prepared if built else TEMPLATES).items())
        ]

    @asynccontextmanager
    async def use(self, template: str, shape: Shape, tenant: str) -> AsyncIterator[BootSource]:
        """A base whose files last for the block. If it no longer restores, it is dropped."""
        key = _key(template, shape)
        await self.drop_outdated()
        if key not in self._ready:
            await asyncio.to_thread(templates.require, self.objects, template)
            raise _not_ready(template)
        source = self._ready[key][0]
        self._note_use(tenant, key)
        self._count_use(tenant, key)
        try:
            with self._pinned(source):
                yield source
            self._silent.discard(key)
        except LaunchError as error:
            # Silence may come of the worker's load, which making the base again would add to.
            if error.reason == Reason.GUEST_FAULT and key not in self._silent:
                self._silent.add(key)
                raise
            log.warning(
                "a base does not restore", extra={"template": template, "error": error.cause}
            )
            if key in self._ready and self._ready[key][0] is source:
                self._drop(key)
            # The scheduler then has it made again, which shows the cause if it is not the base.
            raise _not_ready(template) from None

    async def prepare(self, template: str, shape: Shape, tenant: str = "") -> AsyncIterator[str]:
        key = _key(template, shape)
        await self.drop_outdated()
        if key not in self._ready:
            await asyncio.to_thread(templates.require, self.objects, template)
        if key not in self._ready:
            if key not in self._jobs:
                self._jobs[key] = Job(self.tasks, partial(self._make, template, shape, tenant))
                self._jobs[key].task.add_done_callback(lambda _: self._jobs.pop(key))
            async for line in self._jobs[key].follow():
                yield line
        if key in self._ready:
            self._note_use(tenant, key)

    def load(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for folder in sorted(self._folder.iterdir(), key=lambda path: path.stat().st_mtime):
            try:
                record = BaseRecord.FromString((folder / layout.RECORD).read_bytes())
            except (FileNotFoundError, DecodeError):
                record = BaseRecord()
            # The store may be away, so `drop_deleted` is left to ask about built templates.
            known = templates.is_built(record.template) or record.template in TEMPLATES
            if known and 0 < record.format_version <= layout.FORMAT_VERSION:
                # How often it was used is not known, so it is not taken for rare.
                self._keep(BootSource(folder, record.spec), record, RARE_USES)
            else:
                shutil.rmtree(folder)

    async def drop_deleted(self) -> None:
        for template in {key[0] for key in self._ready if templates.is_built(key[0])}:
            if not await asyncio.to_thread(templates.exists, self.objects, template):
                for key in [key for key in self._ready if key[0] == template]:
                    self._drop(key)
                    self._rare.forget(key)

    async def drop_plain(self) -> None:
        """Once a template is encrypted, older bases would keep its plain chunks in the store."""
        for key, (source, _) in list(self._ready.items()):
            file = self.files.at(source.folder / layout.TEMPLATE)
            # A file's chunks are all of one version.
            is_old = file and file.chunks and owner_of(next(iter(file.chunks))) is None
            if is_old and templates.is_built(key[0]):
                plain = await asyncio.to_thread(is_still_plain, self.objects.bucket, key[0][1:])
                if not plain and any(source is kept for kept in self):
                    self._drop(key)

    async def drop_rare(self) -> None:
        in_use = {each.record.spec.images.get(layout.BASE_MEMORY) for each in self.machines}
        sizes = {}
        for key, (source, record) in self._ready.items():
            if source.spec.images[layout.BASE_MEMORY] in in_use:
                self._count_use(record.tenant, key, 0)
            own = (source.folder / name for name in (layout.MEMORY, layout.STATE, layout.DISK))
            sizes[key] = sum(path.stat().st_blocks * 512 for path in own)
        for key in self._rare.to_drop(sizes, time.monotonic()):
            self._drop(key)

    async def drop_outdated(self) -> None:
        """Checks, once, the bases that an earlier vmm made."""
        if self._checked or not self._ready:
            self._checked = True
            return
        platform = await self.driver.platform()
        trust = await self.networks.GetTrust(GetTrustRequest())
        cached = {name: await asyncio.to_thread(self.images.cached, name) for name in TEMPLATES}
        if self._checked:
            return
        self._checked = True
        for key, (_, record) in list(self._ready.items()):
            images = cached[_built_in(record.template)]
            current = images and record.setup_digest == _setup_digest(
                record.template, images, trust, self.settings
            )
            if not current or record.spec.platform != platform:
                self._drop(key)

    async def _make(self, template: str, shape: Shape, tenant: str, progress: Progress) -> None:
        title = "the template" if templates.is_built(template) else template
        with storage_errors(f"prepare {title}"):
            build_key = await asyncio.to_thread(templates.build_key, self.objects, template)
            if await self._copy_equal(template, shape, build_key):
                progress("The template is ready")
                return
            try:
                platform = await self.driver.prepare(progress)
            except DriverError as error:
                raise BuildError(f"{error}.") from None
            images = await self.images.build(_built_in(template), progress)
            trust = await self.networks.GetTrust(GetTrustRequest())
            spec = MachineSpec(shape=shape, platform=platform)
            source = BootSource(self._folder / secrets.token_hex(8), spec)
            source.folder.mkdir()
            try:
                if templates.is_built(template):
                    await self._add_built_disk(source, template)
                elif (startup := startup_of(template)).ByteSize():
                    spec.startup.CopyFrom(startup)
                for name, image in _by_name(template, images).items():
                    spec.images[name] = IMAGE_PREFIX + image.digest
                    if not share_image(self, spec.images[name], source.folder / name):
                        await asyncio.to_thread(share, image.path, source.folder / name)
                async with self._boots:
                    progress(f"Booting {title} with {shape.cpus} CPU, {shape.memory_mib} MiB")
                    timeout = self.settings.vmm.boot_timeout_seconds
                    await boot_base(self.machines, source, trust.trust, timeout)
                record = BaseRecord(
                    format_version=layout.FORMAT_VERSION,
                    template=template,
                    tenant=tenant,
                    build_key=build_key,
                    spec=spec,
                    setup_digest=_setup_digest(template, images, trust, self.settings),
                )
                path = source.folder / layout.RECORD
                await asyncio.to_thread(write_atomically, path, record.SerializeToString())
            except Exception:
                await asyncio.to_thread(shutil.rmtree, source.folder)
                raise
        self._keep(source, record)
        progress("The template is ready")

    async def _copy_equal(self, template: str, shape: Shape, build_key: str) -> bool:
        """Spares an unchanged build its boot, if the build before it still has a base."""
        for other, theirs in self._ready.values():
            if build_key and (theirs.build_key, theirs.spec.shape) == (build_key, shape):
                record = BaseRecord()
                record.CopyFrom(theirs)
                record.template = template
                source = BootSource(self._folder / secrets.token_hex(8), record.spec)
                with self._pinned(other):
                    await asyncio.to_thread(_link_base, other, source, record)
                self._keep(source, record)
                return True
        return False

    async def _add_built_disk(self, source: BootSource, template: str) -> None:
        """Gives a base a built template's disk and defaults."""
        with self.objects.in_use():
            manifest = await asyncio.to_thread(templates.stored_template, self.objects, template)
            source.spec.MergeFrom(manifest.spec)
            # Named after the object, so that no two scopes ever share the file's page cache.
            image_id = source.spec.images[layout.TEMPLATE] = IMAGE_PREFIX + template[1:]
            if not share_image(self, image_id, target := source.folder / layout.TEMPLATE):
                record = ServedFile(content=manifest.files[CONTENT])
                await self.files.pin([await self.files.serve(target, record)])

    def _keep(self, source: BootSource, record: BaseRecord, uses: int = 1) -> None:
        key = _key(record.template, record.spec.shape)
        if key in self._ready:
            self._drop(key)
        self._ready[key] = source, record
        self._note_use(record.tenant, key)
        self._count_use(record.tenant, key, uses)
        self._uses = dict.fromkeys(bases_to_keep(MAX_BASES, list(self._uses)))
        for unwanted in self._ready.keys() - {key for _, key in self._uses}:
            self._drop(unwanted)
        self.changed.set()

    def _note_use(self, tenant: str, key: _Key) -> None:
        self._uses.pop((tenant, key), None)
        self._uses[tenant, key] = None

    def _count_use(self, tenant: str, key: _Key, uses: int = 1) -> None:
        if templates.is_built(key[0]):
            self._rare.note(key, tenant, time.monotonic(), uses)

    def _drop(self, key: _Key) -> None:
        source, _ = self._ready.pop(key)
        self._silent.discard(key)
        self._uses = {use: None for use in self._uses if use[1] != key}
        with self._pinned(source):
            (source.folder / layout.RECORD).unlink()
        self.changed.set()

    @contextmanager
    def _pinned(self, source: BootSource) -> Iterator[None]:
        """The last to release a base that has been dropped removes its files."""
        self._pins[source.folder] += 1
        try:
            yield
        finally:
            self._pins -= Counter([source.folder])
            if not self._pins[source.folder] and not any(source is kept for kept in self):
                self.tasks.spawn(asyncio.to_thread(shutil.rmtree, source.folder))
