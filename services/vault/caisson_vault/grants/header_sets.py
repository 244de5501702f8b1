"""Headers that a sandbox's creator gives for the gateway to set.

Each is stored as a secret under a name that no caller can spell, so it is encrypted, audited and
limited like any other.
"""

import hashlib
import re
import secrets

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import requested_scope, tenant_of
from caisson_lib.policy import SecretBinding
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.secret_pb2 import AttachedHeader, Binding, CreateHeaderSetRequest, Secret
from caisson_vault.audit.log import AuditLog
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.db import secrets as store
from caisson_vault.model.audit_details import summarise_binding
from caisson_vault.model.tenant_bounds import require_room
from caisson_vault.secrets.secrets import parse_value, seal

_MAX_BYTES = 64 << 10
# A create may wait this long for its template before it is granted the set.
_GRACE_SECONDS = 3600
_CREDENTIAL = re.compile(r"auth|cookie|credential|key|passw|secret|session|signature|token", re.I)
# They are bounded apart, so that they never take the room of an admin's secrets.
_MEMBERS_PER_SECRET = 10
_SHORTEST = 8
_SCHEME = re.compile(r"(?:Basic|Bearer|Token) +(?=\S)", re.I)


def is_member(name: str) -> bool:
    return name.startswith(store.MEMBER_PREFIX)


def is_credential(binding: Binding, value: bytes) -> bool:
    """To hide echoes of any other header, such as `X-Max-Tokens: 100`, would mangle replies."""
    return len(value) >= _SHORTEST and bool(_CREDENTIAL.search(binding.header.partition(":")[0]))


def _parse(header: AttachedHeader) -> tuple[Binding, bytes]:
    """A scheme goes in the binding, so that an echo of the bare token is hidden too."""
    value = parse_value(header.value)
    scheme = found[0] if (found := _SCHEME.match(value.decode())) else ""
    if ":" in header.name:
        raise CaissonError(Reason.INVALID_ARGUMENT, "A header's name cannot hold a colon.")
    binding = Binding(hosts=[header.host], header=f"{header.name}: {scheme}{{}}")
    return SecretBinding(binding).to_proto(), value[len(scheme) :]


async def create(
    log: AuditLog,
    keyring: Keyring,
    caller: Caller,
    request: CreateHeaderSetRequest,
    max_secrets: int,
) -> str:
    scope = requested_scope(request.scope, caller.scope)
    if request.ByteSize() > _MAX_BYTES:
        raise CaissonError(Reason.LIMIT_EXCEEDED, "The headers may total 64 KiB. Give fewer.")
    members = [_parse(header) for header in request.headers]
    # Without a key, nothing may let the id confirm a guess at the values.
    salt = b"" if request.idempotency_key else secrets.token_bytes(16)
    set_id = hashlib.sha256(salt + request.SerializeToString()).hexdigest()[:32]
    async with log.change() as change:
        for number, (binding, value) in enumerate(members):
            name = f"{store.MEMBER_PREFIX}{set_id}.{number:02}"
            change.record("secret.set", scope, name, summarise_binding(binding))
            await seal(change, keyring, Secret(name=name, scope=scope, binding=binding), value)
        count = await store.count(change.connection, tenant_of(scope), members=True)
        cure = "Wait for unused ones to be erased, or have the operator raise vault.max_secrets"
        require_room(scope, count, max_secrets * _MEMBERS_PER_SECRET, "stored headers", cure)
    return set_id


async def members(connection: Connection, scope: str, set_id: str) -> list[str]:
    if not set_id:
        return []
    if names := await store.named_like(connection, scope, f"{store.MEMBER_PREFIX}{set_id}."):
        return names
    raise CaissonError(
        Reason.NOT_FOUND, f"Scope {scope or '/'} has no header set {set_id}. Create it again."
    )


async def erase_unused(log: AuditLog, grace_seconds: float = _GRACE_SECONDS) -> None:
    while True:
        async with log.change() as change:
            unused = await store.unused_members(change.connection, grace_seconds, limit=200)
            for scope, name in unused:
                await store.delete(change.connection, scope, name)
                change.record("secret.revoke", scope, name, "no sandbox has it")
        if not unused:
            return
