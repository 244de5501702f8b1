"""Makes and fetches tenants' data keys.

An id names the same secret for ever, so secrets are kept in memory and serve while the vault is
away. Which id is current, and whether it was erased, is read from the database at each use.
"""

import os
from dataclasses import dataclass, field

from caisson_lib.database import Database
from caisson_lib.model.key_ids import OWNER_BYTES, SHARED_OWNER, SHARED_TENANT, key_id
from caisson_scheduler.clients.vault import VaultClient
from caisson_scheduler.db import tenant_keys
from caisson_scheduler.db.tenant_keys import KeyRecord


@dataclass(frozen=True)
class DataKey:
    id: bytes
    secret: bytes = field(repr=False)


class TenantKeys:
    def __init__(self, database: Database, vault: VaultClient) -> None:
        self._database = database
        self._vault = vault
        self._known: dict[KeyRecord, DataKey] = {}

    async def current(self, tenant: str) -> DataKey:
        """To write with. A tenant's first is made when it is first needed."""
        record = await self._record(tenant)
        return await self.fetch(record if record.version else await self._add_version(record))

    async def fetch(self, record: KeyRecord) -> DataKey:
        if record not in self._known:
            wanted = key_id(record.owner, record.version)
            self._known[record] = DataKey(wanted, await self._vault.get_key(record.tenant, wanted))
        return self._known[record]

    async def _record(self, tenant: str) -> KeyRecord:
        async with self._database.connection() as connection:
            while not (record := await tenant_keys.of_tenant(connection, tenant)):
                owner = SHARED_OWNER if tenant == SHARED_TENANT else os.urandom(OWNER_BYTES)
                await tenant_keys.insert(connection, tenant, owner)
        return record

    async def _add_version(self, record: KeyRecord) -> KeyRecord:
        """The vault has it before anything can be written under it."""
        version = record.version + 1
        await self._vault.make_key(record.tenant, key_id(record.owner, version))
        await self._database.query(tenant_keys.raise_version, record.owner, version)
        return record._replace(version=version)
