"""Headers that a sandbox's creator gives for the gateway to set.

Each is stored as a secret under a name that no caller can spell, so it is encrypted, audited and
limited like any other.
"""

import hashlib
from secrets import token_bytes

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import requested_scope, tenant_of
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.secret_pb2 import CreateHeaderSetRequest, Secret
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.db import secrets
from caisson_vault.model.audit_details import summarise_binding
from caisson_vault.model.secrets import MEMBER_PREFIX, parse_header
from caisson_vault.model.tenant_bounds import require_room
from caisson_vault.secrets.secrets import seal

_MAX_BYTES = 64 << 10
# A create may wait this long for its template before it is granted the set.
_GRACE_SECONDS = 3600
# They are bounded apart, so that they never take the room of an admin's secrets.
_MEMBERS_PER_SECRET = 10


async def create(
    db: AuditedDatabase,
    keyring: Keyring,
    caller: Caller,
    request: CreateHeaderSetRequest,
    max_secrets: int,
) -> str:
    scope = requested_scope(request.scope, caller.scope)
    if request.ByteSize() > _MAX_BYTES:
        raise CaissonError(Reason.LIMIT_EXCEEDED, "The headers may total 64 KiB. Give fewer.")
    members = [parse_header(header) for header in request.headers]
    # Without a key, nothing may let the id confirm a guess at the values.
    salt = b"" if request.idempotency_key else token_bytes(16)
    set_id = hashlib.sha256(salt + request.SerializeToString()).hexdigest()[:32]
    async with db.transaction(exclusive=False) as tx:
        for number, (binding, value) in enumerate(members):
            name = f"{MEMBER_PREFIX}{set_id}.{number:02}"
            tx.record("secret.set", scope, name, summarise_binding(binding))
            await seal(tx, keyring, Secret(name=name, scope=scope, binding=binding), value)
        count = await secrets.count(tx.connection, tenant_of(scope), members=True)
        remedy = "Wait for unused ones to be erased, or have the operator raise vault.max_secrets"
        require_room(scope, count, max_secrets * _MEMBERS_PER_SECRET, "stored headers", remedy)
    return set_id


async def members(connection: Connection, scope: str, set_id: str) -> list[str]:
    if not set_id:
        return []
    if names := await secrets.named_like(connection, scope, f"{MEMBER_PREFIX}{set_id}."):
        return names
    raise CaissonError(
        Reason.NOT_FOUND, f"Scope {scope or '/'} has no header set {set_id}. Create it again."
    )


async def erase_unused(db: AuditedDatabase, grace_seconds: float = _GRACE_SECONDS) -> None:
    while True:
        async with db.transaction() as tx:
            unused = await secrets.unused_members(tx.connection, grace_seconds, limit=200)
            for scope, name in unused:
                await secrets.delete(tx.connection, scope, name)
                tx.record("secret.revoke", scope, name, "no sandbox has it")
        if not unused:
            return
