"""Rotates the root key, in steps that a crash can come between.

The new key is on disk before anything is wrapped with it, and the old one stays there until the
database no longer needs it. A rotation that is cut short is finished at the next start.
"""

import logging

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.secret_pb2 import RotateRootKeyResponse
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.crypto.keyring import Keyring

log = logging.getLogger(__name__)


async def rotate_root_key(
    db: AuditedDatabase, keyring: Keyring, caller: Caller
) -> RotateRootKeyResponse:
    if caller.scope:
        raise CaissonError(
            Reason.PERMISSION_DENIED, "Only an admin key of the root scope can rotate the root key."
        )
    async with db.transaction() as tx:
        key = await keyring.add_key()
        await failpoint("vault.root_key_added")
        rewrapped = await keyring.rewrap(tx.connection)
        tx.record("root_key.rotate", "", key.id, f"{rewrapped} keys rewrapped")
    await failpoint("vault.root_key_rewrapped")
    async with db.transaction() as tx:
        await keyring.drop_old_keys(tx.connection)
    return RotateRootKeyResponse(root_key_id=key.id, rewrapped=rewrapped)


async def finish_rotation(db: AuditedDatabase, keyring: Keyring) -> None:
    try:
        async with db.transaction() as tx:
            if rewrapped := await keyring.rewrap(tx.connection):
                tx.record("root_key.rotate", "", detail=f"{rewrapped} keys rewrapped at a start")
    except CaissonError as error:
        # Both keys still work, and a damaged secret can be replaced only while the vault runs.
        log.error("the old root key is still in use", extra={"error": error.message})
        return
    try:
        async with db.transaction() as tx:
            await keyring.drop_old_keys(tx.connection)
    except CaissonError as error:
        log.warning("an unused root key stays in its file", extra={"error": error.message})
