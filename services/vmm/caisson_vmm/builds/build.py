"""One build: a source's disk or a Dockerfile's, then each step, and then the template."""

import asyncio
from contextlib import suppress

from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1.build_pb2 import BuildStep, Recipe, RegistryLogin
from caisson_proto.vmm.v1.builder_pb2 import RunBuildRequest
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Manifest
from caisson_vmm.builds.cache import BuildCache, content_digest
from caisson_vmm.builds.deps import BuildDeps
from caisson_vmm.builds.disk import BuildDisk
from caisson_vmm.builds.dockerfile import DockerfileBuild, text_of
from caisson_vmm.builds.log import BuildLog
from caisson_vmm.builds.oci.pulls import Pulls
from caisson_vmm.builds.oci.reference import parse_reference
from caisson_vmm.builds.sources import Sources
from caisson_vmm.model.build_plan import StepContext, plan_step, spec_of
from caisson_vmm.model.dockerfile import TEMPLATE, first_image
from caisson_vmm.model.errors import BuildError
from caisson_vmm.store.manifests import CONTENT


def logins_of(recipe: Recipe) -> list[RegistryLogin]:
    """A login that names no registry goes to that of the first image, and to no other."""
    login = RegistryLogin()
    login.CopyFrom(recipe.login)
    first = recipe.image or first_image(text_of(recipe.dockerfile), recipe.dockerfile.arguments)
    if login.ByteSize() and not login.registry and first != "scratch":
        with suppress(CaissonError):  # The pull will say what is wrong with the name.
            login.registry = "" if first.startswith(TEMPLATE) else parse_reference(first).registry
    return [each for each in (*recipe.logins, login) if each.registry]


class Build:
    def __init__(
        self, deps: BuildDeps, cache: BuildCache, request: RunBuildRequest, log: BuildLog
    ) -> None:
        self._deps = deps
        self._cache = cache
        self._request = request
        self._log = log
        self._disk = BuildDisk(deps, cache, request, log)

    async def run(self) -> None:
        recipe = self._request.recipe
        try:
            first = await self._first_disk()
            context = StepContext(dict(first.env), first.user, first.workdir)
            for number, step in enumerate(recipe.steps, 1):
                self._log.step = step.label or str(number)
                context = await self._step(step, context)
            self._log.step = "finalize"
            if recipe.HasField("dockerfile") or not (recipe.template or recipe.snapshot):
                await self._disk.run_job({"action": "default-user"})
            self._log.say("Storing the template")
            await asyncio.to_thread(self._publish, spec_of(context, recipe, first.startup))
        finally:
            await self._disk.close()

    async def _first_disk(self) -> MachineSpec:
        deps, request, recipe = self._deps, self._request, self._request.recipe
        sources = Sources(deps, self._disk, self._log)
        async with Pulls.open(
            deps.settings, deps.resolve, self._cache, deps.scratch, logins_of(recipe), self._log.say
        ) as pulls:
            spec = None
            match recipe.WhichOneof("source"):
                case "archive":
                    spec = await sources.archive(recipe.archive, pulls.parser)
                case "template":
                    spec = await sources.template(recipe.template)
                case "snapshot":
                    spec = await sources.snapshot(recipe.snapshot)
            if recipe.HasField("dockerfile"):
                return await DockerfileBuild(deps, request, self._disk, pulls, self._log).run(spec)
            return await sources.image(recipe.image, pulls) if spec is None else spec

    async def _step(self, step: BuildStep, context: StepContext) -> StepContext:
        try:
            planned = plan_step(step, context)
        except BuildError as error:
            self._log.say(error.message)
            raise
        self._log.say(planned.title)
        self._disk.use_cache &= not step.no_cache
        if planned.job:
            upload = await self._disk.upload(step.copy.upload) if step.HasField("copy") else None
            try:
                await self._disk.run_job(planned.job, upload)
            except BuildError:
                if not step.may_fail:
                    raise
                self._disk.discard_changes()
                return context
        return planned.after

    def _publish(self, spec: MachineSpec) -> None:
        recipe, cache = self._request.recipe, self._cache
        spec.shared_template = cache.is_shared
        manifest = Manifest(files={CONTENT: self._disk.stored}, spec=spec)
        if not recipe.no_cache:
            manifest.build_key = cache.id(content_digest(manifest))
        cache.publish(self._request.object_id, manifest)
        copied = (step.copy.upload for step in recipe.steps)
        for name in filter(None, {recipe.archive, recipe.dockerfile.context, *copied}):
            cache.spend_upload(name)
