"""One build, from its sandbox to its tags."""

from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Database
from caisson_lib.model.labels import BUILD_LABEL
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.api.v1.build_pb2 import Build, BuildLogLine, StartBuildRequest
from caisson_proto.api.v1.sandbox_pb2 import CreateSandboxRequest, Timers
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db import builds, object_keys, sandboxes, snapshots, templates
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.keys.loans import lending_for_template
from caisson_scheduler.keys.record_cipher import RecordCipher
from caisson_scheduler.model.build_shapes import build_shapes
from caisson_scheduler.model.key_rules import builds_tenant
from caisson_scheduler.model.paging import Page
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.states import State
from caisson_scheduler.model.template_names import BUILT
from caisson_scheduler.operations.catalog import Catalog
from caisson_scheduler.operations.create import Creator
from caisson_scheduler.operations.delete import Delete

_NO_ROOM = (Reason.QUOTA_EXCEEDED, Reason.NO_CAPACITY, Reason.IMPOSSIBLE_SIZE)


async def delete_sandbox(database: Database, lifecycle: Lifecycle, build_id: str) -> None:
    """It is found by its label, which it has from the moment that it exists."""
    live = [state for state in State if state is not State.DELETED]
    only = sandboxes.SandboxFilter(live, [f"{BUILD_LABEL}={build_id}"])
    found = await database.query(sandboxes.page, "", only, Page.asked(0, ""))
    for sandbox in found:
        await lifecycle.perform(sandbox.id, Delete(reason="its build was over"))


@dataclass
class BuildRun:
    database: Database
    vmm: VmmClient
    catalog: Catalog
    creator: Creator
    lifecycle: Lifecycle
    cipher: RecordCipher
    build: Build
    asked: StartBuildRequest
    object_id: str
    settings: SchedulerSettings
    # The label of the step that it has reached.
    step: str = "base"

    async def perform(self) -> None:
        build, shape = self.build, Shape.of(self.build.shape)
        recipe, policy = self.asked.recipe, self.asked.policy
        # A step that is taken from the cache would neither add to a recording nor come from it.
        recipe.no_cache |= bool(policy.record or policy.replay)
        if recipe.HasField("template"):
            recipe.template, _ = await self.catalog.resolve(recipe.template, build.scope)
        if recipe.HasField("snapshot"):
            snapshot = await self.database.query(snapshots.require, recipe.snapshot, build.scope)
            recipe.snapshot = snapshot.object_id
        sandbox = await self._largest_sandbox()
        await self._log(f"Building in sandbox {sandbox.id}, with {sandbox.shape}")
        async with self.database.transaction() as connection:
            tenant = builds_tenant(build.scope)
            await object_keys.assign(connection, self.object_id, tenant, sandbox.address)
            source = recipe.snapshot or recipe.template.removeprefix(BUILT)
            await object_keys.note_source(connection, self.object_id, source)
        batches = self.vmm.build(sandbox, recipe, self.object_id, build.template_id)
        loan = lending_for_template(self.database, sandbox.address, BUILT + self.object_id)
        async with loan, aclosing(batches):
            async for lines in batches:
                await self._record(list(lines))
        await self.database.query(object_keys.forget_sources, self.object_id)
        await failpoint("scheduler.build.stored")
        await delete_sandbox(self.database, self.lifecycle, build.id)
        # A template that does not boot, or never gets ready, takes no tag from one that does.
        await self._prepare(BUILT + self.object_id, shape)
        async with self.database.transaction() as connection:
            await templates.lock(connection, build.template_id)
            if await builds.succeed(connection, build.id):
                await templates.tag(connection, build.template_id, build.id, list(build.tags))

    async def _largest_sandbox(self) -> Sandbox:
        recipe = self.asked.recipe
        workers = [each.report for each in await self.catalog.known_workers()]
        runs_steps = bool(recipe.steps) or recipe.HasField("dockerfile")
        *larger, least = build_shapes(
            self.settings, Shape.of(self.build.shape), runs_steps, workers
        )
        for shape in larger:
            try:
                return await self._sandbox(shape, waits=False)
            except CaissonError as error:
                if error.reason not in _NO_ROOM:
                    raise
                await self._log(f"There is no room for a build with {shape}. {error.message}")
        return await self._sandbox(least, waits=True)

    async def _sandbox(self, shape: Shape, waits: bool) -> Sandbox:
        request = self._sandbox_request(shape)
        if not waits:
            request.wait_seconds = 0
        # Asked for from the root, so that the vault checks that the scope exists.
        create = partial(self.creator.create, request, "", bounded=False)
        try:
            return await create()
        except CaissonError as error:
            if error.reason != Reason.TEMPLATE_NOT_READY:
                raise
        # Only now that there is room for it, and here, so that the log shows the progress.
        await self._prepare(request.template, shape)
        request.require_prepared = False
        return await create()

    def _sandbox_request(self, shape: Shape) -> CreateSandboxRequest:
        # The lifetime ends it even if its build's record goes while no scheduler runs.
        lifetime = self.settings.build_timeout_seconds + 60
        return CreateSandboxRequest(
            template="docker" if self.asked.recipe.HasField("dockerfile") else "base",
            scope=self.build.scope,
            shape=shape.to_proto(),
            labels={BUILD_LABEL: self.build.id},
            policy=self.asked.policy,
            secrets=self.asked.secrets,
            timers=Timers(idle_suspend_seconds=0, checkpoint_seconds=0, lifetime_seconds=lifetime),
            skip_pool=True,
            # A build cannot be suspended.
            reserve_memory=True,
            require_prepared=True,
        )

    async def _prepare(self, key: str, shape: Shape) -> None:
        async with aclosing(self.catalog.prepare(key, shape, self.build.scope)) as lines:
            async for line in lines:
                await self._log(line)

    async def _log(self, text: str) -> None:
        line = BuildLogLine(step=self.step, text=text)
        line.time.GetCurrentTime()
        await self._record([line])

    async def _record(self, lines: list[BuildLogLine]) -> None:
        self.step = lines[-1].step
        plain = (line.SerializeToString() for line in lines)
        sealed = await self.cipher.seal_lines(self.build.scope, self.build.id, plain)
        await self.database.query(builds.append, self.build.id, sealed)
