"""Has BuildKit build a Dockerfile in the build's sandbox, unless the cache has the result.

There are two caches. The scope's has whole results, and needs no BuildKit. The template's is
BuildKit's own state, as a disk that only sandboxes read.
"""

import asyncio
import tarfile
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial

from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1.build_pb2 import Dockerfile
from caisson_proto.vmm.v1.builder_pb2 import RunBuildRequest
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Manifest, StoredFile
from caisson_vmm.builds import cache
from caisson_vmm.builds.base_images import BaseImages
from caisson_vmm.builds.buildkit_state import BuildKitState
from caisson_vmm.builds.deps import BuildDeps
from caisson_vmm.builds.disk import CACHED, BuildDisk
from caisson_vmm.builds.drive_changes import DriveChanges
from caisson_vmm.builds.in_guest import STATE
from caisson_vmm.builds.in_guest.frames import END, framed, header
from caisson_vmm.builds.log import BuildLog, printable
from caisson_vmm.builds.oci.pulls import Pulls
from caisson_vmm.builds.oci.reference import Reference, parse_reference
from caisson_vmm.images.disks import format_disk
from caisson_vmm.model.buildkit_report import Ask, Outcome, Report
from caisson_vmm.model.dockerfile import SOURCE, TEMPLATE, base_image, prepare
from caisson_vmm.model.errors import BuildError, CorruptError
from caisson_vmm.model.image_config import ImageConfig, spec_of_result
from caisson_vmm.store.manifests import CONTENT

_CHUNK_BYTES = 512 << 10


def text_of(dockerfile: Dockerfile) -> str:
    return dockerfile.content.decode(errors="surrogateescape")


