"""What each sandbox was granted, and the values that its worker may therefore hold."""

import asyncio
import logging
import re
import secrets

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import lineage, parse_scope
from caisson_lib.policy import check_ceiling, normalise_policy
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.api.v1.secret_pb2 import Binding, Secret
from caisson_proto.vault.v1 import gateway_pb2
from caisson_proto.vault.v1.grant_pb2 import Grant, IssueGrantRequest
from caisson_vault.audit.log import AuditLog
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.db import grants as store
from caisson_vault.db import notifications, scopes
from caisson_vault.db import secrets as secret_store
from caisson_vault.db.grants import Pin, StoredGrant
from caisson_vault.grants import header_sets
from caisson_vault.model.audit_details import summarise_policy
from caisson_vault.secrets.secrets import parse_name

log = logging.getLogger(__name__)

# Safe as it stands in a URL, a header, a shell word and Basic credentials.
_PLACEHOLDER = re.compile(r"caisson_placeholder_[0-9a-f]{32}")


async def _nearest_secrets(connection: Connection, scope: str, names: list[str]) -> list[Secret]:
    found = await secret_store.nearest(connection, scope, names) if names else {}
    for name in names:
        if name not in found:
            raise CaissonError(
                Reason.NOT_FOUND,
                f"There is no secret {name} in scope {scope or '/'}. Store it with "
                f"`caisson secret set {name} --host HOST{f' --scope {scope}' * bool(scope)}`"
                + f", or share one from above with `caisson secret share {name}`" * bool(scope)
                + ".",
            )
    return [found[name] for name in names]


async def _held(
    connection: Connection, stored: StoredGrant | None, parent_id: str, scope: str
) -> StoredGrant | None:
    """What a sandbox holds already. A new fork holds what its parent does."""
    if stored is None and parent_id:
        stored = await store.get(connection, parent_id)
    return stored if stored and stored.scope == scope else None


class Grants:
    def __init__(self, audit_log: AuditLog, keyring: Keyring) -> None:
        self._log = audit_log
        self._keyring = keyring

    async def issue(self, request: IssueGrantRequest) -> Grant:
        """What a sandbox already holds is not checked again.

        Otherwise a narrower ceiling or a revoked secret, which the gateway enforces anyway, would
        stop it from resuming or forking.
        """
        scope, policy = parse_scope(request.scope), normalise_policy(request.policy)
        await self._check_ceilings(request, scope, policy)
        names = sorted(set(map(parse_name, request.secrets)))
        async with self._log.change() as change:
            connection = change.connection
            names += await header_sets.members(connection, scope, policy.header_set)
            stored = await store.get(connection, request.sandbox_id)
            old = await _held(connection, stored, request.parent_id, scope)
            pins = {name: pin for name, pin in (old.pins if old else {}).items() if name in names}
            new_names = [name for name in names if name not in pins]
            for secret in await _nearest_secrets(connection, scope, new_names):
                pins[secret.name] = Pin(
                    secret.scope, f"caisson_placeholder_{secrets.token_hex(16)}"
                )
            for name, placeholder in request.inherited_placeholders.items():
                if name in pins and _PLACEHOLDER.fullmatch(placeholder):
                    pins[name] = pins[name]._replace(placeholder=placeholder)
            grant = StoredGrant(scope, request.worker_id, policy, pins)
            if grant != stored:
                await store.put(connection, request.sandbox_id, grant)
                if pins or (stored and stored.pins):
                    await notifications.sandbox_changed(connection, request.sandbox_id)
                record = change.record("grant.issue", scope, detail=summarise_policy(policy))
                record.sandbox_id, record.worker_id = request.sandbox_id, request.worker_id
                record.secrets.extend(names)
        placeholders = {
            name: pin.placeholder for name, pin in pins.items() if not header_sets.is_member(name)
        }
        return Grant(scope=scope, policy=policy, placeholders=placeholders)

    async def _check_ceilings(self, request: IssueGrantRequest, scope: str, policy: Policy) -> None:
        """Off the lock and the event loop: with large policies it is slow, and uses would wait."""
        async with self._log.database.connection() as connection:
            ceilings = await scopes.ceilings(connection, lineage(scope))
            if not ceilings:
                return
            stored = await store.get(connection, request.sandbox_id)
            old = await _held(connection, stored, request.parent_id, scope)
        if not old or old.policy != policy:
            await asyncio.to_thread(check_ceiling, policy, ceilings, old.policy if old else None)

    async def revoke(self, sandbox_id: str) -> None:
        async with self._log.change() as change:
            scope = await store.delete(change.connection, sandbox_id)
            if scope is not None:
                await notifications.sandbox_changed(change.connection, sandbox_id)
                change.record("grant.revoke", scope).sandbox_id = sandbox_id

    async def rights(self, request: gateway_pb2.GetRightsRequest) -> gateway_pb2.GetRightsResponse:
        async with self._log.database.connection() as connection:
            ceilings = await scopes.ceilings(connection, lineage(parse_scope(request.scope)))
            held = await store.sealed_secrets(connection, request.sandbox_id, request.worker_id)
        rights = gateway_pb2.GetRightsResponse()
        for scope, policy in ceilings:
            rights.ceilings.add(scope=scope, policy=policy)
        for secret in held:
            try:
                value = await self._keyring.open(secret.envelope, secret.binding)
            except CaissonError as error:
                if error.reason == Reason.UNAVAILABLE:
                    raise
                log.error("a secret is withheld", extra={"error": error.message})
                continue
            granted = rights.secrets.add(
                name=secret.name,
                value=value,
                binding=Binding.FromString(secret.binding),
                revision=secret.revision,
                scope_depth=len(lineage(secret.scope)) - 1,
            )
            if header_sets.is_member(secret.name):
                # Any key that can use the scope may have set it, so it may be a guess at a secret.
                granted.scope_depth += 1
                granted.placeholder = secret.placeholder
                granted.readable = not header_sets.is_credential(granted.binding, value)
        return rights
