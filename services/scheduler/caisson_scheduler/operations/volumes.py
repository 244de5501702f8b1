"""Makes, saves and deletes volumes. A volume is a name for its latest revision in the store."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.model.scopes import tenant_of
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.clients.retry import retry_until_worker_online
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db import RacedError, idempotency, object_keys, objects, quotas, volumes
from caisson_scheduler.db.idempotency import IdempotencyKey
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.engine.runner import OperationRunner
from caisson_scheduler.keys.loans import lending
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.mounts import Volume
from caisson_scheduler.operations.save_volume import SaveVolume
from caisson_scheduler.placement.worker_cache import WorkerCache

DEFAULT_SIZE_MIB = 1024


@dataclass
class Volumes:
    runner: OperationRunner
    lifecycle: Lifecycle
    settings: SchedulerSettings
    database: Database
    vmm: VmmClient
    worker_cache: WorkerCache
    tasks: Tasks
    replica_id: int

    async def create(
        self, scope: str, name: str, size_mib: int, key: IdempotencyKey | None
    ) -> Volume:
        while not (made := await self.runner.replay(key)):
            work = self._make(scope, name, size_mib or DEFAULT_SIZE_MIB, key)
            if made := await self.tasks.finish(work):
                break
        return await self.database.query(volumes.require, made[0], scope)

    async def _make(
        self, scope: str, name: str, size_mib: int, key: IdempotencyKey | None
    ) -> list[str]:
        """Returns the volume's id, or nothing if another call came first."""
        volume_id, revision_id = new_id(), new_id()
        retry_timeout = self.settings.patience_seconds
        any_worker = partial(self.database.query, self.worker_cache.any_address)
        address = await retry_until_worker_online(retry_timeout, any_worker)
        async with self.database.connection() as connection:
            try:
                await volumes.check_name_free(connection, scope, name)
                await quotas.check_storage(connection, scope, size_mib)
            except CaissonError:
                if key and await idempotency.find(connection, key):
                    return []
                raise
            await objects.start_writing(connection, revision_id, self.replica_id)
            await object_keys.assign(connection, revision_id, tenant_of(scope), address)
        try:
            await failpoint("scheduler.volume.named")
            async with lending(self.database, address, [tenant_of(scope)]):
                await self.vmm.format_volume(address, revision_id, size_mib)
            await failpoint("scheduler.volume.formatted")
            async with self.database.transaction() as connection:
                await idempotency.note(connection, key, volume_id, "", [volume_id])
                await volumes.insert(connection, volume_id, scope, name, size_mib, revision_id)
        except RacedError:
            return []
        finally:
            try:
                await self.database.query(objects.stop_writing, revision_id)
            except CaissonError:
                self.tasks.spawn(self._stop_writing_later(revision_id))
        return [volume_id]

    async def _stop_writing_later(self, revision_id: str) -> None:
        """Outlasts an outage of the database, or an unused revision would be kept for a day."""
        while True:
            await asyncio.sleep(self.settings.reconcile_seconds)
            with suppress(CaissonError):
                return await self.database.query(objects.stop_writing, revision_id)

    async def save(self, scope: str, name: str) -> None:
        volume = await self.database.query(volumes.require, name, scope)
        if not volume.writer_id:
            return
        try:
            await self.lifecycle.perform(volume.writer_id, SaveVolume(volume_id=volume.id), scope)
        except CaissonError as error:
            if error.reason != Reason.SANDBOX_NOT_FOUND:
                raise
            # A writer that has been deleted since was saved then.
            current = await self.database.query(volumes.require, volume.id, scope)
            if current.writer_id == volume.writer_id:
                raise CaissonError(
                    Reason.WRONG_STATE,
                    f"Volume {volume.name!r} is written by a sandbox outside this key's scope.",
                ) from None

    async def delete(self, scope: str, name: str) -> None:
        async with self.database.transaction() as connection:
            found = await volumes.require(connection, name, scope)
            volume = (await volumes.lock(connection, [found.id], scope)).get(found.id)
            if volume and (user := volume.writer_id or next(iter(volume.reader_ids), "")):
                raise CaissonError(
                    Reason.WRONG_STATE,
                    f"Volume {volume.name!r} is attached to sandbox {user}. Delete that first.",
                )
            await volumes.delete(connection, found.id)
