"""Supervises each build to its end.

One that is interrupted fails, and is not repeated: its login is never stored, and the cache makes
the next attempt quick.
"""

import asyncio
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.rpc.serve import unexpected
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.api.v1.build_pb2 import Build, StartBuildRequest
from caisson_scheduler.clients.retry import is_outage
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.controllers.build_run import BuildRun, delete_sandbox
from caisson_scheduler.db import builds, templates
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.keys.record_cipher import RecordCipher
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.operations.catalog import Catalog
from caisson_scheduler.operations.create import Creator

_POLL_SECONDS = 1
_INTERRUPTED = "A service stopped during the build. Build again."


@dataclass
class BuildController:
    catalog: Catalog
    creator: Creator
    lifecycle: Lifecycle
    cipher: RecordCipher
    settings: SchedulerSettings
    database: Database
    vmm: VmmClient
    tasks: Tasks
    replica_id: int

    def __post_init__(self) -> None:
        self._supervised: set[str] = set()

    async def start(self, build: Build, asked: StartBuildRequest) -> None:
        """Returns once the build is recorded as begun, by this call or by another."""
        if build.id in self._supervised:
            return
        parts = self.database, self.vmm, self.catalog, self.creator, self.lifecycle, self.cipher
        run = BuildRun(*parts, build, asked, new_id(), self.settings)
        self._supervised.add(build.id)
        begun = False
        try:
            async with self.database.transaction() as connection:
                ours = await builds.begin(connection, build.id, run.object_id, self.replica_id)
            begun = ours
        finally:
            if begun:
                self.tasks.spawn(self._supervise(run))
            else:
                self._supervised.discard(build.id)

    async def fail_orphaned(self) -> None:
        """Ends the builds that no live scheduler supervises."""
        async with self.database.connection() as connection:
            await templates.drop_outdated_pools(connection)
            found = await builds.own_or_orphaned(connection, self.replica_id)
        for build_id in found:
            if build_id not in self._supervised:
                await self._close(build_id, _INTERRUPTED)

    async def _supervise(self, run: BuildRun) -> None:
        try:
            await self._close(run.build.id, await self._outcome(run), run.step)
        finally:
            self._supervised.discard(run.build.id)

    async def _outcome(self, run: BuildRun) -> str:
        """What to record, if the build is still on record as under way."""
        seconds = self.settings.build_timeout_seconds
        work = asyncio.create_task(run.perform())
        try:
            async with asyncio.timeout(seconds):
                while not (await asyncio.wait([work], timeout=_POLL_SECONDS))[0]:
                    if not await self.database.query(builds.is_building, run.build.id):
                        return ""
            work.result()
        except TimeoutError:
            return f"It took over {seconds} s, which is `build_timeout_seconds` under [scheduler]."
        except CaissonError as error:
            return f"{_INTERRUPTED} {error.message}" if is_outage(error) else error.message
        except Exception:
            return unexpected("build").message
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)
        return ""

    async def _close(self, build_id: str, error: str, step: str = "") -> None:
        await self.database.query(builds.fail, build_id, error, step)
        await delete_sandbox(self.database, self.lifecycle, build_id)
        await self.database.query(builds.disown, build_id)
