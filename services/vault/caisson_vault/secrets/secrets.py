"""Secrets. A value comes in through here, and leaves only through `Grants.rights`."""

import re

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import lineage, requested_scope, tenant_of, within
from caisson_lib.policy import SecretBinding
from caisson_proto.api.v1 import secret_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.secret_pb2 import Binding, Secret
from caisson_vault.audit.log import AuditLog, Change
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.db import notifications
from caisson_vault.db import secrets as store
from caisson_vault.model.audit_details import summarise_binding, summarise_limit
from caisson_vault.model.limits import normalise_rate
from caisson_vault.model.paging import DEFAULT_PAGE_SIZE, cut_page, read_token
from caisson_vault.model.tenant_bounds import require_room

MAX_VALUE_BYTES = 16384
# 64 of these, with their values, fit one gRPC message.
_MAX_BINDING_BYTES = 32768
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def parse_name(text: str) -> str:
    if not _NAME.fullmatch(name := text.strip()):
        # The text is not repeated, as it may be NAME=VALUE.
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            "A secret's name is also its environment variable: up to 128 letters, digits and '_', "
            "not starting with a digit, such as GITHUB_TOKEN. Its value is given apart.",
        )
    return name


def parse_value(text: str) -> bytes:
    # HTTP drops the space around a header's value, so it could never be part of a credential.
    value = text.removeprefix("\ufeff").strip()
    if not value:
        problem = "is empty. Give it one"
    elif _CONTROL.search(value):
        problem = "has a line break or control character, which no header can carry. Give one line"
    elif len(value.encode()) > MAX_VALUE_BYTES:
        problem = f"is longer than {MAX_VALUE_BYTES} bytes. Give only the credential itself"
    else:
        return value.encode()
    raise CaissonError(Reason.INVALID_ARGUMENT, f"The secret's value {problem}.")


async def seal(change: Change, keyring: Keyring, secret: Secret, value: bytes) -> Secret:
    binding = secret.binding.SerializeToString()
    await keyring.put(change.connection, store.label_of(secret.scope, secret.name), value, binding)
    return await store.put(change.connection, secret, binding)


