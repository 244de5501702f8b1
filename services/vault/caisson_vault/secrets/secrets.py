"""Secrets. A value comes in through here, and leaves only through `Grants.effective_policy`."""

import asyncio

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import lineage, requested_scope, tenant_of
from caisson_proto.api.v1 import secret_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.secret_pb2 import Secret
from caisson_vault.audit.transaction import AuditedDatabase, Transaction
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.db import notifications, secrets
from caisson_vault.model.audit_details import summarise_binding, summarise_limit
from caisson_vault.model.credentials import sealing_context
from caisson_vault.model.kinds import parse_binding, parse_stored_value
from caisson_vault.model.limits import budget_of, normalise_rate
from caisson_vault.model.paging import DEFAULT_PAGE_SIZE, cut_page, read_token
from caisson_vault.model.secrets import parse_name, shown_to
from caisson_vault.model.tenant_bounds import require_room

# 64 of these, with their values, fit one gRPC message.
_MAX_BINDING_BYTES = 32768


async def seal(tx: Transaction, keyring: Keyring, secret: Secret, value: bytes) -> Secret:
    binding = secret.binding.SerializeToString()
    label = secrets.label_of(secret.scope, secret.name)
    await keyring.put(tx.connection, label, value, sealing_context(binding))
    return await secrets.put(tx.connection, secret, binding)


class Secrets:
    def __init__(self, db: AuditedDatabase, keyring: Keyring, bound: int) -> None:
        self.bound = bound
        self._db = db
        self._keyring = keyring

    async def set(self, caller: Caller, request: secret_pb2.SetSecretRequest) -> Secret:
        secret = Secret(
            name=parse_name(request.name),
            scope=requested_scope(request.scope, caller.scope),
            binding=parse_binding(request.binding),
            rate=normalise_rate(request.rate),
            budget=request.budget if request.HasField("budget") else None,
        )
        if secret.binding.ByteSize() > _MAX_BINDING_BYTES:
            raise CaissonError(
                Reason.LIMIT_EXCEEDED, "A secret's hosts and paths may total 32 KiB. Give fewer."
            )
        value = await asyncio.to_thread(parse_stored_value, secret.binding, request.value)
        async with self._db.transaction() as tx:
            if request.etag:
                old = await _stored(tx.connection, secret.scope, secret.name)
                if old.etag != request.etag:
                    raise CaissonError(
                        Reason.WRONG_STATE,
                        f"The secret {secret.name} has changed since it was read. Read it again.",
                    )
            else:
                old = await secrets.get(tx.connection, secret.scope, secret.name) or Secret()
            if not old.name:
                held = await secrets.count(tx.connection, tenant_of(secret.scope), members=False)
                remedy = "Revoke some, or have the operator raise vault.max_secrets"
                require_room(secret.scope, held + 1, self.bound, "secrets", remedy)
            secret.shared = (request if request.HasField("shared") else old).shared
            if request.reset_uses:
                await secrets.reset_uses(tx.connection, secret.scope, secret.name)
            limit = summarise_limit(secret.rate, budget_of(secret))
            detail = f"{limit}; {'uses reset; ' * request.reset_uses}{'shared; ' * secret.shared}"
            detail += summarise_binding(secret.binding)
            tx.record("secret.set", secret.scope, secret.name, detail)
            return await self._put(tx, secret, value)

    async def rotate(self, caller: Caller, request: secret_pb2.RotateSecretRequest) -> Secret:
        scope, name = requested_scope(request.scope, caller.scope), parse_name(request.name)
        # Off the lock and the event loop, as a private key is slow to check.
        binding = (await self._db.query(_stored, scope, name)).binding
        value = await asyncio.to_thread(parse_stored_value, binding, request.value)
        async with self._db.transaction() as tx:
            secret = await _stored(tx.connection, scope, name)
            if secret.binding.kind != binding.kind:
                raise CaissonError(
                    Reason.WRONG_STATE, f"The secret {name} has just become another kind."
                )
            # The new value must not go to hosts that were written straight into the database.
            envelope, sealed_with = await secrets.sealed(tx.connection, scope, name)
            await self._keyring.open(envelope, sealing_context(sealed_with))
            tx.record("secret.rotate", scope, name, f"version {secret.version + 1}")
            return await self._put(tx, secret, value)

    async def share(self, caller: Caller, request: secret_pb2.ShareSecretRequest) -> Secret:
        scope, name = requested_scope(request.scope, caller.scope), parse_name(request.name)
        async with self._db.transaction() as tx:
            if (await _stored(tx.connection, scope, name)).shared != request.shared:
                await secrets.set_shared(tx.connection, scope, name, request.shared)
                await notifications.scope_changed(tx.connection, scope)
                tx.record("secret.share" if request.shared else "secret.unshare", scope, name)
            return await _stored(tx.connection, scope, name)

    async def _put(self, tx: Transaction, secret: Secret, value: bytes) -> Secret:
        await notifications.scope_changed(tx.connection, secret.scope)
        return await seal(tx, self._keyring, secret, value)

    async def get(self, caller: Caller, request: secret_pb2.GetSecretRequest) -> Secret:
        scope, name = requested_scope(request.scope, caller.scope), parse_name(request.name)
        async with self._db.connection() as connection:
            secret = (await secrets.nearest(connection, scope, [name])).get(name)
            if secret is None or scope != caller.scope:
                return await _stored(connection, scope, name)
        return shown_to(secret, caller)

    async def page(
        self, caller: Caller, request: secret_pb2.ListSecretsRequest
    ) -> secret_pb2.ListSecretsResponse:
        scope = requested_scope(request.scope, caller.scope)
        size = request.page_size or DEFAULT_PAGE_SIZE
        last_scope, _, last_name = (read_token(request.page_token) or "").partition(":")
        # Only ones that the key cannot change: whoever empties a scope by its list must not
        # revoke its parent's secrets too.
        above = lineage(scope)[1:] if scope == caller.scope else []
        found = await self._db.query(secrets.page, scope, above, (last_scope, last_name), size + 1)
        found = [shown_to(secret, caller) for secret in found]
        listed, token = cut_page(found, size, lambda s: f"{s.scope}:{s.name}", Secret.ByteSize)
        return secret_pb2.ListSecretsResponse(secrets=listed, next_page_token=token)

    async def delete(self, caller: Caller, request: secret_pb2.DeleteSecretRequest) -> None:
        scope, name = requested_scope(request.scope, caller.scope), parse_name(request.name)
        async with self._db.transaction() as tx:
            await _stored(tx.connection, scope, name)
            await secrets.delete(tx.connection, scope, name)
            await notifications.scope_changed(tx.connection, scope)
            tx.record("secret.revoke", scope, name)


async def _stored(connection: Connection, scope: str, name: str) -> Secret:
    if secret := await secrets.get(connection, scope, name):
        return secret
    raise CaissonError(
        Reason.NOT_FOUND,
        f"Scope {scope or '/'} has no secret {name}. It was revoked, or is another scope's: "
        "`caisson secret ls` shows their scopes.",
    )
