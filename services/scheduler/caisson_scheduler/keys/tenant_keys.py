"""Makes and fetches tenants' data keys.

An id names the same secret for ever, so secrets are kept in memory and serve while the vault is
away. Which id is current is read from the database at each use.
"""

import os

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Database
from caisson_lib.model.key_ids import (
    OWNER_BYTES,
    SHARED_OWNER,
    SHARED_TENANT,
    key_id,
    split_key_id,
)
from caisson_scheduler.clients.vault import VaultClient
from caisson_scheduler.db import tenant_keys
from caisson_scheduler.db.tenant_keys import KeyRecord
from caisson_scheduler.model.sealing import DataKey


class TenantKeys:
    def __init__(self, database: Database, vault: VaultClient) -> None:
        self._database = database
        self._vault = vault
        self._known: dict[bytes, DataKey] = {}

    async def current(self, tenant: str) -> DataKey:
        """To write with. A tenant's first is made when it is first needed."""
        record = await self._record(tenant)
        return await self.fetch(record if record.version else await self._add_version(record))

    async def rotate(self, tenant: str) -> int:
        return (await self._add_version(await self._record(tenant))).version

    async def describe(self, wanted: bytes) -> KeyRecord:
        owner, version = split_key_id(wanted)
        record = await self._database.query(tenant_keys.of_owner, owner)
        if not record or not 0 < version <= record.version:
            raise CaissonError(Reason.NOT_FOUND, f"Key {wanted.hex()} was erased, or never made.")
        return record._replace(version=version)

    async def by_id(self, wanted: bytes) -> DataKey:
        return self._known.get(wanted) or await self.fetch(await self.describe(wanted))

    async def fetch(self, record: KeyRecord) -> DataKey:
        wanted = key_id(record.owner, record.version)
        if wanted not in self._known:
            self._known[wanted] = DataKey(wanted, await self._vault.get_key(record.tenant, wanted))
        return self._known[wanted]

    async def forget_erased(self) -> None:
        """Any replica may have erased them."""
        owners = {wanted: split_key_id(wanted)[0] for wanted in self._known}
        erased = await self._database.query(tenant_keys.absent, set(owners.values()))
        for wanted, owner in owners.items():
            if owner in erased:
                self._known.pop(wanted, None)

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