class Secrets:
    def __init__(self, log: AuditLog, keyring: Keyring, bound: int) -> None:
        self.bound = bound
        self._log = log
        self._keyring = keyring

    async def set(self, caller: Caller, request: secret_pb2.SetSecretRequest) -> Secret:
        secret = Secret(
            name=parse_name(request.name),
            scope=requested_scope(request.scope, caller.scope),
            binding=SecretBinding(request.binding).to_proto(),
            rate=normalise_rate(request.rate),
            budget=request.budget if request.HasField("budget") else None,
        )
        if secret.binding.ByteSize() > _MAX_BINDING_BYTES:
            raise CaissonError(
                Reason.LIMIT_EXCEEDED, "A secret's hosts and paths may total 32 KiB. Give fewer."
            )
        value = parse_value(request.value)
        async with self._log.change() as change:
            if request.etag:
                old = await _stored(change.connection, secret.scope, secret.name)
                if old.etag != request.etag:
                    raise CaissonError(
                        Reason.WRONG_STATE,
                        f"The secret {secret.name} has changed since it was read. Read it again.",
                    )
            else:
                old = await store.get(change.connection, secret.scope, secret.name) or Secret()
            if not old.name:
                held = await store.count(change.connection, tenant_of(secret.scope), members=False)
                cure = "Revoke some, or have the operator raise vault.max_secrets"
                require_room(secret.scope, held + 1, self.bound, "secrets", cure)
            secret.shared = (request if request.HasField("shared") else old).shared
            if request.reset_uses:
                await store.reset_uses(change.connection, secret.scope, secret.name)
            limit = summarise_limit(secret.rate, store.budget_of(secret))
            detail = f"{limit}; {'uses reset; ' * request.reset_uses}{'shared; ' * secret.shared}"
            detail += summarise_binding(secret.binding)
            change.record("secret.set", secret.scope, secret.name, detail)
            return await self._put(change, secret, value)

    async def rotate(self, caller: Caller, request: secret_pb2.RotateSecretRequest) -> Secret:
        scope, name = requested_scope(request.scope, caller.scope), parse_name(request.name)
        value = parse_value(request.value)
        async with self._log.change() as change:
            secret = await _stored(change.connection, scope, name)
            # The new value must not go to hosts that were written straight into the database.
            await self._keyring.open(*await store.sealed(change.connection, scope, name))
            change.record("secret.rotate", scope, name, f"version {secret.version + 1}")
            return await self._put(change, secret, value)

    async def share(self, caller: Caller, request: secret_pb2.ShareSecretRequest) -> Secret:
        scope, name = requested_scope(request.scope, caller.scope), parse_name(request.name)
        async with self._log.change() as change:
            if (await _stored(change.connection, scope, name)).shared != request.shared:
                await store.set_shared(change.connection, scope, name, request.shared)
                await notifications.scope_changed(change.connection, scope)
                change.record("secret.share" if request.shared else "secret.unshare", scope, name)
            return await _stored(change.connection, scope, name)

    async def _put(self, change: Change, secret: Secret, value: bytes) -> Secret:
        await notifications.scope_changed(change.connection, secret.scope)
        return await seal(change, self._keyring, secret, value)

    async def get(self, caller: Caller, request: secret_pb2.GetSecretRequest) -> Secret:
        scope, name = requested_scope(request.scope, caller.scope), parse_name(request.name)
        async with self._log.database.connection() as connection:
            secret = (await store.nearest(connection, scope, [name])).get(name)
            if secret is None or scope != caller.scope:
                return await _stored(connection, scope, name)
        return _shown(secret, caller)

    async def page(
        self, caller: Caller, request: secret_pb2.ListSecretsRequest
    ) -> secret_pb2.ListSecretsResponse:
        scope = requested_scope(request.scope, caller.scope)
        size = request.page_size or DEFAULT_PAGE_SIZE
        last_scope, _, last_name = (read_token(request.page_token) or "").partition(":")
        # Only ones that the key cannot change: whoever empties a scope by its list must not
        # revoke its parent's secrets too.
        above = lineage(scope)[1:] if scope == caller.scope else []
        async with self._log.database.connection() as connection:
            found = await store.page(connection, scope, above, (last_scope, last_name), size + 1)
        found = [_shown(secret, caller) for secret in found]
        secrets, token = cut_page(found, size, lambda s: f"{s.scope}:{s.name}", Secret.ByteSize)
        return secret_pb2.ListSecretsResponse(secrets=secrets, next_page_token=token)

    async def delete(self, caller: Caller, request: secret_pb2.DeleteSecretRequest) -> None:
        scope, name = requested_scope(request.scope, caller.scope), parse_name(request.name)
        async with self._log.change() as change:
            await _stored(change.connection, scope, name)
            await store.delete(change.connection, scope, name)
            await notifications.scope_changed(change.connection, scope)
            change.record("secret.revoke", scope, name)


def _shown(secret: Secret, caller: Caller) -> Secret:
    """A scope below learns where it may send a secret, and nothing of how others use it."""
    if within(secret.scope, caller.scope):
        return secret
    binding = secret.binding
    return Secret(
        name=secret.name,
        scope=secret.scope,
        binding=Binding(hosts=binding.hosts, methods=binding.methods, paths=binding.paths),
        create_time=secret.create_time,
        update_time=secret.update_time,
        shared=True,
        inherited=True,
    )


async def _stored(connection: Connection, scope: str, name: str) -> Secret:
    if secret := await store.get(connection, scope, name):
        return secret
    raise CaissonError(
        Reason.NOT_FOUND,
        f"Scope {scope or '/'} has no secret {name}. It was revoked, or is another scope's: "
        "`caisson secret ls` shows their scopes.",
    )
