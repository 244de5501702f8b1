"""Gives a worker a tenant's key only while it has work that needs it."""

import logging
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Database
from caisson_lib.model.key_ids import SHARED_TENANT
from caisson_lib.rpc.mtls_server import PEER
from caisson_proto.scheduler.v1.fleet_pb2 import GetStoreKeyRequest
from caisson_scheduler.db import key_loans, object_keys
from caisson_scheduler.keys.tenant_keys import TenantKeys
from caisson_scheduler.model import worker_lease
from caisson_scheduler.model.key_rules import builds_tenant
from caisson_scheduler.model.sealing import DataKey

log = logging.getLogger(__name__)


@dataclass
class KeyIssuer:
    database: Database
    keys: TenantKeys

    async def issue(self, request: GetStoreKeyRequest) -> DataKey:
        """The server has checked that `worker_id` is the name in the caller's certificate."""
        if request.HasField("key_id"):
            record = await self.keys.describe(request.key_id)
            await self._check(request.worker_id, record.tenant)
            return await self.keys.fetch(record)
        tenant = await self._tenant_to_write(request)
        await self._check(request.worker_id, tenant)
        return await self.keys.current(tenant)

    async def _tenant_to_write(self, request: GetStoreKeyRequest) -> str:
        if request.HasField("build_scope"):
            return builds_tenant(request.build_scope)
        if not request.HasField("object_id"):
            return SHARED_TENANT
        tenant = await self.database.query(object_keys.tenant, request.object_id)
        if tenant is None:
            raise CaissonError(Reason.PERMISSION_DENIED, "No such object is to be written.")
        return tenant

    async def _check(self, worker_id: str, tenant: str) -> None:
        peer = PEER.get()
        generation = peer.identity.generation if peer else 0
        if tenant == SHARED_TENANT:
            if await self.database.query(key_loans.is_shut_out, worker_id, generation):
                raise worker_lease.was_removed(worker_id)
        elif not await self.database.query(key_loans.has_work, worker_id, generation, tenant):
            log.warning("a key was refused", extra={"worker": worker_id, "tenant": tenant or "/"})
            raise CaissonError(
                Reason.PERMISSION_DENIED, f"Worker {worker_id} has no work that needs this key."
            )