class DockerfileBuild:
    def __init__(
        self,
        deps: BuildDeps,
        request: RunBuildRequest,
        disk: BuildDisk,
        pulls: Pulls,
        log: BuildLog,
    ) -> None:
        self._deps = deps
        self._objects = deps.objects
        self._request = request
        self._dockerfile = request.recipe.dockerfile
        self._disk = disk
        self._parser = pulls.parser
        self._log = log
        first = ""
        if source := request.recipe.WhichOneof("source"):
            image = request.recipe.image
            first = str(parse_reference(image)) if source == "image" else TEMPLATE + SOURCE
        self._prepared = prepare(text_of(self._dockerfile), self._dockerfile.arguments, first)
        self._images = BaseImages(deps, request.object_id, disk, pulls, log)
        self._context: StoredFile | None = None
        self._outcome: Outcome | None = None

    async def run(self, source: MachineSpec | None) -> MachineSpec:
        """With a `source`, the build's disk is what the first FROM stands for."""
        self._log.step = "dockerfile"
        if source is not None:
            self._images.set_source(Manifest(files={CONTENT: self._disk.stored}, spec=source))
        if self._dockerfile.context:
            self._context = await self._disk.upload(self._dockerfile.context)
        inputs = map(cache.content_digest, (self._dockerfile, self._context or StoredFile()))
        object_id = self._disk.cache.id(
            "dockerfile", self._disk.size_mib, self._prepared.text, *inputs
        )
        if self._disk.use_cache and (cached := await self._reuse(object_id)) is not None:
            self._log.say(CACHED)
            return cached
        config, remote = await self._build()
        spec = spec_of_result(config, self._dockerfile, self._images.templates)
        job = {"action": "adapt", "user": spec.user or "root", "path": spec.workdir or "/"}
        await self._disk.vm.run_job(job)
        await self._disk.capture()
        if not remote:
            result = Manifest(files={CONTENT: self._disk.stored}, spec=spec)
            result.sources.update(self._images.digests)
            await asyncio.to_thread(self._disk.cache.publish, object_id, result)
        return spec

    async def _reuse(self, object_id: str) -> MachineSpec | None:
        """Every registry is asked, so the cache gives no image that the caller could not pull."""
        # BuildKit meets a refusal again, and can say on which line.
        with suppress(CorruptError, CaissonError):
            result = await asyncio.to_thread(self._objects.manifest, object_id)
            for name, digest in result.sources.items():
                if await self._images.digest(name) != digest:
                    return None

            def keep() -> None:
                with self._objects.in_use():
                    # It may have expired, or been replaced, while the registries were asked.
                    if self._objects.manifest(object_id) != result:
                        raise CorruptError("the result has changed")
                    self._objects.touch(object_id)
                    self._disk.keep(result.files[CONTENT])

            await asyncio.to_thread(keep)
            return result.spec
        return None

    async def _begin_disk(self) -> Reference | None:
        """With what the result seems to be built on. The guest empties it if that proves wrong."""
        prepared = self._prepared
        if name := base_image(prepared.text, prepared.arguments, self._dockerfile.target):
            try:
                return await self._images.begin_with(name)
            except CaissonError as error:
                # If it matters, BuildKit meets it again, and can say on which line.
                self._log.say(f"Beginning with an empty disk. {error.message}")
        await self._disk.begin_empty()
        return None

    async def _build(self) -> tuple[ImageConfig, bool]:
        disk, vm = self._disk, self._disk.vm
        base = await self._begin_disk()
        self._log.say("Starting BuildKit")
        state = BuildKitState(disk.cache, self._request.template_id)
        if disk.use_cache:
            with suppress(CorruptError):
                if found := await asyncio.to_thread(state.find):
                    await vm.attach(STATE, partial(disk.fill, found))
        if not vm.has(STATE):
            # For the layers, packed and not, the context, and what earlier builds left.
            await vm.attach(STATE, partial(format_disk, size_mib=4 * disk.size_mib, journal=False))
        rules = self._dockerfile.ignore_rules.decode(errors="surrogateescape")
        job = {
            "text": self._prepared.text,
            "arguments": self._prepared.arguments,
            "frontends": self._prepared.frontends,
            "target": self._dockerfile.target,
            "ignore_rules": rules if self._dockerfile.HasField("ignore_rules") else None,
            "secrets": await vm.secret_names(),
            "keep_bytes": disk.size_mib << 20,
            "base": base and [f"{base.registry}/{base.repository}", base.version],
        }
        stdout = asyncio.StreamReader(limit=4 << 20)
        async with aclosing(self._answers(stdout)) as answers:
            await vm.run_tool("buildkit", job, answers, stdout)
        if not (outcome := self._outcome):
            raise BuildError("The sandbox did not say how the build ended.")
        if outcome.clean:
            async with vm.drive(STATE) as path:
                await asyncio.to_thread(lambda: state.store(DriveChanges(path).delta()))
        else:  # It may be the cause.
            await asyncio.to_thread(state.delete)
        if not outcome.config:
            raise await self._failure(outcome)
        return outcome.config, outcome.remote

    async def _failure(self, outcome: Outcome) -> BuildError:
        if outcome.line:
            self._log.step = f"line {outcome.line}"
        lines = [printable(line) for line in outcome.error.splitlines()]
        self._log.say("".join(lines[:1]))
        return await self._disk.vm.explained("\n".join(lines))

    async def _answers(self, stdout: asyncio.StreamReader) -> AsyncGenerator[bytes, None]:
        while not self._outcome:
            try:
                if not (line := await stdout.readline()):
                    return
            except ValueError:
                raise BuildError("The image's configuration is over 4 MiB.") from None
            asked = (await self._parser.parse(Report, line, "What BuildKit reports")).root
            if isinstance(asked, Outcome):
                self._outcome = asked
                return
            begun = False
            try:
                async with aclosing(self._answer(asked)) as parts:
                    async for part in parts:
                        begun = True
                        yield part
            except CaissonError as error:
                if begun:
                    raise
                yield header(error=error.message)
            yield END

    async def _answer(self, asked: Ask) -> AsyncGenerator[bytes, None]:
        match asked.ask:
            case "context":
                yield header()
                if self._context is None:
                    yield framed(bytes(tarfile.RECORDSIZE))
                else:
                    scratch = self._deps.scratch
                    async with self._disk.opened(self._context) as file:
                        async for chunk in scratch.unpacked(file, "The Dockerfile's folder"):
                            yield framed(chunk)
            case "manifest":
                digest, document = await self._images.manifest(asked.name, asked.digest)
                yield header(digest=digest) + framed(document)
            case "blob":
                async with self._images.blob(asked.name, asked.digest) as (size, file):
                    yield header(size=size)
                    while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
                        yield framed(chunk)
            case "template":
                yield header(**await self._images.mount_template(asked.name))
            case "seal":
                self._images.seal()
                yield header()
