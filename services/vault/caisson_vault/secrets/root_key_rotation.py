"""Rotates the root key, in steps that a crash can come between.

The new key is on disk before anything is wrapped with it, and the old one stays there until the
database no longer needs it. A rotation that is cut short is finished at the next start.
"""

import logging

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.secret_pb2 import RotateRootKeyResponse
from caisson_vault.audit.log import AuditLog
from caisson_vault.crypto.keyring import Keyring

logger = logging.getLogger(__name__)


async def rotate_root_key(log: AuditLog, keyring: Keyring, caller: Caller) -> RotateRootKeyResponse:
    if caller.scope:
        raise CaissonError(
            Reason.PERMISSION_DENIED, "Only an admin key of the root scope can rotate the root key."
        )
    async with log.change() as change:
        key = await keyring.add_key()
        await failpoint("vault.root_key_added")
        rewrapped = await keyring.rewrap(change.connection)
        change.record("root_key.rotate", "", key.id, f"{rewrapped} keys rewrapped")
    await failpoint("vault.root_key_rewrapped")
    async with log.change() as change:
        await keyring.drop_old_keys(change.connection)
    return RotateRootKeyResponse(root_key_id=key.id, rewrapped=rewrapped)


async def finish_rotation(log: AuditLog, keyring: Keyring) -> None:
    try:
        async with log.change() as change:
            if rewrapped := await keyring.rewrap(change.connection):
                change.record(
                    "root_key.rotate", "", detail=f"{rewrapped} keys rewrapped at a start"
                )
    except CaissonError as error:
        # Both keys still work, and a damaged secret can be replaced only while the vault runs.
        logger.error("the old root key is still in use", extra={"error": error.message})
        return
    try:
        async with log.change() as change:
            await keyring.drop_old_keys(change.connection)
    except CaissonError as error:
        logger.warning("an unused root key stays in its file", extra={"error": error.message})
