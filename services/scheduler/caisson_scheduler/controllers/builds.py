"""Sees each build to its end.

One that is interrupted fails, and is not repeated: its login is never stored, and the cache makes
the next attempt quick.
"""

import asyncio

from caisson_lib.base.errors import CaissonError
from caisson_lib.rpc.serve import unexpected
from caisson_proto.api.v1.build_pb2 import Build, StartBuildRequest
from caisson_scheduler.controllers.build import BuildRun, delete_sandbox
from caisson_scheduler.db import builds, templates
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.operations.begin import Transitions
from caisson_scheduler.operations.creation import Creation
from caisson_scheduler.operations.deps import Backends
from caisson_scheduler.operations.retry import is_outage

_LOOK_SECONDS = 1
_INTERRUPTED = "A service stopped during the build. Build again; finished steps are in the cache."


class Runner:
    def __init__(self, backends: Backends, creation: Creation, moves: Transitions) -> None:
        self._backends = backends
        self._database = backends.database
        self._creation = creation
        self._moves = moves
        self._attended: set[str] = set()

    async def start(self, build: Build, asked: StartBuildRequest) -> None:
        """Returns once the build is recorded as begun, by this call or by another."""
        if build.id in self._attended:
            return
        run = BuildRun(self._backends, self._creation, self._moves, build, asked, new_id())
        self._attended.add(build.id)
        begun = False
        try:
            async with self._database.transaction() as connection:
                owner = self._backends.presence.number
                ours = await builds.begin(connection, build.id, run.object_id, owner)
            begun = ours
        finally:
            if begun:
                self._backends.tasks.spawn(self._attend(run))
            else:
                self._attended.discard(build.id)

    async def tidy(self) -> None:
        """Ends the builds that no one attends."""
        async with self._database.connection() as connection:
            await templates.drop_outdated_pools(connection)
            found = await builds.unattended(connection, self._backends.presence.number)
        for build_id in found:
            if build_id not in self._attended:
                await self._close(build_id, _INTERRUPTED)

    async def _attend(self, run: BuildRun) -> None:
        try:
            await self._close(run.build.id, await self._outcome(run), run.step)
        finally:
            self._attended.discard(run.build.id)

    async def _outcome(self, run: BuildRun) -> str:
        """What to record, if the build is still on record as under way."""
        seconds = self._backends.settings.build_timeout_seconds
        work = asyncio.create_task(run.perform())
        try:
            async with asyncio.timeout(seconds):
                while not (await asyncio.wait([work], timeout=_LOOK_SECONDS))[0]:
                    async with self._database.connection() as connection:
                        if not await builds.is_building(connection, run.build.id):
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
        async with self._database.connection() as connection:
            await builds.fail(connection, build_id, error, step)
        await delete_sandbox(self._backends, self._moves, build_id)
        async with self._database.connection() as connection:
            await builds.disown(connection, build_id)
