"""API keys. A key is 160 random bits, so a plain SHA-256 of it is safe to store."""

import hashlib
import re
import secrets
from datetime import UTC, datetime, timedelta

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import lineage, requested_scope, tenant_of, within
from caisson_proto.api.v1 import key_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN, ROLE_USE, Role
from caisson_vault.audit.transaction import AuditedDatabase, Transaction
from caisson_vault.db import call_meters, keys
from caisson_vault.model.paging import DEFAULT_PAGE_SIZE, cut_page, read_token
from caisson_vault.model.tenant_bounds import require_room

_TOKEN = re.compile(r"(?:caisson|e2b)_([0-9a-f]{40})")


def _digest(hex_part: str) -> bytes:
    return hashlib.sha256(hex_part.encode()).digest()


def _why_ended(key: key_pb2.Key) -> str | None:
    if key.HasField("revoke_time"):
        return f"The API key {key.id} was revoked. Ask an admin for a new one."
    if key.HasField("expire_time") and key.expire_time.ToDatetime(UTC) <= datetime.now(UTC):
        return f"The API key {key.id} has expired. Ask an admin for a new one."
    return None


class ApiKeys:
    def __init__(self, db: AuditedDatabase, bound: int) -> None:
        self._db = db
        self._bound = bound

    async def authenticate(self, token: str) -> Caller:
        if match := _TOKEN.fullmatch(token.strip()):
            async with self._db.connection() as connection:
                if key := await keys.by_digest(connection, _digest(match[1])):
                    return await _caller(connection, key)
        raise CaissonError(
            Reason.UNAUTHENTICATED,
            "The API key is not known here. Set CAISSON_API_KEY to one from `caisson env` or "
            "`caisson key create`.",
        )

    async def check(self, key_id: str) -> Caller:
        async with self._db.connection() as connection:
            if key := await keys.by_id(connection, key_id):
                return await _caller(connection, key)
        raise CaissonError(Reason.UNAUTHENTICATED, "The token's API key is not known here.")

    async def issue_root(self) -> str:
        async with self._db.transaction(exclusive=False) as tx:
            issued = await _issue(tx, key_pb2.Key(name="caisson up", role=ROLE_ADMIN), None)
        return issued.token

    async def create(
        self, caller: Caller, request: key_pb2.CreateKeyRequest
    ) -> key_pb2.CreateKeyResponse:
        key = key_pb2.Key(
            name=request.name.strip(),
            scope=requested_scope(request.scope, caller.scope),
            role=request.role or ROLE_USE,
            issuer_id=caller.key_id,
        )
        ends = []
        if request.expires_in_seconds:
            ends.append(datetime.now(UTC) + timedelta(seconds=request.expires_in_seconds))
        async with self._db.transaction(exclusive=False) as tx:
            if issuer := await keys.by_id(tx.connection, caller.key_id):
                # The api may still remember a key that has just ended. It must not issue one.
                if why := _why_ended(issuer):
                    raise CaissonError(Reason.UNAUTHENTICATED, why)
                if issuer.HasField("expire_time"):
                    ends.append(issuer.expire_time.ToDatetime(UTC))
            await self._make_room(tx.connection, key.scope)
            return await _issue(tx, key, min(ends, default=None))

    async def _make_room(self, connection: Connection, scope: str) -> None:
        count = await keys.count(connection, tenant_of(scope)) + 1
        if 0 < self._bound < count:
            count -= await keys.forget_ended(connection, tenant_of(scope), count - self._bound)
        remedy = "Revoke some, or have the operator raise vault.max_keys"
        require_room(scope, count, self._bound, "keys", remedy)

    async def page(
        self, caller: Caller, request: key_pb2.ListKeysRequest
    ) -> key_pb2.ListKeysResponse:
        scope = requested_scope(request.scope, caller.scope)
        size = request.page_size or DEFAULT_PAGE_SIZE
        found = await self._db.query(keys.page, scope, read_token(request.page_token), size + 1)
        listed, token = cut_page(found, size, lambda key: key.id, key_pb2.Key.ByteSize)
        return key_pb2.ListKeysResponse(keys=listed, next_page_token=token)

    async def revoke(
        self, caller: Caller, request: key_pb2.RevokeKeyRequest
    ) -> key_pb2.RevokeKeyResponse:
        async with self._db.transaction(exclusive=False) as tx:
            key = await keys.by_id(tx.connection, request.key_id)
            if key is None or not within(key.scope, caller.scope):
                # The text is not repeated, as it may be a whole key given in place of its id.
                raise CaissonError(
                    Reason.NOT_FOUND, "No key has that id. `caisson key ls` shows the ids."
                )
            if not key.HasField("revoke_time"):
                tx.record("key.revoke", key.scope, key.id)
                key = await keys.revoke(tx.connection, key.id)
            if request.keep_issued:
                return key_pb2.RevokeKeyResponse(key=key)
            # The caller's stays, so that a key can retire the one that it replaces.
            issued = await keys.revoke_issued(tx.connection, key.id, caller.key_id)
            for each in issued:
                tx.record("key.revoke", each.scope, each.id, f"it descends from {key.id}")
            return key_pb2.RevokeKeyResponse(key=key, issued_revoked=len(issued))


async def _caller(connection: Connection, key: key_pb2.Key) -> Caller:
    if why := _why_ended(key):
        raise CaissonError(Reason.UNAUTHENTICATED, why)
    # No one could lift a rate that had locked the root's admins out.
    exempt = not key.scope and key.role == ROLE_ADMIN
    has_api_rate = not exempt and await call_meters.any_rate(connection, lineage(key.scope))
    return Caller(key_id=key.id, scope=key.scope, role=key.role, has_api_rate=has_api_rate)


async def _issue(
    tx: Transaction, key: key_pb2.Key, expires_at: datetime | None
) -> key_pb2.CreateKeyResponse:
    hex_part = secrets.token_hex(20)
    key.id = f"key_{secrets.token_hex(8)}"
    key = await keys.insert(tx.connection, key, _digest(hex_part), expires_at)
    role = Role.Name(key.role).removeprefix("ROLE_").lower()
    until = f" until {expires_at:%Y-%m-%dT%H:%M:%SZ}" if expires_at else ""
    tx.record("key.create", key.scope, key.id, f"role {role}{until}")
    return key_pb2.CreateKeyResponse(key=key, token=f"caisson_{hex_part}")
