"""Sandboxes' grants, and the meters of their secrets."""

from collections.abc import Collection
from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.api.v1.secret_pb2 import Binding
from caisson_vault.db.secrets import label_of
from caisson_vault.model.envelopes import Envelope
from caisson_vault.model.limits import Meter
from caisson_vault.model.usage_limiter import MeterKey

_HELD = """
    grants JOIN granted_secrets granted USING (sandbox_id)
    JOIN secrets ON (secrets.scope, secrets.name) = (granted.secret_scope, granted.name)
        AND (secrets.shared OR secrets.scope = grants.scope)
"""


class GrantedSecret(NamedTuple):
    """Which secret a name stood for when it was granted, and what the guest sees of it."""

    secret_scope: str
    placeholder: str


class StoredGrant(NamedTuple):
    scope: str
    worker_id: str
    policy: Policy
    pins: dict[str, GrantedSecret]


class SecretGrant(NamedTuple):
    """One secret that one sandbox can use."""

    sandbox_id: str
    scope: str
    worker_id: str
    name: str
    secret_id: int
    revision: int
    rate: str
    budget: int | None


class SealedSecret(NamedTuple):
    scope: str
    name: str
    revision: int
    binding: bytes
    placeholder: str
    envelope: Envelope


async def get(connection: Connection, sandbox_id: str) -> StoredGrant | None:
    rows = await connection.fetch(
        "SELECT * FROM grants LEFT JOIN granted_secrets USING (sandbox_id) WHERE sandbox_id = $1",
        sandbox_id,
    )
    if not rows:
        return None
    pins = {
        r["name"]: GrantedSecret(r["secret_scope"], r["placeholder"]) for r in rows if r["name"]
    }
    first = rows[0]
    return StoredGrant(first["scope"], first["worker_id"], Policy.FromString(first["policy"]), pins)


async def put(connection: Connection, sandbox_id: str, grant: StoredGrant) -> None:
    await connection.execute(
        """
        WITH unpinned AS (DELETE FROM granted_secrets WHERE sandbox_id = $1)
        INSERT INTO grants (sandbox_id, scope, worker_id, policy) VALUES ($1, $2, $3, $4)
        ON CONFLICT (sandbox_id) DO UPDATE SET scope = $2, worker_id = $3, policy = $4
        """,
        *(sandbox_id, grant.scope, grant.worker_id, grant.policy.SerializeToString()),
    )
    if grant.pins:
        await connection.executemany(
            """
            INSERT INTO granted_secrets (sandbox_id, name, secret_scope, placeholder)
            VALUES ($1, $2, $3, $4)
            """,
            [(sandbox_id, name, *pin) for name, pin in grant.pins.items()],
        )


async def delete(connection: Connection, sandbox_id: str) -> str | None:
    """Gives the grant's scope, if there was one."""
    scope: str | None = await connection.fetchval(
        """
        WITH uncounted AS (DELETE FROM meters WHERE sandbox_id = $1 AND sandbox_id <> '')
        DELETE FROM grants WHERE sandbox_id = $1 RETURNING scope
        """,
        sandbox_id,
    )
    return scope


async def placements(connection: Connection, sandbox_ids: list[str]) -> list[tuple[str, str, str]]:
    """The id, scope and worker of each sandbox that has a grant."""
    query = "SELECT sandbox_id, scope, worker_id FROM grants WHERE sandbox_id = ANY($1)"
    return [(row[0], row[1], row[2]) for row in await connection.fetch(query, sandbox_ids)]


async def secret_grants(connection: Connection, sandbox_ids: list[str]) -> list[SecretGrant]:
    rows = await connection.fetch(
        f"""
        SELECT sandbox_id, grants.scope, worker_id, secrets.name, id, revision, rate, budget
        FROM {_HELD} WHERE sandbox_id = ANY($1) AND worker_id <> ''
        """,
        sandbox_ids,
    )
    return [SecretGrant(*row) for row in rows]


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


async def meters(connection: Connection, keys: Collection[MeterKey]) -> dict[MeterKey, Meter]:
    """Counts of use. They are written with the audit records, in `audit.append`."""
    rows = await connection.fetch(
        """
        SELECT owner, sandbox_id, uses, slice_times, slice_counts
        FROM meters JOIN unnest($1::bigint[], $2::text[]) AS wanted (owner, sandbox_id)
        USING (owner, sandbox_id)
        """,
        *zip(*keys, strict=True),
    )
    return {(owner, sandbox_id): Meter(*counts) for owner, sandbox_id, *counts in rows}
