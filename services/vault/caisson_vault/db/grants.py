"""Sandboxes' grants."""

from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.api.v1.secret_pb2 import Binding
from caisson_vault.db.audit_pending import Change
from caisson_vault.db.secrets import label_of
from caisson_vault.model.envelopes import Envelope
from caisson_vault.model.usage_limiter import NO_VERSION

IS_HELD = """
    (secrets.scope, secrets.name) = (granted.secret_scope, granted.name)
    AND (secrets.shared OR secrets.scope = grants.scope)
"""
_HELD = f"grants JOIN granted_secrets granted USING (sandbox_id) JOIN secrets ON {IS_HELD}"


class GrantedSecret(NamedTuple):
    """Which secret a name stood for when it was granted, and what the guest sees of it."""

    secret_scope: str
    placeholder: str


class StoredGrant(NamedTuple):
    scope: str
    worker_id: str
    policy: Policy
    pins: dict[str, GrantedSecret]


class GrantState(NamedTuple):
    """A sandbox's grant if it has one, and what a change to it must find unchanged."""

    grant: StoredGrant | None
    revision: int | None
    version: int


class SealedSecret(NamedTuple):
    scope: str
    name: str
    revision: int
    binding: bytes
    placeholder: str
    envelope: Envelope


async def get(connection: Connection, sandbox_id: str) -> GrantState:
    row = await connection.fetchrow(
        """
        SELECT version, grants.xmin, scope, worker_id, policy, ARRAY(
            SELECT (name, secret_scope, placeholder) FROM granted_secrets WHERE sandbox_id = $1)
        FROM audit_ends LEFT JOIN grants ON sandbox_id = $1 WHERE name = 'head'
        """,
        sandbox_id,
    )
    if row is None or row["xmin"] is None:
        return GrantState(None, None, row["version"] if row else NO_VERSION)
    version, revision, scope, worker_id, policy, granted = row
    pins = {name: GrantedSecret(*pin) for name, *pin in granted}
    grant = StoredGrant(scope, worker_id, Policy.FromString(policy), pins)
    return GrantState(grant, revision, version)


def put(sandbox_id: str, revision: int | None, grant: StoredGrant) -> Change:
    row = sandbox_id, revision, grant.scope, grant.worker_id, grant.policy.SerializeToString()
    scopes = [pin.secret_scope for pin in grant.pins.values()]
    placeholders = [pin.placeholder for pin in grant.pins.values()]
    return Change("put_grant", (*row, list(grant.pins), scopes, placeholders))


def delete(sandbox_id: str, revision: int | None) -> Change:
    return Change("delete_grant", (sandbox_id, revision))


async def bindings(connection: Connection, sandbox_id: str) -> dict[str, Binding]:
    query = f"SELECT secrets.name, binding FROM {_HELD} WHERE sandbox_id = $1"
    rows = await connection.fetch(query, sandbox_id)
    return {name: Binding.FromString(binding) for name, binding in rows}


async def sealed_secrets(
    connection: Connection, sandbox_id: str, worker_id: str
) -> list[SealedSecret]:
    rows = await connection.fetch(
        f"""
        SELECT secrets.scope, secrets.name, revision, binding, placeholder,
            root_key_id, wrapped_key, ciphertext
        FROM {_HELD} JOIN envelopes USING (label)
        WHERE sandbox_id = $1 AND worker_id = $2 AND worker_id <> '' ORDER BY secrets.name
        """,
        *(sandbox_id, worker_id),
    )
    return [
        SealedSecret(
            scope, name, revision, binding, shown, Envelope(label_of(scope, name), *sealed)
        )
        for scope, name, revision, binding, shown, *sealed in rows
    ]
