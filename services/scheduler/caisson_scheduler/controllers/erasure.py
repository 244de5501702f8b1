"""Erases a tenant: deletes all that it has, and then has the vault destroy its key.

An erasure is recorded first, with the replica that drives it, and every step can be repeated. The
key goes last, since a VM that cannot fetch its pages could hold up its own deletion.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.locks import Locks
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_scheduler.clients.vault import VaultClient
from caisson_scheduler.db import erasures, tenant_keys
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.keys.tenant_keys import TenantKeys
from caisson_scheduler.operations.delete import Delete

_AT_ONCE = 16
_NAMED = 10
_POLL_SECONDS = 0.5


@dataclass
class Eraser:
    lifecycle: Lifecycle
    keys: TenantKeys
    database: Database
    vault: VaultClient
    tasks: Tasks
    replica_id: int
    _driving: Locks = field(default_factory=Locks)

    async def erase(self, tenant: str) -> None:
        async with self.database.transaction() as connection:
            await erasures.begin(connection, tenant, self.replica_id)
            if users := await erasures.users_outside(connection, tenant, _NAMED):
                raise CaissonError(
                    Reason.WRONG_STATE,
                    f"Sandboxes outside {tenant} mount its volumes, or come from its snapshots or "
                    f"templates. Delete them first: {' '.join(users)}",
                )
        while True:
            await self.tasks.finish(self._drive(tenant))
            # Another replica may be driving it.
            if await self.database.query(erasures.owner_of, tenant) is None:
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def finish_interrupted(self) -> None:
        async with self.database.connection() as connection:
            await erasures.adopt(connection, self.replica_id)
            tenants = await erasures.owned(connection, self.replica_id)
        await _all([self._drive(tenant) for tenant in tenants])

    async def _drive(self, tenant: str) -> None:
        query = self.database.query
        async with self._driving.of(tenant):
            # Or it could erase a later tenant of the same name.
            if await query(erasures.owner_of, tenant) != self.replica_id:
                return
            await failpoint("scheduler.erase.begun")
            while ids := await query(erasures.sandbox_ids, tenant, _AT_ONCE):
                await _all([self._delete(sandbox_id) for sandbox_id in ids])
            await query(erasures.delete_stored, tenant)
            await failpoint("scheduler.erase.emptied")
            record = await query(tenant_keys.of_tenant, tenant)
            await self.vault.erase_tenant(tenant, record.owner if record else b"")
            await failpoint("scheduler.erase.destroyed")
            async with self.database.transaction() as connection:
                await erasures.end(connection, tenant)
            await self.keys.forget_erased()

    async def _delete(self, sandbox_id: str) -> None:
        delete = Delete(reason="its tenant was erased", discards_volume_changes=True)
        try:
            await self.lifecycle.perform(sandbox_id, delete)
        except CaissonError as error:
            if error.reason != Reason.SANDBOX_NOT_FOUND:  # It never started.
                raise


async def _all(steps: Sequence[Awaitable[None]]) -> None:
    """A failure is raised only once the others have ended."""
    for result in await asyncio.gather(*steps, return_exceptions=True):
        if result is not None:
            raise result
