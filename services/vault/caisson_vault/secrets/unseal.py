"""Opens the vault's own keys at a start, and makes them on an empty database."""

import os

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection, Database
from caisson_vault.crypto.ca import CertificateAuthority, new_ca
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.db import audit, envelopes
from caisson_vault.model.hash_chain import ORIGIN, HashChain

_AUDIT_KEY = "audit key"
_AUTHORITY = "certificate authority"
_TOKEN_KEY = "token key"


async def unseal_keys(
    database: Database, keyring: Keyring
) -> tuple[HashChain, CertificateAuthority, bytes]:
    async with database.transaction() as connection:
        await audit.lock_head(connection)
        if await envelopes.is_empty(connection):
            await _initialise(connection, keyring)
        if await envelopes.get(connection, _TOKEN_KEY) is None:
            await keyring.put(connection, _TOKEN_KEY, os.urandom(32))
        return (
            HashChain(await _open(connection, keyring, _AUDIT_KEY)),
            CertificateAuthority(await _open(connection, keyring, _AUTHORITY)),
            await _open(connection, keyring, _TOKEN_KEY),
        )


async def _initialise(connection: Connection, keyring: Keyring) -> None:
    await keyring.create_if_absent()
    audit_key = os.urandom(32)
    await keyring.put(connection, _AUDIT_KEY, audit_key)
    await keyring.put(connection, _AUTHORITY, new_ca())
    for end in ("start", "head"):
        await audit.set_end(connection, end, ORIGIN, HashChain(audit_key).seal(end, ORIGIN))


async def _open(connection: Connection, keyring: Keyring, label: str) -> bytes:
    envelope = await envelopes.get(connection, label)
    if envelope is None:
        raise CaissonError(
            Reason.INTERNAL, f"The {label} was removed from the database. Restore a backup."
        )
    return await keyring.open(envelope)
