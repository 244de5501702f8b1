"""What each sandbox was granted, and the values that its worker may therefore hold."""

import asyncio
import logging
import re
from functools import partial
from secrets import token_hex

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import lineage, parse_scope
from caisson_lib.policy import check_ceiling, normalise_policy
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.api.v1.secret_pb2 import Binding, Secret
from caisson_proto.vault.v1.gateway_pb2 import GetRightsRequest, GetRightsResponse
from caisson_proto.vault.v1.grant_pb2 import Grant, IssueGrantRequest
from caisson_vault.audit.transaction import Attempt, AuditedDatabase
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.db import grants, notifications, scopes, secrets
from caisson_vault.db.grants import GrantedSecret, StoredGrant
from caisson_vault.grants import header_sets
from caisson_vault.model.audit_details import summarise_policy
from caisson_vault.model.credentials import aliases_of, reveal, sealing_context
from caisson_vault.model.pending_batches import require_storable
from caisson_vault.model.secrets import is_credential, is_member, parse_name

log = logging.getLogger(__name__)

# Safe as it stands in a URL, a header, a shell word and Basic credentials.
_PLACEHOLDER = re.compile(r"caisson_placeholder_[0-9a-f]{32}")
# Fewer than the smallest pool, so that a burst of creates leaves a connection for uses of secrets.
_AT_ONCE = 6


async def _nearest_secrets(connection: Connection, scope: str, names: list[str]) -> list[Secret]:
    found = await secrets.nearest(connection, scope, names) if names else {}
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
        stored = (await grants.get(connection, parent_id)).grant
    return stored if stored and stored.scope == scope else None


class Grants:
    def __init__(self, db: AuditedDatabase, keyring: Keyring) -> None:
        self._db = db
        self._keyring = keyring
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def issue(self, request: IssueGrantRequest) -> Grant:
        """What a sandbox already holds is not checked again.

        Otherwise a narrower ceiling or a revoked secret, which the gateway enforces anyway, would
        stop it from resuming or forking.
        """
        scope, policy = parse_scope(request.scope), normalise_policy(request.policy)
        await self._check_ceilings(request, scope, policy)
        async with self._turns:
            stored, grant = await self._db.optimistically(
                partial(self._put, request, scope, policy)
            )
        pins = grant.pins
        if stored and stored != grant:
            await self._tell_gateways(request.sandbox_id, stored, grant)
        bindings = await self._db.query(grants.bindings, request.sandbox_id) if pins else {}
        placeholders = {name: pin.placeholder for name, pin in pins.items() if not is_member(name)}
        aliases = {
            alias: placeholders[name]
            for name, binding in bindings.items()
            for alias in aliases_of(name, binding)
        }
        return Grant(scope=scope, policy=policy, placeholders=placeholders, aliases=aliases)

    async def _put(
        self, request: IssueGrantRequest, scope: str, policy: Policy, attempt: Attempt
    ) -> tuple[StoredGrant | None, StoredGrant]:
        """Gives the grant as it was, and as it is."""
        connection = attempt.connection
        stored, revision, version = await grants.get(connection, request.sandbox_id)
        names = sorted(set(map(parse_name, request.secrets)))
        names += await header_sets.members(connection, scope, policy.header_set)
        old = await _held(connection, stored, request.parent_id, scope)
        pins = {name: pin for name, pin in (old.pins if old else {}).items() if name in names}
        new_names = [name for name in names if name not in pins]
        for secret in await _nearest_secrets(connection, scope, new_names):
            pins[secret.name] = GrantedSecret(secret.scope, f"caisson_placeholder_{token_hex(16)}")
        for name, placeholder in request.inherited_placeholders.items():
            if name in pins and _PLACEHOLDER.fullmatch(placeholder):
                pins[name] = pins[name]._replace(placeholder=placeholder)
        grant = StoredGrant(scope, request.worker_id, policy, pins)
        if grant != stored:
            record = attempt.record("grant.issue", scope, detail=summarise_policy(policy))
            record.sandbox_id, record.worker_id = request.sandbox_id, request.worker_id
            record.secrets.extend(names)
            require_storable(record)
            await attempt.commit(version, grants.put(request.sandbox_id, revision, grant))
        return stored, grant

    async def _tell_gateways(self, sandbox_id: str, *changed: StoredGrant) -> None:
        """After the commit, as NOTIFY holds a lock of the whole server until a commit is on disk.

        A gateway that misses it keeps a value for longer, but no use of that is allowed. A first
        grant needs none: a gateway fetches the values when the vmm gives it the grant.
        """
        for worker_id in {grant.worker_id for grant in changed if grant.pins} - {""}:
            await self._db.query(notifications.sandbox_changed, sandbox_id, worker_id)

    async def _check_ceilings(self, request: IssueGrantRequest, scope: str, policy: Policy) -> None:
        """Off the event loop: with large policies it is slow, and uses would wait."""
        async with self._db.connection() as connection:
            ceilings = await scopes.ceilings(connection, lineage(scope))
            if not ceilings:
                return
            stored = (await grants.get(connection, request.sandbox_id)).grant
            old = await _held(connection, stored, request.parent_id, scope)
        if not old or old.policy != policy:
            await asyncio.to_thread(check_ceiling, policy, ceilings, old.policy if old else None)

    async def revoke(self, sandbox_id: str) -> None:
        async def delete(attempt: Attempt) -> StoredGrant | None:
            stored, revision, version = await grants.get(attempt.connection, sandbox_id)
            if stored:
                attempt.record("grant.revoke", stored.scope).sandbox_id = sandbox_id
                await attempt.commit(version, grants.delete(sandbox_id, revision))
            return stored

        async with self._turns:
            deleted = await self._db.optimistically(delete)
        if deleted:
            await self._tell_gateways(sandbox_id, deleted)

    async def effective_policy(self, request: GetRightsRequest) -> GetRightsResponse:
        async with self._db.connection() as connection:
            ceilings = await scopes.ceilings(connection, lineage(parse_scope(request.scope)))
            held = await grants.sealed_secrets(connection, request.sandbox_id, request.worker_id)
        response = GetRightsResponse()
        for scope, policy in ceilings:
            response.ceilings.add(scope=scope, policy=policy)
        for secret in held:
            try:
                value = await self._keyring.open(secret.envelope, sealing_context(secret.binding))
            except CaissonError as error:
                if error.reason == Reason.UNAVAILABLE:
                    raise
                log.error("a secret is withheld", extra={"error": error.message})
                continue
            granted = response.secrets.add(
                name=secret.name,
                binding=Binding.FromString(secret.binding),
                revision=secret.revision,
                scope_depth=len(lineage(secret.scope)) - 1,
            )
            reveal(granted, value)
            if is_member(secret.name):
                # Any key that can use the scope may have set it, so it may be a guess at a secret.
                granted.scope_depth += 1
                granted.placeholder = secret.placeholder
                granted.readable = not is_credential(granted.binding, value)
                # A header set adds to requests, and as at E2B leaves the rest of them alone.
                granted.binding.allow_guest_credentials = True
        return response
