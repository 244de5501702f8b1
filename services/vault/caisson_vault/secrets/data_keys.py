"""Tenants' data keys. Each version is an envelope, so rotating the root key covers them."""

import os

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.key_ids import SHARED_TENANT, split_key_id
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.db import envelopes, keys, notifications, secrets


def _prefix(owner: bytes) -> str:
    return f"data key {owner.hex()} "


def _label(key_id: bytes) -> str:
    owner, version = split_key_id(key_id)
    return f"{_prefix(owner)}{version}"


class DataKeys:
    def __init__(self, db: AuditedDatabase, keyring: Keyring) -> None:
        self._db = db
        self._keyring = keyring

    async def make(self, tenant: str, key_id: bytes) -> None:
        async with self._db.transaction(exclusive=False) as tx:
            if await envelopes.get(tx.connection, _label(key_id)):
                return
            await self._keyring.put(tx.connection, _label(key_id), os.urandom(32), tenant.encode())
            _, version = split_key_id(key_id)
            action = "data_key.create" if version == 1 else "data_key.rotate"
            scope, subject = ("", "shared") if tenant == SHARED_TENANT else (tenant, tenant or "/")
            tx.record(action, scope, subject, f"version {version}")

    async def get(self, tenant: str, key_id: bytes) -> bytes:
        if envelope := await self._db.query(envelopes.get, _label(key_id)):
            return await self._keyring.open(envelope, tenant.encode())
        raise CaissonError(
            Reason.NOT_FOUND,
            f"The vault has no key {key_id.hex()}. Restore both schemas from the same backup.",
        )

    async def erase_tenant(self, tenant: str, owner: bytes) -> None:
        async with self._db.transaction() as tx:
            versions = await envelopes.delete_all(tx.connection, _prefix(owner))
            values = await secrets.delete_all(tx.connection, tenant)
            revoked = await keys.revoke_all(tx.connection, tenant)
            await notifications.scope_changed(tx.connection, tenant)
            detail = f"data key versions {versions}, secrets {values}, API keys {revoked}"
            tx.record("tenant.erase", tenant, tenant, detail)
